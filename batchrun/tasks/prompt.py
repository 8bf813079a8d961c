"""A prompt, sent to a model once for each row."""

from typing import Any

from ..job.settings import TaskSettings
from ..job.templates import Template
from ..models.chat import ChatModel
from ..models.providers import find_endpoint
from .call import Call, Task


class PromptTask(Task):
    calls_model = True

    def __init__(self, settings: TaskSettings, where: str) -> None:
        self._prompt = Template(settings.prompt or "", f"{where}.prompt")
        self._system = Template(settings.system, f"{where}.system") if settings.system else None
        self.templates = [self._prompt, *filter(None, [self._system])]
        self._model = ChatModel(find_endpoint(settings, where), settings.params or {}, settings.output)

    def _messages(self, call: Call) -> list[dict[str, Any]]:
        row = call.row()
        system = "\n\n".join(
            filter(None, [self._system.render(row) if self._system else None, self._model.instruction])
        )
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": self._prompt.render(row)})
        if call.rejected:
            answer, reason = call.rejected
            # Some servers refuse an empty turn.
            messages.append({"role": "assistant", "content": answer or "(no answer)"})
            messages.append(
                {
                    "role": "user",
                    "content": f"That answer was rejected: {reason}\nAnswer again, and fix that.",
                }
            )
        return messages

    async def run(self, call: Call) -> Any:
        call.reached = False
        messages = self._messages(call)
        call.reached = True
        reply = await self._model.ask(messages)
        call.input_tokens, call.output_tokens = reply.input_tokens, reply.output_tokens
        call.allowances, call.answer = reply.allowances, reply.text
        if reply.failure:
            raise reply.failure
        return reply.text

    def describe(self, call: Call) -> str:
        return f"send {self._messages(call)[-1]['content']!r}"

    async def close(self) -> None:
        await self._model.transport.close()
