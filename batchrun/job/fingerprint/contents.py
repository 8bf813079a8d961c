"""What one Python object is made of, one level deep."""

import collections
import contextlib
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import types
import typing
import weakref
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from .bytecode import names_read
from .credentials import is_credential
from .definitions import source_of, steps_of
from .own_state import OwnState, bound_values
from .ownership import is_own_class, is_own_function, is_own_module
from .plumbing import is_plumbing, is_server

SIMPLE = {str, int, float, bool, complex, type(None)}
_COLLECTIONS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUILT_IN_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
# Python and common libraries keep records of their own under names like these.
_BOOKKEEPING = re.compile(r"_\w+_|_abc_\w+|_is_(runtime_)?protocol")
# Installed objects fill these in by themselves, from their other attributes or as they are used.
_DERIVED = re.compile(
    r".*[._]cached?(_.*)?|pydantic\.(core_schema|validator|serializer)|pydantic_ai\.(_name|_entered_.*)"
)


@dataclass
class Contents:
    text: Any
    items: list[Any] = field(default_factory=list)
    members: dict[str, Any] = field(default_factory=dict)
    is_ordered: bool = True
    # The function or object that this one calls, as a partial, a method or a decorator does.
    wrapped: list[Any] = field(default_factory=list)
    # The global variables that it reads, each with its module's variables.
    reads: list[tuple[dict[str, Any], str]] = field(default_factory=list)


def contents_of(value: Any, state: OwnState) -> Contents:
    """Raises an exception, of any kind, for an object that does not show what it holds."""
    kind = type(value)
    if kind is Contents:
        return value  # type: ignore[no-any-return]
    if kind in SIMPLE:
        return Contents("value", [value])
    if state.has_object(value):
        return Contents("state")
    if kind in _COLLECTIONS or kind in _VIEWS:
        return _collection(value, state)
    if kind in (bytes, bytearray, memoryview):
        return Contents(hashlib.sha256(bytes(value)).hexdigest())
    if issubclass(kind, PurePath):
        return Contents("path", [os.fspath(value)])
    if issubclass(kind, enum.Enum):
        return Contents("member", [kind, value.name, value.value], _attributes(value, state))
    return _code(value, state) or _table(value) or _object(value, state)


def _collection(value: Any, state: OwnState) -> Contents:
    if not isinstance(value, Mapping):
        is_set = isinstance(value, set | frozenset)
        name = "set" if is_set else "tuple" if isinstance(value, tuple) else "list"
        return Contents(name, list(value), is_ordered=not is_set)
    pairs = list(dict.items(value) if isinstance(value, dict) else value.items())
    factory = value.default_factory if isinstance(value, collections.defaultdict) else None
    if _is_harmless(factory):
        # Looking a key up in a defaultdict adds it.
        default = factory()  # type: ignore[misc]
        pairs = [(key, item) for key, item in pairs if type(item) is not type(default) or item != default]
    items = [factory]
    for key, item in pairs:
        if not (state.has_member(value, key) or is_credential(key, item, is_variable=False)):
            items += (key, item)
    return Contents("dict", items)


def _is_harmless(factory: Any) -> bool:
    """Whether calling it can only give a new, plain value."""
    if isinstance(factory, types.FunctionType):
        return not factory.__code__.co_names
    return any(factory is kind for kind in (*SIMPLE, *_COLLECTIONS))


