"""Hold a plug-in's class to its interface, and turn its bugs into errors that name it."""

import contextlib
import hashlib
import inspect
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, get_origin

from .errors import Failure, UsageError, WriteError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# Gets a method's name, its exception and the message. Gives what to raise, or None for a UsageError.
Convert = Callable[[str, BaseException, str], Exception | None]
_GUARD = "_batchrun_guard"


class Guard:
    def __init__(self, name: str, place: str, convert: Convert | None) -> None:
        self.name, self.label, self._convert = name, f"The plug-in {name!r} ({place})", convert

    def load(self, entry: EntryPoint) -> Any:
        try:
            return entry.load()
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"{self.label} cannot be loaded: {type(error).__name__}: {error}. "
                "Install its package again, or remove it."
            ) from None

    def subclass(self, kind: Any, *interfaces: type) -> Any:
        """One that watches the plug-in's plain methods. Whoever awaits an `async def` has to catch for it."""
        interface = next((one for one in interfaces if one in getattr(kind, "__mro__", ())), None)
        if not interface:
            wanted = f"{interfaces[0].__name__} from {interfaces[0].__module__}"
            raise UsageError(f"{self.label} is no subclass of {wanted}. Correct its entry point.")
        members = {"__module__": kind.__module__, "__init__": self._init(kind, interface), _GUARD: self}
        for name, declared in inspect.getmembers(interface, callable):
            if name.startswith("_"):
                continue
            method, is_async = getattr(kind, name), inspect.iscoroutinefunction(declared)
            is_own = _is_batchruns(method)
            is_missing = getattr(method, "__isabstractmethod__", False)
            if is_missing or (not is_own and inspect.iscoroutinefunction(method) != is_async):
                problem = "lacks a method" if is_missing else "has the wrong kind of `def`"
                line = f"{'async def' if is_async else 'def'} {name}({', '.join(_parameters(declared))})"
                raise UsageError(f"{self.label} {problem}. Write `{line}:`.")
            if not (is_own or is_async):
                members[name] = self._method(name, inspect.getattr_static(kind, name), declared)
        return type(kind)(kind.__name__, (kind,), members)

    @contextlib.contextmanager
    def watching(self, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, UsageError | WriteError | Failure):
                message = str(error)
            else:
                said = traceback.format_exception_only(error)[0].strip().rstrip(".")
                message = f"{self.label} failed in `{method}`{_line_of(error)}: {said}."
            converted = self._convert and self._convert(method, error, message)
            if not converted and isinstance(error, UsageError | WriteError):
                raise
            raise converted or UsageError(f"{message} Fix the plug-in.") from None

    def _init(self, kind: Any, interface: Any) -> Callable[..., None]:
        # An interface declares without a value what every object of it must have.
        declared = [
            name
            for base in interface.__mro__
            for name in inspect.get_annotations(base, format=Format.FORWARDREF)
        ]
        _, *parameters = _parameters(interface.__init__)

        def check(made: Any) -> None:
            for name in (name for name in declared if not hasattr(made, name)):
                remedy = f"Set `{name}` in its class"
                if name in parameters:
                    remedy = f"Begin its `__init__` with `super().__init__({', '.join(parameters)})`"
                raise UsageError(f"{self.label} has no `{name}`. {remedy}.")

        def init(made: Any, *arguments: Any) -> None:
            with self.watching("__init__"):
                try:
                    kind.__init__(made, *arguments)
                except AttributeError:
                    check(made)
                    raise
                check(made)

        return init

    def _method(self, name: str, written: Any, declared: Any) -> Any:
        is_class_method = inspect.ismethod(declared)
        returns = inspect.signature(declared, annotation_format=Format.FORWARDREF).return_annotation
        wanted = get_origin(returns) or returns
        if not isinstance(wanted, type) or wanted in (Any, UnionType):
            wanted = object

        def method(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            with self.watching(name):
                bound = written.__get__(None, owner) if is_class_method else written.__get__(owner)
                value = bound(*arguments, **keywords)
                if not isinstance(value, wanted):
                    raise TypeError(f"it must return {wanted.__name__}, not {type(value).__name__}")
            # A source's records are made only as they are read.
            if wanted is tuple:
                return tuple(self._lazily(name, one) if isinstance(one, Iterator) else one for one in value)
            return self._lazily(name, value) if wanted is Iterator else value

        return classmethod(method) if is_class_method else method

    def _lazily(self, name: str, values: Iterator[Any]) -> Iterator[Any]:
        with self.watching(name):
            yield from values


def guard_of(plugin: Any) -> Guard:
    """For a plug-in's class as a registry gives it, or an object of that."""
    guard: Guard = getattr(plugin, _GUARD)
    return guard


def name_of(made: Any) -> str | None:
    """None for one of batchrun's own."""
    return guard_of(made).name if hasattr(made, _GUARD) else None


def code_digests(kind: type) -> list[str]:
    """Of each Python file in the packages that a plug-in's class and its bases are from."""
    sources = {}
    for base in kind.__mro__:
        if _is_batchruns(base) or not any(map(_is_batchruns, base.__mro__)):
            continue
        module: Any = sys.modules[base.__module__]
        # This also reads a module that is compiled, or in a zip file.
        sources[Path(module.__file__)] = module.__loader__.get_data(module.__file__)
        folders = Path(module.__file__).parents[: len(module.__package__.split("."))]
        for folder in (folder for folder in folders if module.__package__ and _is_package(folder)):
            sources |= {path: path.read_bytes() for path in folder.rglob("*.py") if path.is_file()}
    return sorted(hashlib.sha256(source).hexdigest() for source in sources.values())


def _is_package(folder: Path) -> bool:
    """A namespace package is shared with other projects, so it does not count."""
    return (folder / "__init__.py").is_file()


def _is_batchruns(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] == __package__


def _parameters(function: Any) -> list[str]:
    plain = getattr(function, "__func__", function)
    return list(inspect.signature(plain, annotation_format=Format.FORWARDREF).parameters)


def _line_of(error: BaseException) -> str:
    """The first that is the plug-in's own."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in (__package__, "contextlib"):
            return f" at {Path(frame.f_code.co_filename).name}, line {line}"
    return ""
