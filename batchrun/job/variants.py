"""The variants of a job that `compare` tries: each is a name and some job keys."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .. import jsontext
from ..errors import UsageError
from ..text import one_line
from .load import Job, load_job, parse_override
from .settings import Settings

AS_WRITTEN = "as written"
_SECTIONS = "|".join(field.name for field in dataclasses.fields(Settings))
# Only where another key follows, as a prompt may have semicolons of its own.
_SEPARATOR = re.compile(rf"\s*;\s*(?=(?:{_SECTIONS})(?:\.[\w-]+)*=|\w+(?:\.[\w-]+)+=)")

# As for --variant, or job keys with their values.
type WrittenVariant = str | Mapping[str, Any]


class Variant(NamedTuple):
    name: str
    changes: dict[str, Any]


def read_variants(written: Iterable[WrittenVariant]) -> list[Variant]:
    if isinstance(written, str | Mapping):
        written = [written]
    variants = list(map(_read, written))
    if not variants:
        raise UsageError("There is nothing to compare the job with. Add --variant KEY=VALUE.")
    for index, variant in enumerate(variants):
        if variant.changes in (other.changes for other in variants[:index]):
            raise UsageError(f"--variant {one_line(variant.name, 80)!r} is given twice. Leave one out.")
    return variants


def _read(written: WrittenVariant) -> Variant:
    if isinstance(written, Mapping) and written:
        return Variant("; ".join(f"{key}={_as_typed(value)}" for key, value in written.items()), {**written})
    if not isinstance(written, str) or "=" not in written[1:]:
        raise UsageError(
            f"--variant {written!r} sets nothing. Write KEY=VALUE, as in --variant task.model=ollama/qwen3."
        )
    with blaming(written):
        return Variant(written, dict(map(parse_override, _SEPARATOR.split(written))))


def _as_typed(value: Any) -> str:
    try:
        return value if isinstance(value, str) else jsontext.dumps(value)
    except TypeError, ValueError:
        return getattr(value, "__name__", None) or repr(value)


def varied(job: Job, variant: Variant) -> Job:
    other = load_job(job.source.with_settings(variant.changes))
    was, now = job.settings, other.settings
    if (now.name, now.input) != (was.name, was.input):
        raise UsageError("all variants share the job's name and input. Change those for all, with --set.")
    if now.limits.max_cost != was.limits.max_cost:
        raise UsageError("limits.max_cost is one budget for all variants. Change it with --set.")
    return other.renamed(job.name)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Has an error say which variant it is about."""
    try:
        yield
    except UsageError as error:
        if name == AS_WRITTEN:
            raise
        raise UsageError(f"--variant {one_line(name, 80)!r}: {error}") from None
