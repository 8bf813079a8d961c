"""What makes an answer right: which field is judged, which values are the same, and how sure a share is."""

import contextlib
import functools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .. import jsontext
from ..errors import UsageError, nearest
from ..job.output import definition_of
from ..job.row import find_column

# 95% of a normal distribution lies within this many standard deviations of its mean.
_Z = 1.959963984540054
_TRUTH_WORDS = {"true": "true", "yes": "true", "false": "false", "no": "false"}
# These stand for a boolean only where the answers are booleans.
_TRUTH_MARKS = dict.fromkeys(("1", "y", "t"), "true") | dict.fromkeys(("0", "n", "f"), "false")
_NUMBER = re.compile(r"([-+]?)(0|[1-9][0-9]*|(?=\.[0-9]))(?:\.([0-9]*))?(e[-+][0-9]{1,2})?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9]+$)")
_WORD_BREAKS = re.compile(r"(?<=[^\W_])[ _-]+(?=[^\W_])")
_LONGEST_CACHED = 200
# The place of the last of `_spellings`.
_AS_TRUTH = 5


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval for a share. Unlike the plain one, it holds for few rows and near 0 and 1."""
    if not total:
        return 0.0, 1.0
    middle = (right + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return (0.0 if right == 0 else middle - reach), (1.0 if right == total else middle + reach)


def gold_column(name: str, columns: Sequence[str]) -> str:
    """As the input spells it."""
    if (column := find_column(name, columns) or find_column(name.strip(), columns)) is None:
        raise UsageError(f"--gold {name!r} is no column of the input. {nearest(name, columns)}")
    return column


def choose_field(fields: Sequence[str], gold: str, asked: str | None = None) -> str | None:
    """The field of the output that is held against the gold column. None is the whole output."""
    if asked is not None:
        if found := find_column(asked, fields) or find_column(asked.removeprefix("output."), fields):
            return found
        if asked == "output":
            return None
        hint = nearest(asked, fields) if fields else "It has none, so leave --field out."
        raise UsageError(f"--field {asked!r} is no field of the output. {hint}")
    if len(fields) <= 1:
        return next(iter(fields), None)
    if found := find_column(gold, fields):
        return found
    # A column such as `true_label` or `Label (gold)` is for the field `label`.
    if len(alike := [field for field in fields if _as_words(field) in _as_words(gold)]) == 1:
        return alike[0]
    raise UsageError(
        f"The output has several fields. Say which one {gold!r} is for, with --field: {', '.join(fields)}."
    )


def _as_words(name: str) -> str:
    return f" {' '.join(re.findall(r'[^\W_]+', name.casefold()))} "


def answer_in(output: Any, field: str | None) -> Any:
    """An output that is no object, as a fallback may give, is its own answer."""
    return output.get(field) if field is not None and isinstance(output, dict) else output


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Classes:
    """Sorts answers and gold values into classes: an answer is right if `of(answer) == of(gold)`."""

    def __init__(
        self, schema: dict[str, Any] | None, field: str | None, examples: Sequence[Any] = ()
    ) -> None:
        """`schema` is the whole output's. Where it lists no choices, `examples` of answers show the type."""
        part = schema or {}
        if field is not None:
            fields = (each.get("properties", {}) for each in _alternatives(part, part))
            part = {"anyOf": [each[field] for each in fields if field in each]}
        self.choices = [choice for each in _alternatives(part, schema or {}) for choice in _choices(each)]
        # Each spelling, from the strictest to the loosest, with the choices that it may stand for.
        self._spelt: dict[tuple[int, str], dict[str, Any]] = defaultdict(dict)
        for choice in self.choices or _truth_choices(examples):
            for spelling in enumerate(_spellings(choice)):
                self._spelt[spelling][jsontext.dumps(choice)] = choice
        # The F among grades A to F does not stand for false.
        truths = [(_AS_TRUTH, "true"), (_AS_TRUTH, "false")]
        if not all(spelling in self._spelt for spelling in truths):
            self._spelt = {key: alike for key, alike in self._spelt.items() if key not in truths}
        self._has_numbers = bool(examples) and all(type(each) in (int, float) for each in examples)
        self._cached = functools.lru_cache(maxsize=10_000, typed=True)(self._of)

    def of(self, value: Any) -> str:
        """An id of the value's class, which is not for showing."""
        if isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_CACHED):
            return self._cached(value)
        return self._of(value)

    def name(self, value: Any) -> str:
        """The value's class, spelt as the schema's choice is, or else as this value is."""
        value = next(iter(self._choice_meant(value).values()), value)
        text = " ".join(_as_text(value).split())
        return _number(text) or text

    def is_choice(self, value: Any) -> bool:
        return bool(self._choice_meant(value))

    def _of(self, value: Any) -> str:
        if meant := self._choice_meant(value):
            return jsontext.digest(["choice", *meant])
        text = _plain(value)
        if self._has_numbers:
            text = _LEADING_ZEROS.sub("", text)
        return jsontext.digest(_TRUTH_WORDS.get(text, text))

    def _choice_meant(self, value: Any) -> dict[str, Any]:
        """The one choice that is closest to the value, under its JSON; empty if there is none, or a tie."""
        if self._spelt:
            for spelling in enumerate(_spellings(value)):
                if alike := self._spelt.get(spelling):
                    return alike if len(alike) == 1 else {}
        return {}


