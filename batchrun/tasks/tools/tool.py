"""What every tool has, and what a model is told when one fails."""

from collections.abc import Collection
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
    "Denied": "It was not done. Do not ask for it again; heed the reason, and say that it was not done.",
}


class Tool(Task):
    spec: ToolSpec
    idempotent: bool
    # The command or the address of the MCP server that it is from.
    server: str | None = None

    @property
    def owner(self) -> str:
        """What its entry in the job stands for, in a message."""
        return self.spec.name

    @property
    def known_arguments(self) -> Collection[str]:
        """Those that its entry's `approve` may name."""
        return list(self.spec.parameters.get("properties", ()))

    def read_arguments(self, text: str) -> tuple[dict[str, Any], str]:
        """The arguments, and a digest that is the same for any spelling of them. Raises Failure."""
        try:
            arguments = jsontext.loads(text.strip() or "{}")
        except ValueError, RecursionError:
            arguments = None
        if not isinstance(arguments, dict):
            raise Failure("BadArguments", f"the arguments are not a JSON object: {text}")
        return arguments, jsontext.digest(self.validated(arguments))

    def validated(self, arguments: dict[str, Any]) -> Any:
        """As the tool will get them, in JSON's types. Raises Failure."""
        raise NotImplementedError

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """As `validated`, and with what the tool takes for the arguments that are left out."""
        properties = self.spec.parameters.get("properties", {}).items()
        defaults = {
            name: it["default"] for name, it in properties if isinstance(it, dict) and "default" in it
        }
        return {**defaults, **self.validated(arguments)}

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
    # A person's reason is for the model to read in full.
    shown = error["error"] if error["error_type"] == "Denied" else message[:ERROR_SHOWN]
    return jsontext.dumps({**error, "error": shown, "suggestion": suggestion})