def _code(value: Any, state: OwnState) -> Contents | None:
    """Functions, classes, modules and what wraps them."""
    kind = type(value)
    if kind is types.FunctionType and is_own_function(value):
        return _own_function(value, state)
    if issubclass(kind, functools.partial | functools.partialmethod):
        arguments = {f"argument {number}": item for number, item in enumerate(value.args, 1)}
        return Contents(
            "partial", members=_kept(value, arguments | value.keywords, state), wrapped=[value.func]
        )
    if kind is types.MethodType:
        return Contents("method", wrapped=[value.__func__, value.__self__])
    if kind in _BUILT_IN_FUNCTIONS and not isinstance(value.__self__, types.ModuleType | None):
        return Contents(value.__name__, wrapped=[value.__self__])
    if issubclass(kind, type):
        return _own_class(value, state) if is_own_class(value) else Contents(_installed_name(value))
    if issubclass(kind, types.ModuleType):
        if not is_own_module(value):
            return Contents(value.__name__)
        # Which of a package's modules are among its variables depends on what has been imported.
        names = [n for n, item in vars(value).items() if n[:2] != "__" and not inspect.ismodule(item)]
        return Contents(value.__name__, reads=[(vars(value), name) for name in names])
    if issubclass(kind, property):
        return Contents("property", [value.fget, value.fset])
    if issubclass(kind, functools.cached_property | functools.singledispatchmethod):
        return Contents("property", [value.func])
    if issubclass(kind, staticmethod | classmethod):
        return Contents(kind.__name__, [value.__func__])
    if is_own_class(kind):
        return None
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):
        # An installed decorator, such as lru_cache, keeps only its own records beside the function.
        variants = getattr(value, "registry", {}) if kind is types.FunctionType else {}
        return Contents("decorated", [variants], wrapped=[wrapped])
    if kind is types.FunctionType and value.__closure__:
        return Contents(_installed_name(value), members=_kept(value, bound_values(value), state))
    if kind in (types.FunctionType, *_BUILT_IN_FUNCTIONS, *_DESCRIPTORS):
        return Contents(_installed_name(value))
    if parameters := typing.get_args(value):
        origin = typing.get_origin(value)
        return Contents("type", [typing.Union if origin is types.UnionType else origin, *parameters])
    if kind.__module__ in ("typing", "typing_extensions", "annotationlib"):
        return Contents(getattr(value, "__forward_arg__", None) or repr(value))
    return None


def _installed_name(value: Any) -> str:
    """Only the package is named, since things move between its modules from one version to the next."""
    package = str(getattr(value, "__module__", "")).partition(".")[0].lstrip("_")
    return f"{package}.{value.__qualname__}"


def _own_function(function: types.FunctionType, state: OwnState) -> Contents:
    code = function.__code__
    found = Contents([source_of(function) or steps_of(code), function.__doc__])
    bound = bound_values(function)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if state.has_object(cell):
            bound.pop(name, None)
    modules = set()
    for is_global, (name, *attributes) in names_read(code):
        variables = function.__globals__ if is_global else bound
        # `helpers.clean` reads one variable of the module, and the rest of it is no part of the task.
        while attributes and _is_plain_own_module(variables.get(name)):
            if variables is bound:
                modules.add(name)
            variables, name = vars(variables[name]), attributes.pop(0)
        if variables is not bound:
            found.reads.append((variables, name))
    bound |= {name: bound[name].__name__ for name in modules}
    found.members = _kept(function, bound | vars(function), state)
    if "__wrapped__" in found.members:
        found.wrapped.append(found.members.pop("__wrapped__"))
        found.members = {name: item for name, item in found.members.items() if item is not found.wrapped[0]}
    _add_annotations(found, function, function.__globals__)
    return found


def _is_plain_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_own_module(value) and "__getattr__" not in vars(value)


def _add_annotations(found: Contents, owner: Any, variables: dict[str, Any]) -> None:
    """They give a tool its schema, and a model its fields."""
    for name, annotation in inspect.get_annotations(owner, format=Format.FORWARDREF).items():
        found.items += (name, annotation)
        if isinstance(annotation, str):
            found.reads += [(variables, word) for word in re.findall(r"\w+", annotation)]


def _own_class(kind: Any, state: OwnState) -> Contents:
    members = {name: item for name, item in vars(kind).items() if _is_written_by_user(name, item)}
    found = Contents(kind.__name__, list(kind.__bases__))
    if issubclass(kind, enum.Enum):
        members |= {name: member.value for name, member in kind.__members__.items()}
        found.items.append(list(kind.__members__))
    if dataclasses.is_dataclass(kind):
        for part in dataclasses.fields(kind):
            found.items += (v for v in (part.default, part.default_factory) if v is not dataclasses.MISSING)
    # A dataclass with no docstring is given one that may hold addresses.
    if not str(kind.__doc__).startswith(f"{kind.__name__}("):
        found.items.append(inspect.cleandoc(str(kind.__doc__)))
    for name, part in vars(kind).get("__pydantic_fields__", {}).items():
        found.items += (name, dict(part.__repr_args__()))
    found.members = _kept(kind, members, state)
    _add_annotations(found, kind, getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    return found


def _is_written_by_user(name: str, member: Any) -> bool:
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, types.FunctionType):
        if _BOOKKEEPING.fullmatch(name):
            # The methods that dataclasses and named tuples generate differ between Python versions.
            plain = inspect.unwrap(member)
            if not is_own_function(plain):
                return False
            is_generated = "__create_fn__" in plain.__code__.co_qualname or "_tuple_new" in plain.__globals__
            return not is_generated and not name.startswith("__annotate")
        return is_own_function(member) or member.__closure__ is not None
    return not _BOOKKEEPING.fullmatch(name) and not isinstance(member, _DESCRIPTORS)


