"""A prompt, sent to a model: the whole of a simple task, or one turn of an agent."""

import copy
import dataclasses
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ... import jsontext
from ...errors import Failure
from ...job.attachments import Attachments
from ...job.prompt_mistakes import refuse_placeholders
from ...job.row import Row
from ...job.task_settings import TaskSettings
from ...job.templates import Template
from ...models.attachments import load_attachment
from ...models.model import Model
from ...models.thoughts import without_thoughts
from ...models.wire import Json, Reply
from ...policy.exceptions import classify_exception, is_out_of_threads
from ..call import Call, Draft, StoredReply
from ..task import Role, Setup, Task


class Dialogue(NamedTuple):
    """What a turn adds to the task's own prompt."""

    # Joins the prompt.
    briefing: str
    # Follows it, in the protocol's own form.
    history: Sequence[Json] = ()


class PromptTask(Task):
    gives_text = True
    concurrency = None
    # What the job calls its text.
    key = "prompt"
    model_class = Model

    def __init__(self, settings: TaskSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        where, folder = setup.where, setup.folder
        # A fallback or an optional step that has nothing to ask fails, and skips no row.
        self._blank_error = "Skip" if setup.role is Role.REQUIRED else "BadRow"
        self._prompt = Template(settings.prompt or "", f"{where}.{self.key}", folder)
        self._system = Template(settings.system, f"{where}.system", folder) if settings.system else None
        self._attachments = Attachments(settings.attachments, folder, f"{where}.attachments")
        self.templates = [self._prompt, *filter(None, [self._system]), *self._attachments.templates]
        self._shares_system = not (self._system and "{{" in "".join(self._system.sources))
        self._reads_row = any(template.reads for template in self.templates)
        sources = {read.source for template in self.templates for read in template.reads}
        self._with_no_alternative = sources.difference(*(each.with_alternative for each in self.templates))
        self._with_default = {source for template in self.templates for source in template.with_default}
        self._streams = settings.stream
        self._wants_json = bool(settings.output)
        self.model = self.model_class.of(settings, folder, where)

    def with_output(self, schema: Json | None) -> PromptTask:
        """The same task, on the same connections, for another `output`."""
        other = copy.copy(self)
        other.settings, other._wants_json = dataclasses.replace(self.settings, output=schema), bool(schema)
        other.model = self.model.with_settings(other.settings)
        return other

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        super().check_columns(columns, hidden)
        refuse_placeholders(self.templates, columns)

    def notes(self) -> list[str]:
        if self._reads_row:
            return []
        return [
            f"{self._prompt.where} reads nothing of the row, so every row asks the same. "
            "To put a column in, write {{ NAME }}."
        ]

    def question(self, row: Row, steps: dict[str, Any] | None) -> tuple[str, str]:
        """The system prompt and the prompt."""
        return self._system.render(row, steps) if self._system else "", self._prompt.render(row, steps)

    def request(
        self, row: Row, steps: dict[str, Any] | None = None, briefing: str = "", after: Sequence[Json] = ()
    ) -> tuple[Json, str]:
        """The body to send, and the prompt in it."""
        wire, (system, prompt) = self.model.wire, self.question(row, steps)
        if wire.instruction:
            system = f"{system}\n\n{wire.instruction}".lstrip()
        files = (
            list(map(load_attachment, self._attachments.places(row, steps)))
            if self._attachments.templates
            else ()
        )
        if not (files or briefing or after):
            self._refuse_blank(prompt, row, steps)
        opening = wire.user(f"{prompt}\n\n{briefing}" if briefing else prompt, files)
        return wire.request(system, [opening, *after], shares_system=self._shares_system), prompt

    def _refuse_blank(self, prompt: str, row: Row, steps: dict[str, Any] | None) -> None:
        """A model would answer all the same, and the row would get a result that rests on nothing."""
        for template in self.templates:
            if template.finds_content(row, steps):
                break
        else:
            filled_in = {column for column in self._with_default if column not in row}
            if self._with_no_alternative - filled_in:
                labels = dict.fromkeys(read.label for template in self.templates for read in template.reads)
                reason = f"every value that {self._prompt.where} reads is blank: {', '.join(labels)}"
                raise Failure(self._blank_error, reason)
        if not prompt or prompt.isspace():
            raise Failure(self._blank_error, f"{self._prompt.where} is blank for this row")

    async def run(self, call: Call) -> Any:
        if call.stored_reply:
            return self._replay(call, call.stored_reply)
        if batched := call.batch_reply:
            text = self._text(call, self.model.read_batched(batched.status, jsontext.loads(batched.reply)))
            call.reply = StoredReply(text, None)
            return text
        call.reached = False
        step = call.step
        briefing, history = step.arguments or ("", ())
        correction = self._correction(*call.rejected) if call.rejected else []
        request, prompt = self.request(call.row(), step.outputs, briefing, [*history, *correction])
        streamed = self._streams and self not in step.broken_streams
        call.request, call.reached = request, True
        try:
            reply = await self.model.members[call.member].ask(request, streamed=streamed)
            text = self._text(call, reply)
        except BaseException as error:
            if streamed and (not isinstance(error, Failure) or error.uncertain):
                step.broken_streams.add(self)
            if is_out_of_threads(error):  # Looking up the server's name takes one.
                raise classify_exception(error, time.time()) from None
            raise
        if not step.arguments:
            call.reply = StoredReply(text, None)
            return text
        turn = {"correction": correction, "messages": reply.messages, "calls": reply.calls}
        call.reply = StoredReply(None, jsontext.dumps(turn))
        return _draft(step.arguments, prompt, text, turn)

    def _replay(self, call: Call, stored: StoredReply) -> Any:
        """A prompt that has become an agent's first turn, or the reverse, makes the same request."""
        if stored.turn is None:
            text = jsontext.of_stored(stored.text or "")
            turn: Json = {"correction": [], "messages": [{"role": "assistant", "content": text}], "calls": []}
        else:
            turn = jsontext.loads(stored.turn)
            text = self._answer(call, self.model.wire.text_of(turn["messages"]))
        if not (dialogue := call.step.arguments):
            return text
        return _draft(dialogue, self.question(call.row(), call.step.outputs)[1], text, turn)

    def _correction(self, answer: str, reason: str) -> list[Json]:
        return [
            # Some servers refuse an empty turn.
            {"role": "assistant", "content": answer or "(no answer)"},
            self.model.wire.user(f"That answer was rejected: {reason}\nAnswer again, and fix that."),
        ]

    def _text(self, call: Call, reply: Reply) -> str:
        call.usage, call.allowances, call.logprobs = reply.usage, reply.allowances, reply.logprobs
        call.answer = self._answer(call, reply.text)
        if reply.failure:
            raise reply.failure
        return call.answer

    def _answer(self, call: Call, text: str) -> str:
        def is_wanted(tag: str) -> bool:
            return not self._wants_json and tag in "".join(self.question(call.row(), call.step.outputs))

        return without_thoughts(text, is_wanted)

    def describe(self, call: Call) -> str:
        row, steps = call.row(), call.step.outputs
        files = [str(place) for place in self._attachments.places(row, steps)]
        text = f"send {jsontext.dumps(self.request(row, steps)[1])}"
        return f"{text} with {', '.join(files)}" if files else text

    async def close(self) -> None:
        await self.model.close()


def _draft(dialogue: Dialogue, prompt: str, text: str, turn: Json) -> Draft:
    record = {"messages": [*turn["correction"], *turn["messages"]], "text": text, "calls": turn["calls"]}
    if not dialogue.history:
        record |= {"prompt": prompt, "briefing": dialogue.briefing}
    return Draft(record, None if turn["calls"] else text)