def _alternatives(
    part: Any, root: dict[str, Any], followed: tuple[str, ...] = ()
) -> Iterator[dict[str, Any]]:
    """A part of a schema, and the parts that it refers to or offers."""
    if not isinstance(part, dict):
        return
    yield part
    if (reference := part.get("$ref")) and reference not in followed:
        yield from _alternatives(definition_of(reference, root), root, (*followed, reference))
    for word in ("anyOf", "oneOf", "allOf"):
        for other in part.get(word, ()):
            yield from _alternatives(other, root, followed)


def _choices(part: dict[str, Any]) -> list[Any]:
    if "const" in part:
        return [part["const"]]
    if "enum" in part:
        return list(part["enum"])
    return [True, False] if "boolean" in part.get("type", ()) else []


def _truth_choices(examples: Sequence[Any]) -> list[Any]:
    """The task's own words for true and false, if its answers are mostly those."""
    texts = [_plain(each) for each in examples]
    if examples and set(texts) <= {"0", "1"}:
        return [1, 0]
    if sum(text in _TRUTH_WORDS for text in texts) <= len(texts) / 2:
        return []
    return ["yes", "no"] if {"yes", "no"} & set(texts) else [True, False]


def _spellings(value: Any) -> Iterator[str]:
    """Ever looser ones. Two choices that differ only in letter case are told apart by an early one."""
    yield jsontext.dumps(value)
    text = " ".join(_as_text(value).split())
    yield text
    yield text.casefold()
    yield (text := _plain(value))
    yield (text := _WORD_BREAKS.sub(" ", _LEADING_ZEROS.sub("", text)))
    yield _TRUTH_WORDS.get(text) or _TRUTH_MARKS.get(text, text)


def _as_text(value: Any) -> str:
    return "null" if value is None else jsontext.as_text(value)


def _plain(value: Any) -> str:
    """Without what differs between two ways of saving one value: letter case, spacing, a number's form."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = jsontext.loads(value)
    if isinstance(value, list):
        return jsontext.dumps([_plain_text(each) for each in value])
    if isinstance(value, dict):
        return jsontext.canonical({name: _plain_text(each) for name, each in value.items()}).decode()
    return _plain_text(value)


def _plain_text(value: Any) -> str:
    text = jsontext.canonical(value).decode() if isinstance(value, list | dict) else _as_text(value)
    if isinstance(value, float):
        text = repr(value)
    text = " ".join(unicodedata.normalize("NFC", text.casefold()).split())
    return _number(text) or text


def _number(text: str) -> str | None:
    """One spelling for each number. A code with a leading zero, such as 007, is none."""
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    elif _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not (found := _NUMBER.fullmatch(text)):
        return None
    sign, whole, fraction, exponent = found.groups("")
    if not (exponent or fraction.strip("0")):
        return f"-{whole}" if sign == "-" and whole.strip("0") else whole or "0"
    # A spreadsheet keeps 15 digits.
    return f"{float(text):.15g}"
