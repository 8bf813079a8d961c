"""What a function's code reads, writes and calls.

It is taken from the bytecode, because a function from a notebook or a prompt may have no source.
"""

import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .python_source import import_names

# The key in `table[key]`, when only running the code would tell which it is.
ANY = object()
_PUSHES_NOTHING = re.compile(
    r"POP_|STORE_|DELETE_|JUMP|END_|LIST_(APP|EXT)END|SET_(ADD|UPDATE)|MAP_ADD|DICT_"
)
_DOES_NOTHING = {"PRECALL", "NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "GET_ITER"}
_ENDS = re.compile(r"RETURN_VALUE|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD.*)")


@dataclass(eq=False)
class Term:
    """An expression, as far as it says which object is meant. Any other expression is None.

    | `kind`              | `detail`                        | `of`                            |
    | global, local       | The name                        |                                 |
    | constant            | The value                       |                                 |
    | attribute, item     | The name or key                 | The object                      |
    | either              |                                 | What each branch gives          |
    | call                | The names of keyword arguments  | The function and its arguments  |
    | forward             |                                 | A function called with *args    |
    """

    kind: Literal["global", "local", "constant", "attribute", "item", "either", "call", "forward"]
    detail: Any = None
    of: tuple[Term | None, ...] = ()


@dataclass
class Actions:
    """Those of inner functions and comprehensions are included."""

    writes: list[Term] = field(default_factory=list)
    calls: list[Term] = field(default_factory=list)
    returns: list[Term | None] = field(default_factory=list)


@functools.lru_cache(1024)
def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [
        step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG" or step.is_jump_target
    ]


def all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from all_code(inner)


def parameters(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def names_read(code: types.CodeType) -> Iterator[tuple[bool, list[str]]]:
    """For each read of a global or a closure: whether it is a global, and its name with any attributes."""
    for inner in all_code(code):
        chain: list[str] = []
        chains = []
        for step in instructions(inner):
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            if is_global or (step.opname == "LOAD_DEREF" and step.argval in code.co_freevars):
                chain = [step.argval]
                chains.append((is_global, chain))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(step.argval)
            else:
                chain = []
        yield from chains


def names_imported(code: types.CodeType) -> Iterator[str]:
    for inner in all_code(code):
        steps = instructions(inner)
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield from import_names(steps[index - 2].argval, step.argval, steps[index - 1].argval or ())
    for call in actions(code).calls:
        match call.of:
            case (Term(detail="import_module" | "__import__"), Term("constant", str(name)), *_):
                yield name


@functools.lru_cache(1024)
def actions(code: types.CodeType) -> Actions:
    found = Actions()
    names = (*parameters(code), *code.co_freevars)
    _Reading(code, {name: Term("local", name) for name in names}, set(code.co_freevars), found).read()
    return found


def _either(first: Term | None, second: Term | None) -> Term | None:
    if first and second and first is not second:
        return Term("either", None, (first, second))
    return first or second


class _Reading:
    """Goes through the instructions once, with terms in place of values."""

    def __init__(
        self, code: types.CodeType, variables: dict[str, Term | None], outer: set[str], found: Actions
    ) -> None:
        """`outer` names the variables that outlive a call."""
        self._code, self._variables, self._outer, self._found = code, variables, outer, found
        self._stack: list[Term | None] = []
        self._keywords: tuple[str, ...] = ()
        self._inner_arguments: dict[types.CodeType, list[Term | None]] = {}

    def read(self) -> None:
        jumps: dict[int, list[tuple[list[Term | None], dict[str, Term | None]]]] = {}
        has_ended = False
        for step in instructions(self._code):
            for stack, variables in jumps.pop(step.offset, ()):
                if has_ended:
                    self._stack, self._variables, has_ended = stack, variables, False
                else:
                    self._merge(stack, variables)
            if step.opcode in dis.hasjrel:
                effect = dis.stack_effect(step.opcode, step.arg, jump=True)
                stack = self._stack[:effect] if effect < 0 else self._stack + [None] * effect
                jumps.setdefault(step.argval, []).append((stack, dict(self._variables)))
            self._step(step)
            has_ended = bool(_ENDS.fullmatch(step.opname))
        for inner in filter(inspect.iscode, self._code.co_consts):
            variables = {name: self._variables.get(name) for name in inner.co_freevars}
            variables |= zip(parameters(inner), self._inner_arguments.get(inner, ()), strict=False)
            found = Actions(self._found.writes, self._found.calls)
            _Reading(inner, variables, self._outer & set(inner.co_freevars), found).read()

    def _merge(self, stack: list[Term | None], variables: dict[str, Term | None]) -> None:
        for depth in range(1, min(len(stack), len(self._stack)) + 1):
            self._stack[-depth] = _either(self._stack[-depth], stack[-depth])
        for name, term in variables.items():
            self._variables[name] = _either(self._variables.get(name), term)

    def _pop(self, count: int) -> list[Term | None]:
        """An exception handler finds things on the stack that no instruction put there."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _step(self, step: dis.Instruction) -> None:
        name, stack, writes = step.opname, self._stack, self._found.writes
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name in _DOES_NOTHING:
            return
        if name == "SET_FUNCTION_ATTRIBUTE":
            stack.append(self._pop(2)[1])
        elif re.match(r"(LOAD|STORE)_(FAST|DEREF)", name):
            self._variable(step)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack += [*[None] * (effect - 1), Term("global", step.argval)]
        elif name in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT"):
            stack.append(Term("constant", step.argval))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [Term("attribute", step.argval, tuple(self._pop(1))), *[None] * effect]
        elif name == "LOAD_SUPER_ATTR":
            owner = Term("call", (), (self._pop(3)[0],))
            stack += [Term("attribute", step.argval, (owner,)), *[None] * (effect + 2)]
        elif name == "BUILD_SLICE":
            self._pop(1 - effect)
            stack.append(Term("constant", slice(None)))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            stack.append(self._item())
        elif name == "BINARY_OP" and step.argrepr.endswith("="):
            target = self._pop(2)[0]
            writes.append(Term("item", ANY, (target,)))
            stack.append(target)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            writes.append(self._item())
            self._pop(-effect - 2)
        elif name == "STORE_SLICE":
            writes.append(Term("item", ANY, (self._pop(4)[1],)))
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            writes.append(Term("attribute", step.argval, (self._pop(-effect)[-1],)))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            writes.append(Term("global", step.argval))
            self._pop(-effect)
        elif name == "FOR_ITER":
            stack.append(Term("item", ANY, tuple(stack[-1:] or [None])))
        elif name == "UNPACK_SEQUENCE":
            whole = tuple(self._pop(1))
            stack += [Term("item", index, whole) for index in reversed(range(step.argval))]
        elif name == "COPY":
            items = self._pop(step.argval)
            stack += [*items, items[0]]
        elif name == "SWAP":
            items = self._pop(step.argval)
            stack += [items[-1], *items[1:-1], items[0]]
        elif name == "MAKE_FUNCTION":
            stack.append(self._pop(1 - effect)[-1])
        elif name == "RETURN_VALUE":
            self._found.returns += self._pop(1)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[step.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            self._call(step)
        elif name == "CALL_FUNCTION_EX":
            first, second, *_ = self._pop(1 - effect)
            self._found.calls.append(Term("forward", (), (first or second,)))
            stack.append(self._found.calls[-1])
        elif _PUSHES_NOTHING.match(name) or name == "PUSH_NULL" or name.startswith("LOAD_"):
            self._pop(-effect)
            stack += [None] * effect
        else:
            # Any other instruction takes some values and leaves a new one.
            self._pop(max(1 - effect, 0))
            stack += [None] * max(effect, 1)

    def _variable(self, step: dis.Instruction) -> None:
        """One instruction may load or store two variables."""
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        for verb, name in zip(re.findall("LOAD|STORE", step.opname), names, strict=True):
            if verb == "LOAD":
                self._stack.append(self._variables.get(name))
            else:
                (self._variables[name],) = self._pop(1)
                if name in self._outer:
                    self._found.writes.append(Term("local", name))

    def _item(self) -> Term:
        owner, key = self._pop(2)
        return Term("item", key.detail if key and key.kind == "constant" else ANY, (owner,))

    def _call(self, step: dis.Instruction) -> None:
        if step.opname == "CALL_KW" and (names := self._pop(1)[0]):
            self._keywords = names.detail
        first, second, *arguments = self._pop(step.argval + 2)
        # One of the two is empty, unless the second is the first argument, as it is for a comprehension.
        if first and second:
            arguments.insert(0, second)
        function = first or second
        if function and inspect.iscode(function.detail):
            earlier = self._inner_arguments.get(function.detail, [])
            merged = map(_either, arguments, [*earlier, *[None] * len(arguments)], strict=False)
            self._inner_arguments[function.detail] = list(merged)
        self._found.calls.append(Term("call", self._keywords, (function, *arguments)))
        self._stack.append(self._found.calls[-1])
        self._keywords = ()
