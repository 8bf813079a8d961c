"""`messages`: a row's own chat turns, or its whole request, in place of a prompt."""

import copy
from collections.abc import Sequence
from typing import Any

from ... import jsontext
from ...errors import Failure, UsageError
from ...job.row import Row
from ...job.task_settings import TOKEN_CAPS, check_params
from ...models.model import refuse_wasted_params
from ...models.turns import read_turns
from ...models.wire import Json, Wire
from ..task import Role
from .task import PromptTask

# A reply to these would be no text, or would not come whole.
_NOT_HONOURED = (
    "tools",
    "tool_choice",
    "functions",
    "function_call",
    "stream",
    "stream_options",
    "background",
)


class MessagesTask(PromptTask):
    """The prompt that it inherits is the template that reads the column, and so gives JSON."""

    key = "messages"

    def request(
        self, row: Row, steps: dict[str, Any] | None = None, briefing: str = "", after: Sequence[Json] = ()
    ) -> tuple[Json, str]:
        wire, where, (system, text) = self.model.wire, self._prompt.where, self.question(row, steps)
        self._refuse_blank(text, row, steps)
        try:
            turns = jsontext.loads_cell(text)
        except (ValueError, RecursionError) as error:
            raise Failure(
                "BadRow", f"{where} gives {text!r:.60}, which is no list of turns in JSON ({error})"
            ) from None
        if isinstance(turns, dict) and turns.keys() & {"messages", "input"}:
            _check_address(row)
            turns, params = _turns_and_params(turns)
            wire = self._wire_with(params)
        own, messages = read_turns(turns, wire, where)
        if briefing:
            messages.append(wire.user(briefing))
        joined = "\n\n".join(filter(None, [system, *own, wire.instruction]))
        return wire.request(joined, [*messages, *after], shares_system=self._shares_system and not own), text

    def _wire_with(self, params: Json) -> Wire:
        """For a request's own model and parameters. Each is either sent or refused."""
        wire, where, model = copy.copy(self.model.wire), self.setup.where, params.pop("model", None)
        # A fallback is there to be another model, and its result says so.
        is_other_model = model not in (None, wire.deployment.model, self.settings.model)
        if is_other_model and self.setup.role is not Role.FALLBACK:
            raise Failure(
                "BadRow",
                f"the request is for the model {model!r}, but {where}.model is {self.settings.model!r}. "
                'Run each model apart, or send only the turns: `messages: "{{ body.messages }}"`',
            )
        for name in (name for name in _NOT_HONOURED if params.pop(name, None)):
            raise Failure("BadRow", f"the request sets `{name}`, but only one whole text is kept. Remove it")
        try:
            refuse_wasted_params(check_params(params, "body"), "body")
        except UsageError as error:
            raise Failure("BadRow", str(error)) from None
        if self.settings.output and wire.names_format(params):
            raise Failure("BadRow", f"the request names a format, and so does {where}.output. Remove one")
        wire.body = dict(wire.body)
        for name, value in params.items():
            wire.set_param(wire.token_cap(name) if name in TOKEN_CAPS else name, value)
        for name, value in self.model.wire.body.items():
            if not _holds(wire.body[name], value):
                raise Failure("BadRow", f"the request and {where} set `{name}` differently. Remove one")
        return wire


def _holds(sent: Any, ours: Any) -> bool:
    """A section such as `reasoning` may have gained fields."""
    return sent | ours == sent if isinstance(sent, dict) and isinstance(ours, dict) else bool(sent == ours)


def _check_address(row: Row) -> None:
    """Of a line of a batch-request file."""
    method, url = (
        str(row.get("method") or "POST").strip().upper(),
        str(row.get("url", "/chat/completions")).strip(),
    )
    if "custom_id" in row and (method != "POST" or not url.endswith(("/chat/completions", "/responses"))):
        raise Failure(
            "BadRow",
            f"the request is {method} {url}; only a POST to /v1/chat/completions or /v1/responses runs",
        )


def _turns_and_params(body: Json) -> tuple[Any, Json]:
    """Null leaves a parameter at its default."""
    params = {name: value for name, value in body.items() if value is not None}
    if "messages" in body:
        return params.pop("messages", None), params
    turns, instructions = params.pop("input", None), params.pop("instructions", None)
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if instructions and isinstance(turns, list):
        turns = [{"role": "system", "content": instructions}, *turns]
    return turns, params
