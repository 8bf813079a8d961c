"""Find the state that a task changes by itself, such as a counter, a cache or a list of calls.

Nothing is run. The task's code is followed through its calls, with the objects that it holds now.
A write that is missed makes the task look changed, but one that is imagined hides a real change, so
whatever is unclear counts as no write.
"""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from .bytecode import ANY, Term, actions, parameters
from .ownership import is_own_class, is_own_function

_CONTAINERS = (dict, list, set, bytearray, collections.deque, collections.UserDict, collections.UserList)
_SIMPLE = (str, bytes, int, float, complex, type(None))
_CHANGING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "subtract", "update"),
    *("difference_update", "intersection_update", "__setitem__", "__delitem__"),
}
# These change their first argument.
_CHANGING_FUNCTIONS = {"heappush", "heappop", "heappushpop", "heapreplace", "shuffle", "setitem"}
_CHANGING_FUNCTIONS |= {"insort_left", "insort_right"}
# Python calls these by itself, so no code names them.
_IMPLICIT = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__", "__missing__", "__next__")

# The objects that an expression may give.
Objects = list[Any]


class OwnState:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        # Each holds its object, so that the id is not given to another.
        self._changed: dict[tuple[int, Any], Any] = {}
        self._holders: dict[int, tuple[Any, Any]] = {}
        self._results: dict[Any, tuple[Objects, Any]] = {}
        for function in functions:
            # An odd object may break the search, and then the rest of its writes are only missed.
            with contextlib.suppress(Exception):
                self.call(function, [], {})

    def has_object(self, value: Any) -> bool:
        return (id(value), ANY) in self._changed

    def has_member(self, owner: Any, key: Any) -> bool:
        """`owner` is a dict with its key, or an object with the name of an attribute."""
        return (id(owner), key) in self._changed

    def mark(self, owner: Any, key: Any = ANY) -> None:
        if key is not ANY or not isinstance(owner, (*_SIMPLE, tuple, frozenset)):
            self._changed[id(owner), key] = owner
        if id(owner) in self._holders:
            self.mark(self._holders[id(owner)][1])

    def call(self, function: Any, arguments: list[Objects], keywords: dict[str, Objects]) -> Objects:
        """Note what this call would change, and return what it may give."""
        if isinstance(function, functools.partial):
            bound = {name: [value] for name, value in function.keywords.items()}
            return self.call(function.func, [*([v] for v in function.args), *arguments], bound | keywords)
        if isinstance(function, types.MethodType):
            if not is_own_function(function.__func__) and not hasattr(function.__func__, "__wrapped__"):
                return self._call_library(function, arguments)
            return self.call(function.__func__, [[function.__self__], *arguments], keywords)
        if is_own_function(function):
            return self._call_own(function, arguments, keywords)
        if isinstance(function, type) and is_own_class(function):
            for name in ("__init__", "__post_init__"):
                self.call(inspect.getattr_static(function, name, None), [[], *arguments], keywords)
            return []
        if is_own_class(type(function)):
            return [
                r for f in self.attribute(function, "__call__") for r in self.call(f, arguments, keywords)
            ]
        if wrapped := inspect.getattr_static(function, "__wrapped__", None):
            return self.call(wrapped, arguments, keywords) if inspect.isroutine(wrapped) else []
        return self._call_library(function, arguments)

    def _call_own(self, function: Any, arguments: list[Objects], keywords: dict[str, Objects]) -> Objects:
        given = [*enumerate(arguments), *keywords.items()]
        key = (function, *((name, id(v)) for name, values in given for v in values if not _is_simple(v)))
        if key not in self._results:
            self._results[key] = ([], given)
            self._results[key] = (_Call(self, function, arguments, keywords).follow(), given)
        return self._results[key][0]

    def _call_library(self, function: Any, arguments: list[Objects]) -> Objects:
        first = arguments[0] if arguments else []
        if function is type:
            return [type(value) for value in first]
        if not inspect.isroutine(function):
            return []
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name in _CHANGING_FUNCTIONS:
            for value in first:
                self.mark(value)
        elif name == "setattr" and len(arguments) > 1:
            for value in first:
                for key in filter(_is_simple, arguments[1]):
                    self.mark(value, key)
        elif isinstance(owner, _CONTAINERS) and name in _CHANGING_METHODS:
            self.mark(owner)
        if isinstance(owner, dict) and name == "get":
            return _items(owner, first[0] if len(first) == 1 and isinstance(first[0], str) else ANY)
        if isinstance(owner, dict) and name in ("values", "items"):
            return [list(getattr(owner, name)())]
        return []

    def attribute(self, owner: Any, name: str) -> Objects:
        """Look it up without running a property or `__getattr__`."""
        if name == "__class__":
            return [type(owner)]
        if type(owner) in (dict, list, set):
            return [getattr(owner, name, None)]
        if isinstance(owner, super):
            return [getattr(owner, name)] if inspect.isroutine(getattr(owner, name, None)) else []
        value = inspect.getattr_static(owner, name, ANY)
        if value is ANY:
            private = getattr(owner, "__pydantic_private__", None) if is_own_class(type(owner)) else None
            return _items(private, name)
        if inspect.getattr_static(type(owner), name, ANY) is not value:
            is_method = isinstance(owner, type) and isinstance(value, classmethod | staticmethod)
            return [value.__get__(None, owner) if is_method else value]
        if isinstance(value, property | functools.cached_property):
            getter = value.fget if isinstance(value, property) else value.func
            # Writing to `frame.loc[...]` changes the frame.
            is_indexer = name in ("loc", "iloc", "at", "iat")
            return [owner] if is_indexer else self.call(getter, [[owner]], {})
        if hasattr(type(value), "__get__"):
            with contextlib.suppress(AttributeError, TypeError):
                return [value.__get__(owner, type(owner))] if not is_own_class(type(value)) else []
        return [value]

    def item(self, owner: Any, key: Any) -> Objects:
        found = _items(owner, key)
        if isinstance(owner, collections.defaultdict) and owner.default_factory:
            # `groups[key].append(row)` changes a list that may not be there yet, so one is made to stand in.
            factory = owner.default_factory
            stand_in: Any = (
                factory() if factory in (list, set, collections.deque) else collections.defaultdict(list)
            )
            self._holders[id(stand_in)] = (stand_in, owner)
            found.append(stand_in)
        return found

    def use(self, value: Any) -> None:
        """Follow the methods that Python may call on an object that the code mentions."""
        if is_own_class(type(value)):
            for name in _IMPLICIT:
                for method in self.attribute(value, name) if hasattr(type(value), name) else ():
                    self.call(method, [], {})


