"""Tell the objects that only carry work, such as locks and connections, from those that shape answers."""

from collections.abc import Iterable
from typing import Any

from .ownership import is_own_class

# Every class from these modules, and every class that inherits from one.
_MODULES = (
    *("asyncio", "concurrent", "contextvars", "multiprocessing", "queue", "sched", "thread", "threading"),
    *("http", "io", "logging", "selectors", "socket", "socketserver", "ssl", "subprocess", "tempfile"),
    *("loguru", "opentelemetry", "prometheus_client", "rich.console", "structlog", "tenacity"),
    *("random", "numpy.random", "unittest.mock", "pytest", "batchrun"),
)
_CLASSES = {"os._Environ", "pydantic.types.SecretStr", "pydantic.types.SecretBytes"}
# Any other installed class is known by what it can do. An iterator is used up as it is read.
_METHODS = ("close", "aclose", "shutdown", "dispose", "acquire", "__next__", "__anext__")
# An image can be closed too.
_SIGNS_OF_DATA = ("__array__", "__array_interface__")


def is_plumbing(kind: type) -> bool:
    installed = [base for base in kind.__mro__ if not is_own_class(base)]
    if any(hasattr(kind, name) for name in _SIGNS_OF_DATA) or _is_from(installed, ("enum",)):
        return False
    if _is_from(installed, _MODULES) or any(f"{b.__module__}.{b.__name__}" in _CLASSES for b in installed):
        return True
    # An interface says what a class of the user's must do, and nothing about what it holds.
    concrete = [base for base in installed if not _is_from([base], ("collections.abc", "contextlib"))]
    return any(name in vars(base) for base in concrete for name in _METHODS)


def is_server(attributes: Iterable[Any]) -> bool:
    """Whether these are the attributes of something that serves a socket in the background."""
    kinds = {base for kind in set(map(type, attributes)) for base in kind.__mro__}
    has_thread = any((kind.__module__, kind.__name__) == ("threading", "Thread") for kind in kinds)
    runs_in_background = has_thread or _is_from(kinds, ("asyncio.events",))
    return runs_in_background and _is_from(kinds, ("socket", "socketserver"))


def _is_from(kinds: Iterable[type], modules: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{kind.__module__}.".lstrip("_").startswith(prefixes) for kind in kinds)
