"""Hand a stored batch's results to a sink."""

import codecs
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from .checkpoint import answers, audits, outcomes, snapshots
from .checkpoint.batches import StoredBatch
from .checkpoint.database import Checkpoint
from .checkpoint.search import results_at
from .checkpoint.versions import stored_parts, task_facts
from .errors import UsageError
from .job.locations import Location
from .sinks.exploded import ExplodedResults
from .sinks.registry import SINKS, local_path, sink_for
from .sinks.results import Columns, Result, Results, pages
from .sinks.sink import TextSink
from .stamps import Stamper
from .text import plural
from .workspaces.kept import FORMS, kept_path


class StoredResults(Results):
    """Read them inside one transaction, so that they are of one moment while a run goes on."""

    def __init__(
        self, db: Checkpoint, batch: StoredBatch, status: str | None = None, rows: Sequence[int] | None = None
    ) -> None:
        """With `rows` it is a sheet for review: those alone, and with what `resolve --from` knows them by."""
        self._db, self._batch, self._status, self._chosen = db, batch, status, rows
        self.layout, self.is_exact = batch.layout, batch.is_exact
        self.extra = {FORMS[batch.workspace].field: self._kept_path} if batch.workspace else {}
        self.has_vectors = any(name.endswith(".embed") for name in stored_parts(db, batch.version))
        self._answered = answers.answered_rows(db, batch)
        if self._answered or batch.cascade_target or audits.audits_behind(db, batch):
            self.extra = {**self.extra, "by": self.giver()}
        if outcomes.has_samples(db, batch):
            self.extra = {**self.extra, "agreement": lambda result: result.agreement}
        if rows is not None:
            stamper = Stamper(db, batch)
            self.extra = {
                **self.extra,
                "key": lambda result: result.key,
                "row": lambda result: result.row,
                "stamp": lambda result: str(stamper.stamp(result)),
            }

    def as_written(self) -> Results:
        """A sheet for review is not exploded, as a person's answer is for a whole row."""
        field = self._batch.explode
        return ExplodedResults(self, field) if field and self._chosen is None else self

    def giver(self) -> Callable[[Result], str | None]:
        """For `_by`."""
        tasks = task_facts(self._db)

        def giver(result: Result) -> str | None:
            """A function or a command with no model has no such name."""
            if result.row in self._answered:
                return "person"
            if result.output is None or not result.version:
                return None
            return result.guessed_by or result.fallback or tasks[result.version].model

        return giver

    def _kept_path(self, result: Result) -> str | None:
        kept = next(snapshots.kept(self._db, self._batch, result.row), None)
        return str(kept_path(self._db, self._batch, kept)) if kept else None

    def __iter__(self) -> Iterator[Result]:
        if self._chosen is not None:
            chosen = results_at(self._db, self._batch, self._chosen)
            return (result for result in chosen if self._status in (None, result.status))
        if self.has_vectors:
            return _with_json(self.unprinted())
        return outcomes.results(self._db, self._batch, self._status)

    def unprinted(self) -> Iterator[Result]:
        if self._chosen is not None:
            return iter(self)
        return outcomes.results(self._db, self._batch, self._status, unprinted=True)

    def count(self) -> int:
        if self._chosen is not None:
            return sum(1 for _ in self)
        if self._status is None:
            return self.layout.rows
        return outcomes.totals(self._db, self._batch).counts[self._status]

    @functools.cached_property
    def columns(self) -> Columns:
        return outcomes.result_columns(self._db, self._batch, self.extra)


def _with_json(results: Iterator[Result]) -> Iterator[Result]:
    """The checkpoint would print one vector at a time, which takes three times as long."""
    from . import float_text

    # The work on so few numbers stays within the processor's cache.
    for page in pages(results, characters=50_000):
        texts = float_text.as_json([result.vector for result in page if result.vector])
        for result in page:
            yield result._replace(output=next(texts)) if result.vector else result


def export_to(
    target: Location,
    db: Checkpoint,
    batch: StoredBatch,
    status: str | None = None,
    rows: Sequence[int] | None = None,
) -> int:
    """Returns how many cells were escaped."""
    sink = sink_for(target)
    with local_path(target) as path, db.transaction():
        results = StoredResults(db, batch, status, rows).as_written()
        sink.save(path, results)
    return results.escaped


def export(
    file: TextIO,
    format: str,
    db: Checkpoint,
    batch: StoredBatch,
    status: str | None = None,
    rows: Sequence[int] | None = None,
) -> int:
    """To a stream, which gets no byte-order mark. Returns how many cells were escaped."""
    if format not in SINKS:
        raise UsageError(f"--format cannot be {format!r}. {SINKS.hint(format)}")
    with db.transaction():
        results = StoredResults(db, batch, status, rows).as_written()
        file.writelines(_text(format, results))
    return results.escaped


def _text(format: str, results: Results) -> Iterator[str]:
    if isinstance(sink := sink_for(Path(f"results.{format}")), TextSink):
        yield from sink.text(results)
        return
    with tempfile.TemporaryFile() as written:
        sink.write(written, results)
        written.seek(0)
        try:
            # In large pieces, so that nothing of a binary format gets out.
            yield from codecs.iterdecode(iter(lambda: written.read(1 << 20), b""), "utf-8")
        except UnicodeDecodeError:
            raise UsageError(f"--format {format} is not text. Use -o results.{format}.") from None


def escape_notes(count: int) -> list[str]:
    if not count:
        return []
    return [
        f"{plural(count, 'cell')} got a leading ' so that no spreadsheet runs a formula; --exact adds none"
    ]
