"""Python functions as tools, with schemas from their signatures and docstrings."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from ... import jsontext
from ...errors import Failure, UsageError, nearest
from ...job.code import label, signature_of
from ...job.task_settings import TaskSettings, ToolSettings
from ...models.wire import ToolSpec
from ..call import Call
from ..python import UserFunction
from ..task import Setup, Task
from .tool import Tool

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _Untitled(GenerateJsonSchema):
    """A title only repeats the name, and is paid for on every turn."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _parameters(function: Callable[..., Any], where: str) -> list[inspect.Parameter]:
    try:
        parameters = list(signature_of(function).parameters.values())
    except ValueError:
        parameters = None
    if parameters is None or any(p.kind is p.POSITIONAL_ONLY for p in parameters):
        raise UsageError(f"{where} must take its arguments by name. Wrap it in a function that does.")
    return parameters


def _validator(
    function: Callable[..., Any], parameters: list[inspect.Parameter]
) -> pydantic.TypeAdapter[Any]:
    """Turns a model's arguments into the function's own types, without calling it."""

    def collect(**keywords: Any) -> dict[str, Any]:
        return keywords

    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    collect.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    collect.__annotations__ = {p.name: p.annotation for p in named if p.annotation is not p.empty}
    collect.__module__ = getattr(function, "func", function).__module__
    return pydantic.TypeAdapter(collect)  # type: ignore[arg-type]


class PythonTool(Tool):
    def __init__(self, written: ToolSettings, setup: Setup) -> None:
        super().__init__(written.task, setup)
        assert written.task.python
        name, description, where = written.name, written.description, f"{setup.where}.python"
        self._function = UserFunction(written.task.python, setup.executors, None, where)
        self.idempotent = written.task.idempotent
        function = self._function.function
        named = [parameter for parameter in _parameters(function, where) if parameter.kind in _NAMED]
        self._takes_context = any(parameter.name == "ctx" for parameter in named)
        try:
            self._validator = _validator(
                function, [parameter for parameter in named if parameter.name != "ctx"]
            )
            schema = {"properties": {}, **self._validator.json_schema(schema_generator=_Untitled)}
        except (pydantic.PydanticUserError, NameError) as error:
            problem = str(error).partition("\n")[0].partition(". ")[0]
            raise UsageError(
                f"{where}: {problem}. Give {name}'s parameters types that JSON can hold."
            ) from None
        doc = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
        for parameter in doc.params:
            if parameter.description and parameter.arg_name in schema["properties"]:
                schema["properties"][parameter.arg_name].setdefault("description", parameter.description)
        self.spec = ToolSpec(name, description or (doc.description or "").strip(), schema)

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # A copy, so that no attempt sees another's changes.
            return dict(self._validator.validate_python(jsontext.loads(jsontext.encode(arguments))))
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
            raise Failure("BadArguments", "; ".join(problems)) from None
        except Exception as error:  # from a validator of the user's own
            raise Failure("BadArguments", f"{type(error).__name__}: {error}") from None

    def validated(self, arguments: dict[str, Any]) -> Any:
        return to_jsonable_python(self.keywords(arguments), fallback=lambda value: type(value).__name__)

    async def run(self, call: Call) -> Any:
        keywords = self.keywords(call.step.arguments)
        if self._takes_context:
            keywords["ctx"] = self._function.context(call)
        return await self._function(call, **keywords)


class ToolCompanion(Task):
    """A tool's `confirm` or fallback. It gets what it names of the tool's arguments, `ctx` and `row`."""

    def __init__(self, settings: TaskSettings, setup: Setup, key: str, tool: Tool) -> None:
        super().__init__(settings, setup)
        where = f"{setup.where}.{key}"
        self._function, self._tool = UserFunction(getattr(settings, key), setup.executors, None, where), tool
        parameters = _parameters(self._function.function, where)
        self._names = {parameter.name for parameter in parameters if parameter.kind in _NAMED}
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        known: Collection[str] = [*tool.spec.parameters.get("properties", ()), "ctx", "row"]
        for parameter in parameters:
            if (
                parameter.kind in _NAMED
                and parameter.default is parameter.empty
                and parameter.name not in known
            ):
                raise UsageError(
                    f"{where} takes {parameter.name!r}, which is no argument of {tool.spec.name}. "
                    + nearest(parameter.name, known)
                )

    async def run(self, call: Call) -> Any:
        arguments = call.step.arguments
        given = self._tool.keywords(arguments) if isinstance(self._tool, PythonTool) else arguments
        keywords = {name: value for name, value in given.items() if self._takes_any or name in self._names}
        extras = {"ctx": self._function.context(call), "row": call.row()}
        return await self._function(call, **{n: extras[n] for n in extras.keys() & self._names} | keywords)

    def describe(self, call: Call) -> str:
        return f"call {label(self._function.code)}({jsontext.dumps(call.step.arguments)})"