def _table(value: Any) -> Contents | None:
    """Arrays and frames are read by their values, since how they are stored changes as they are used."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and type(value) in (numpy.ndarray, numpy.memmap, numpy.recarray):
        text = [str(value.dtype), value.shape]
        if value.dtype.names:
            return Contents(text, [value[name] for name in value.dtype.names])
        if value.dtype.hasobject:
            return Contents(text, value.ravel().tolist())
        return Contents(
            [*text, hashlib.sha256(numpy.ascontiguousarray(value).ravel().view("u1")).hexdigest()]
        )
    if pandas and isinstance(value, pandas.DataFrame):
        return Contents("frame", [value.columns, value.index, *(part.array for _, part in value.items())])
    if pandas and isinstance(value, pandas.Series):
        return Contents("series", [value.name, value.index, value.array])
    if pandas and isinstance(value, pandas.Index):
        return Contents("index", [list(value.names), value.to_numpy()])
    if pandas and isinstance(value, pandas.api.extensions.ExtensionArray):
        is_categorical = isinstance(value, pandas.Categorical)
        categories = [value.categories, value.ordered] if is_categorical else []
        # Plain conversion would round large whole numbers in a column that has gaps.
        items = value.to_numpy(dtype=object) if value.isna().any() else value.to_numpy()
        return Contents(str(value.dtype), [items, *categories])
    return None


def _object(value: Any, state: OwnState) -> Contents:
    kind = type(value)
    if is_plumbing(kind):
        return Contents("plumbing", [base for base in kind.__mro__ if is_own_class(base)])
    if kind is weakref.ref:
        return Contents("reference", [value()])
    if isinstance(value, _COLLECTIONS):
        return Contents("object", [kind, _collection(value, state)], _attributes(value, state))
    is_all_python = not any(inspect.isbuiltin(vars(base).get("__new__")) for base in kind.__mro__[:-1])
    if is_all_python and (is_own_class(kind) or hasattr(kind, "__pydantic_fields__")):
        attributes = _attributes(value, state)
        if is_server(attributes.values()):
            return Contents("plumbing")
        return Contents("object", members=attributes, wrapped=[kind])
    # Any other object is asked what pickle would save of it.
    reduce = copyreg.dispatch_table.get(kind)
    saved: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(saved, str):
        return Contents(saved)
    maker, arguments, held, items, pairs = (*saved, None, None, None)[:5]
    found = Contents("object", [kind, maker, arguments, list(items or ()), list(pairs or ())])
    if isinstance(held, dict) and all(isinstance(name, str) for name in held):
        found.members = _without_caches(value, _kept(value, held, state))
    else:
        found.items.append(held)
    return found


def _attributes(value: Any, state: OwnState) -> dict[str, Any]:
    saved: Any = object.__getstate__(value)
    attributes: dict[str, Any] = {}
    for part in saved if isinstance(saved, tuple) else [saved]:
        attributes |= part or {}
    for name in ("__pydantic_private__", "__pydantic_extra__"):
        attributes |= attributes.get(name) or {}
    attributes = {name: item for name, item in attributes.items() if not _BOOKKEEPING.fullmatch(name)}
    with contextlib.suppress(AttributeError):
        attributes["__wrapped__"] = inspect.getattr_static(value, "__wrapped__")
    return _without_caches(value, _kept(value, attributes, state))


def _without_caches(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out what an object works out from its other attributes when it is first needed."""
    kind = type(value)
    attributes = {
        name: item
        for name, item in attributes.items()
        if "cached_property" not in type(inspect.getattr_static(kind, name, None)).__name__
    }
    if is_own_class(kind):
        return attributes
    # A connection is often None until it is needed.
    package = kind.__module__.partition(".")[0]
    return {
        name: item
        for name, item in attributes.items()
        if item is not None and not is_plumbing(type(item)) and not _DERIVED.fullmatch(f"{package}.{name}")
    }


def _kept(owner: Any, members: dict[str, Any], state: OwnState) -> dict[str, Any]:
    return {name: members[name] for name in sorted(members) if counts(owner, name, members[name], state)}


def counts(owner: Any, name: str, value: Any, state: OwnState) -> bool:
    """Whether a variable or an attribute is part of the task."""
    return not (state.has_member(owner, name) or is_credential(name, value, is_variable=True))
