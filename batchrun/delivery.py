"""Get results into `results.table`: from a thread while rows run, and all that is missing at the end.

A batch is marked as behind before its rows run, and until all are in the table. So after a kill or an
outage, the next run knows to catch up, even where its own input no longer has those rows.
"""

import array
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

from . import jsontext
from .checkpoint import outcomes, table_rows
from .checkpoint.batches import StoredBatch, find_batches, update_batch
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.search import results_at
from .databases.database import DatabaseError, Unavailable
from .errors import UsageError, WriteError
from .events import Listener
from .exports import StoredResults
from .job.row import Row
from .job.table_target import TableTarget
from .layout import Layout
from .sinks.results import Result, pages
from .sinks.sink import KeyedSink
from .sinks.table import TableSink
from .text import one_line, plural

# Seconds between looks for new results. In a large checkpoint a look is slow, and they come less often.
INTERVAL, INTERVAL_PER_LOOK = 0.5, 20
ROWS_PER_LOOK, ROWS_PER_PAGE = 20_000, 1_000
# How long the end of a run waits for a database that is down, unless `breaker.give_up` is shorter.
PATIENCE = 30.0


class Delivery(Listener):
    def __init__(self, folder: JobFolder, target: TableTarget, patience: float = 0.0) -> None:
        self._folder, self._target, self._patience = folder, target, min(patience, PATIENCE)
        self._sink: KeyedSink = TableSink(target, folder.path)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._written = 0
        # By batch and row, a hash of the result that has arrived. It spares a second comparison.
        self._delivered: dict[int, array.array[int]] = {}
        # By batch and by a key as only the table spells it, the batch's key that has been written there.
        self._owners: dict[tuple[int, str], str] = {}

    def check(self, db: Checkpoint, layout: Layout) -> None:
        """Before any call, with the input's rows in hand."""
        try:
            with contextlib.closing(self._sink):
                self._sink.check(layout, lambda: table_rows.rows_in_hand(db))
        except DatabaseError as error:
            raise UsageError(
                f"The table {self._target} cannot be written, so nothing was run: {error}."
            ) from None

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        if to_do:
            self._thread = threading.Thread(target=self._follow, args=[batch], name="delivery", daemon=True)
            self._thread.start()

    def ended(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _follow(self, name: str) -> None:
        """Trouble here stops nothing. What is left of it by the end, `catch_up` reports."""
        since, wait = 0.0, INTERVAL
        with contextlib.suppress(UsageError, WriteError), open_checkpoint(self._folder.checkpoint) as db:
            (batch,) = find_batches(db, name=name)
            left_out = table_rows.rows_left_out(db, batch)
            while not self._stopping.wait(wait):
                began = time.monotonic()
                rows, latest = table_rows.ended_since(db, batch, since, ROWS_PER_LOOK)
                wait = max(INTERVAL, INTERVAL_PER_LOOK * (time.monotonic() - began))
                try:
                    for _ in self._write(db, batch, (row for row in rows if row not in left_out)):
                        if self._stopping.is_set():
                            return
                    since = latest
                except DatabaseError:
                    self._sink.close()
                    # A database that has crashed may have lost its last commits.
                    self._delivered.clear()

    def catch_up(self, db: Checkpoint, batch: StoredBatch) -> StoredBatch:
        """Write what the table lacks of this batch, and of others that are behind. Raises WriteError."""
        batch = update_batch(db, batch, table_writes=None)
        behind = [each for each in reversed(find_batches(db)) if self._is_behind(each, batch)]
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=tenacity.stop_after_delay(0 if batch.state == "interrupted" else self._patience),
            wait=tenacity.wait_fixed(INTERVAL),
            reraise=True,
        )
        refusals = []
        try:
            for each in behind:
                if refusal := retrying(self._write_all, db, each):
                    refusals.append(refusal)
                else:
                    update_batch(db, each, table_writes=self._written)
        except (DatabaseError, UsageError) as error:
            refusals.append(f"{str(error).rstrip('.')}.")
        if refusals:
            failed = WriteError(f"The table {self._target} lacks results: {refusals[-1]}")
            failed.remedy = "Once that is fixed, the next run or resume writes what is missing"
            raise failed
        return update_batch(db, batch, table_writes=self._written)

    def _is_behind(self, other: StoredBatch, batch: StoredBatch) -> bool:
        return (
            other.table_writes is None
            and other.layout.key_column == batch.layout.key_column
            and other.results_table is not None
            and other.results_table.table == self._target.table
        )

    def _write_all(self, db: Checkpoint, batch: StoredBatch) -> str | None:
        """Returns what to say of the rows that the table has refused."""
        left_out = table_rows.rows_left_out(db, batch)
        rows = (row for row in range(1, batch.layout.rows + 1) if row not in left_out)
        with contextlib.closing(self._sink):
            refused = itertools.chain.from_iterable(self._write(db, batch, rows))
            if first := next(refused, None):
                count = plural(1 + sum(1 for _ in refused), "row")
                key, reason = first
                return f"it refuses {count} of batch {batch.name}, such as {one_line(key, 60)!r}: {reason}."
        return None

    def _write(
        self, db: Checkpoint, batch: StoredBatch, rows: Iterable[int]
    ) -> Iterator[list[tuple[str, str]]]:
        """Yields after each page: the keys that were refused, each with the reason."""
        giver = StoredResults(db, batch).giver()
        find_clash = functools.partial(self._find_clash, db, batch)
        delivered = self._delivered.setdefault(batch.id, array.array("q", [0]) * (batch.layout.rows + 1))
        for some in itertools.batched(rows, ROWS_PER_PAGE, strict=False):
            results = (each for each in results_at(db, batch, some) if delivered[each.row] != hash(each))
            for page in pages(filter(self._has_key, results), ROWS_PER_PAGE):
                written, refused = self._sink.upsert(
                    _blanking_withdrawn(db, batch, page), list(map(giver, page)), batch.layout, find_clash
                )
                self._written += written
                for result in () if refused else page:
                    delivered[result.row] = hash(result)
                yield refused

    def _find_clash(
        self, db: Checkpoint, batch: StoredBatch, spellings: Mapping[str, str]
    ) -> tuple[str, str] | None:
        taken = outcomes.runnable_keys(db, batch, tuple(spellings.values()))
        for key, spelling in spellings.items():
            owner = spelling if spelling in taken else self._owners.setdefault((batch.id, spelling), key)
            if owner != key:
                return key, owner
        return None

    def _has_key(self, result: Result) -> bool:
        """A row that was turned away for an empty key has been given one of batchrun's own."""
        return not result.error_type or bool(
            jsontext.as_text(Row(result.input_values()).get(self._target.key)).strip()
        )


def _blanking_withdrawn(db: Checkpoint, batch: StoredBatch, page: list[Result]) -> list[Result]:
    """A row with no result keeps its cells, unless a person has taken that result back. Then each is null."""
    withdrawn = table_rows.withdrawn_outputs(db, batch, [each.row for each in page if each.output is None])

    def blanked(result: Result) -> Result:
        output = jsontext.loads(withdrawn[result.row])
        return result._replace(output=jsontext.dumps(dict.fromkeys(output) if type(output) is dict else None))

    return [blanked(each) if each.row in withdrawn else each for each in page]