class _Call:
    """One call of one of the user's functions."""

    def __init__(
        self, state: OwnState, function: Any, arguments: list[Objects], keywords: dict[str, Objects]
    ) -> None:
        code = function.__code__
        self._state, self._function = state, function
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._rest = arguments[code.co_argcount :], keywords
        self._variables = {name: [value] for name, value in bound_values(function).items()}
        self._variables |= zip(code.co_varnames[: code.co_argcount], arguments, strict=False)
        self._variables |= {name: keywords[name] for name in parameters(code) if name in keywords}
        self._known: dict[Term, Objects] = {}

    def follow(self) -> Objects:
        found = actions(self._function.__code__)
        for call in found.calls:
            self._objects(call)
        for target in found.writes:
            self._write(target)
        for values in self._variables.values():
            for value in values:
                self._state.use(value)
        for name in self._function.__code__.co_names:
            self._state.use(self._function.__globals__.get(name))
        return [value for term in found.returns for value in self._objects(term)]

    def _write(self, target: Term) -> None:
        state, key = self._state, target.detail
        if target.kind == "global":
            state.mark(self._function.__globals__, key)
        elif target.kind == "local":
            state.mark(self._cells[key])
        for owner in self._objects(target.of[0]) if target.of else ():
            if target.kind == "attribute":
                state.mark(vars(owner) if inspect.ismodule(owner) else owner, key)
                if isinstance(setter := inspect.getattr_static(type(owner), key, None), property):
                    state.call(setter.fset, [[owner]], {})
            elif is_own_function(setter := inspect.getattr_static(type(owner), "__setitem__", None)):
                state.call(setter, [[owner]], {})
            elif setter:
                state.mark(owner, key if isinstance(owner, dict) and _is_simple(key) else ANY)
            elif isinstance(owner, set):
                state.mark(owner)

    def _objects(self, term: Term | None) -> Objects:
        if term is None:
            return []
        if term not in self._known:
            self._known[term] = list({id(value): value for value in self._evaluate(term)}.values())
        return self._known[term]

    def _evaluate(self, term: Term) -> Objects:
        state, detail = self._state, term.detail
        if term.kind == "constant":
            return [detail]
        if term.kind == "local":
            return self._variables.get(detail, [])
        if term.kind == "global":
            return _items(self._function.__globals__, detail) or _items(self._function.__builtins__, detail)
        first, *rest = map(self._objects, term.of)
        if term.kind == "either":
            return [*first, *rest[0]]
        if term.kind == "attribute":
            return [v for owner in first if not _is_simple(owner) for v in state.attribute(owner, detail)]
        if term.kind == "item":
            is_one_item = detail is ANY or _is_simple(detail)
            return [value for owner in first if is_one_item for value in state.item(owner, detail)]
        count = len(rest) - len(detail)
        arguments, keywords = rest[:count], dict(zip(detail, rest[count:], strict=True))
        if term.kind == "forward":
            arguments, keywords = self._rest
        if any(function is super for function in first):
            return self._super()
        if not first or not all(map(is_own_function, first)):
            self._call_back(arguments, keywords)
        return [value for function in first for value in state.call(function, arguments, keywords)]

    def _call_back(self, arguments: list[Objects], keywords: dict[str, Objects]) -> None:
        """A function that is handed on, as in `pool.submit(record, calls)`, gets the arguments after it."""
        for index, values in enumerate([*arguments, *keywords.values()]):
            for value in values:
                if callable(value) and not isinstance(value, type):
                    self._state.call(value, arguments[index + 1 :], keywords)

    def _super(self) -> Objects:
        names = self._function.__code__.co_varnames[:1]
        owners = [owner for name in names for owner in self._variables.get(name, [])]
        kinds = self._variables.get("__class__", [])
        return [super(kind, owner) for kind in kinds for owner in owners if kind in type(owner).__mro__]


def bound_values(function: types.FunctionType) -> dict[str, Any]:
    """A function's defaults and the variables of its closure."""
    code = function.__code__
    last_names = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(last_names, reversed(function.__defaults__ or ()), strict=False))
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            values[name] = cell.cell_contents
    return values


def _is_simple(value: Any) -> bool:
    return type(value) in _SIMPLE or type(value) is bool


def _items(owner: Any, key: Any) -> Objects:
    """What `owner[key]` may give. Only plain containers are looked into: others may hand out copies."""
    if isinstance(owner, dict):
        if key is ANY:
            return [value for value in dict.values(owner) if not _is_simple(value)]
        return [dict.__getitem__(owner, key)] if dict.__contains__(owner, key) else []
    if isinstance(owner, list | tuple | collections.deque):
        if key is ANY:
            return [value for value in owner if not _is_simple(value)]
        return [owner[key]] if isinstance(key, int) and -len(owner) <= key < len(owner) else []
    return []
