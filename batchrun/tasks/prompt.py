"""A prompt, sent to a model: the whole of a simple task, or one turn of an agent."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import jsontext
from ..errors import Failure
from ..job.attachments import Attachments
from ..job.settings import TaskSettings
from ..job.templates import Template
from ..models.attachments import load_attachment
from ..models.model import Model
from ..models.wire import Json
from .call import Call, Draft, Task


class Dialogue(NamedTuple):
    """What a turn adds to the task's own prompt."""

    # Joins the prompt.
    briefing: str
    # Follows it, in the protocol's own form.
    history: Sequence[Json] = ()


class PromptTask(Task):
    calls_model = True

    def __init__(self, settings: TaskSettings, folder: Path, where: str) -> None:
        self._prompt = Template(settings.prompt or "", f"{where}.prompt")
        self._system = Template(settings.system, f"{where}.system") if settings.system else None
        self._attachments = Attachments(settings.attachments, folder, f"{where}.attachments")
        self.templates = [self._prompt, *filter(None, [self._system]), *self._attachments.templates]
        self._shares_system = "{{" not in (settings.system or "")
        self._streams = settings.stream
        self.model = Model(settings, where)

    def question(self, call: Call) -> tuple[str, str]:
        """The system prompt and the prompt."""
        row, steps = call.row(), call.subject.steps
        return self._system.render(row, steps) if self._system else "", self._prompt.render(row, steps)

    async def run(self, call: Call) -> Any:
        call.reached = False
        wire, subject = self.model.wire, call.subject
        system, prompt = self.question(call)
        system = "\n\n".join(filter(None, [system, wire.instruction]))
        places = self._attachments.places(call.row(), subject.steps) if self._attachments.templates else ()
        dialogue: Dialogue | None = subject.arguments if isinstance(subject.arguments, Dialogue) else None
        opening = "\n\n".join(filter(None, [prompt, dialogue.briefing])) if dialogue else prompt
        correction = []
        if call.rejected:
            answer, reason = call.rejected
            # Some servers refuse an empty turn.
            correction.append({"role": "assistant", "content": answer or "(no answer)"})
            correction.append(wire.user(f"That answer was rejected: {reason}\nAnswer again, and fix that."))
        messages = [
            wire.user(opening, list(map(load_attachment, places))),
            *(dialogue.history if dialogue else ()),
            *correction,
        ]
        request = wire.request(system, messages, shares_system=self._shares_system)
        streamed = self._streams and self not in subject.broken_streams
        call.reached = True
        try:
            reply = await self.model.ask(request, streamed=streamed)
        except BaseException as error:
            if streamed and not (isinstance(error, Failure) and (error.status or error.unsent)):
                subject.broken_streams.add(self)
            raise
        call.usage, call.allowances, call.answer = reply.usage, reply.allowances, reply.text
        if reply.failure:
            if streamed and reply.failure.uncertain:
                subject.broken_streams.add(self)
            raise reply.failure
        if not dialogue:
            return reply.text
        record = {"messages": [*correction, *reply.messages], "text": reply.text, "calls": reply.calls}
        if not dialogue.history:
            record |= {"prompt": prompt, "briefing": dialogue.briefing}
        return Draft(record, None if reply.calls else reply.text)

    def describe(self, call: Call) -> str:
        return f"send {jsontext.dumps(self.question(call)[1])}"

    async def close(self) -> None:
        await self.model.transport.close()
