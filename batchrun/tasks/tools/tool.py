"""What every tool has, and what a model is told when one fails."""

from typing import Any

from ... import jsontext
from ...errors import Failure
from ...models.wire import Attachment, ToolSpec
from ..call import Call
from ..task import Task

ERROR_SHOWN = 500
# The field that tells a result with images from any other object.
_FILES = "_attachments"
_SUGGESTIONS = {
    "UnknownTool": "Call one of the tools that you were given.",
    "BadArguments": "Call it again with arguments that match its schema.",
}


class Tool(Task):
    spec: ToolSpec
    idempotent: bool

    def read_arguments(self, text: str) -> tuple[dict[str, Any], str]:
        """The arguments, and a digest that is the same for any spelling of them. Raises Failure."""
        try:
            arguments = jsontext.loads(text.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise Failure("BadArguments", f"the arguments are not a JSON object: {text}")
        return arguments, jsontext.digest(self.validated(arguments))

    def validated(self, arguments: dict[str, Any]) -> Any:
        """As the tool will get them, in JSON's types. Raises Failure."""
        raise NotImplementedError

    def describe(self, call: Call) -> str:
        return f"call {self.spec.name}({jsontext.dumps(call.step.arguments)})"


def with_attachments(text: str, attachments: list[Attachment]) -> Any:
    """A tool's result as it is stored."""
    return {"text": text, _FILES: attachments} if attachments else text


def text_and_attachments(result: Any) -> tuple[str, list[Attachment]]:
    if isinstance(result, dict) and result.keys() == {"text", _FILES}:
        return result["text"], list(map(Attachment._make, result[_FILES]))
    return jsontext.as_text(result), []


def observation(error: dict[str, Any]) -> str:
    message = error["error"]
    # A tool that runs another program may pass on that one's traceback.
    before, has_traceback, frames = message.partition("Traceback (most recent call last)")
    if has_traceback:
        last = frames.strip().rpartition("\n")[2]
        message = before + ("" if last.startswith((" ", ":")) else last)
    usual = (
        "The tool is not answering. Try it later, find another way, or say that it is unavailable."
        if error["retryable"]
        else "The same call will fail again. Change the arguments, or find another way."
    )
    suggestion = _SUGGESTIONS.get(error["error_type"], usual)
    return jsontext.dumps({**error, "error": message[:ERROR_SHOWN], "suggestion": suggestion})
