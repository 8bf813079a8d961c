"""Lineages, batches and runs."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import jsontext
from ..job.load import JobSource
from ..job.table_target import TableTarget
from ..job.task_settings import WorkspaceKind
from ..layout import Layout
from ..policy.setting_secrets import without_secrets
from .database import Checkpoint
from .results_view import WORK_OUTPUT

GOOD = "('succeeded', 'retried')"
# In a query of `work`: a person's answer, or else the task's output.
RESULT_OF_WORK = f"coalesce((SELECT output FROM answered WHERE work_id = work.id), {WORK_OUTPUT})"


@dataclass(frozen=True)
class Lineage:
    # None until its first batch is stored.
    id: int | None
    name: str
    version: str
    kept_for: str | None = None
    # It is a redo that no run has reported complete.
    is_open_redo: bool = False
    # That redo asked for fresh answers, so its batches replay no reply from a run before this one.
    replays_from: int = 0


@dataclass(frozen=True)
class StoredBatch:
    id: int
    name: str
    lineage_id: int
    input_digest: str
    input_path: str | None
    layout: Layout
    reused: int
    job: str | None
    version: str
    replays_from: int
    fields: list[str]
    output_path: str | None
    results_table: TableTarget | None
    table_writes: int | None
    workspace: WorkspaceKind | None
    state: str
    stop_reason: str | None
    stop_message: str | None
    stop_setting: str | None
    signature: str | None
    files_stamp: str | None
    is_exact: bool
    explode: str | None
    cascade_target: float | None
    escaped: int | None
    created_at: float
    used_at: float


def find_batches(db: Checkpoint, **equal: Any) -> list[StoredBatch]:
    """The one that `run` last worked on comes first."""
    where = " AND ".join(["1", *(f"{column} = :{column}" for column in equal)])
    cursor = db.execute(f"SELECT * FROM batches WHERE {where} ORDER BY used_at DESC", equal)
    rows = [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor]
    for row in rows:
        row.update(layout=Layout(**jsontext.loads(row["layout"])), fields=jsontext.loads(row["fields"]))
        row["results_table"] = row["results_table"] and TableTarget(**jsontext.loads(row["results_table"]))
    return [StoredBatch(**row) for row in rows]


def source_plugins(db: Checkpoint) -> Iterator[str | None]:
    yield from (batch.layout.plugin for batch in find_batches(db))


def update_batch(db: Checkpoint, batch: StoredBatch, **values: Any) -> StoredBatch:
    stored = {
        name: jsontext.dumps(value) if isinstance(value, list | TableTarget) else value
        for name, value in values.items()
    }
    with db.transaction():
        assignments = ", ".join(f"{column} = :{column}" for column in values)
        db.execute(f"UPDATE batches SET {assignments} WHERE id = :id", {**stored, "id": batch.id})
    return dataclasses.replace(batch, **values)


def storable_job(source: JobSource) -> str | None:
    """None where the job holds Python objects, which only the program that made them has."""
    try:
        return jsontext.dumps(without_secrets(jsontext.loads(jsontext.dumps(vars(source)))))
    except TypeError, ValueError:
        return None


def last_use(db: Checkpoint) -> float:
    return float(db.execute("SELECT coalesce(max(used_at), 0) FROM batches").fetchone()[0])


def next_use(db: Checkpoint) -> float:
    """Now, but after every earlier use even if the clock was set back."""
    return max(time.time(), last_use(db) + 0.001)


def lineages(db: Checkpoint) -> list[Lineage]:
    """The most recently used comes first."""
    rows = db.execute(
        """SELECT id, name, version, kept_for, is_open_redo, replays_from FROM lineages
        ORDER BY (SELECT max(used_at) FROM batches WHERE lineage_id = lineages.id) DESC"""
    )
    return [Lineage(*row) for row in rows]


def lineage_of(db: Checkpoint, batch: StoredBatch) -> Lineage:
    return next(lineage for lineage in lineages(db) if lineage.id == batch.lineage_id)


def lineage_for_task(db: Checkpoint, name: str, version: str) -> Lineage | None:
    """The latest that began with this task or was kept for it, and has anything to show."""
    fitting = (one for one in lineages(db) if one.name == name and version in (one.version, one.kept_for))
    return next((lineage for lineage in fitting if has_paid(db, lineage)), None)


def latest_batch(db: Checkpoint, name: str, **equal: Any) -> StoredBatch | None:
    """Among those with this name from --batch, or with none. One with no rows is passed over."""
    named = {lineage.id for lineage in lineages(db) if lineage.name == name}
    found = find_batches(db, **equal)
    return next((batch for batch in found if batch.lineage_id in named and batch.layout.rows), None)


def has_paid(db: Checkpoint, lineage: Lineage) -> bool:
    """Whether it has a good result, or a row with a provider."""
    query = """SELECT 1 FROM work WHERE lineage_id = ?
        AND (output IS NOT NULL OR id IN (SELECT work_id FROM submitted))"""
    return db.has(query, (lineage.id,))


def add_batch(db: Checkpoint, lineage: Lineage, digest: str, path: str | None, layout: Layout) -> StoredBatch:
    lineage_id = lineage.id
    if lineage_id is None:
        lineage_id = db.execute(
            "INSERT INTO lineages (name, version, is_open_redo, replays_from) VALUES (?, ?, ?, ?)",
            (lineage.name, lineage.version, lineage.is_open_redo, lineage.replays_from),
        ).lastrowid
    stem = lineage.name or f"{time.strftime('%Y%m%d-%H%M%S')}-{jsontext.digest([digest, lineage_id])[:4]}"
    taken = {name.casefold() for (name,) in db.execute("SELECT name FROM batches")}
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    name = next(name for name in names if name.casefold() not in taken)
    db.execute(
        """INSERT INTO batches (name, lineage_id, input_digest, input_path, layout, replays_from, created_at,
            used_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?)""",
        (
            name,
            lineage_id,
            digest,
            path,
            jsontext.dumps(layout),
            lineage.replays_from,
            time.time(),
            next_use(db),
        ),
    )
    return find_batches(db, name=name)[0]


def keep_results(db: Checkpoint, lineage_id: int, version: str | None) -> None:
    db.execute("UPDATE lineages SET kept_for = ? WHERE id = ?", (version, lineage_id))


def close_redo(db: Checkpoint, lineage_id: int) -> None:
    """From now on --redo starts another, and new batches replay any stored reply."""
    with db.transaction():
        db.execute(
            "UPDATE lineages SET is_open_redo = 0, replays_from = 0 WHERE id = ? AND is_open_redo",
            (lineage_id,),
        )


def good_by_version(db: Checkpoint, batch: StoredBatch) -> dict[str, int]:
    """Rows that a provider is working on count too: they are paid for."""
    query = f"""SELECT coalesce(s.version, r.version), count(*)
        FROM results r LEFT JOIN submitted s USING (work_id)
        WHERE batch_id = ? AND (r.status IN {GOOD} OR s.version IS NOT NULL) AND given_by IS NULL
        GROUP BY 1"""
    return dict(db.execute(query, (batch.id,)))


def next_run_id(db: Checkpoint) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) + 1 FROM runs").fetchone()[0])


def begin_run(db: Checkpoint, batch: StoredBatch, command: str) -> int:
    """The caller holds the lock, so any run that has not ended is dead."""
    db.execute(
        """UPDATE work SET deaths = deaths + 1
        WHERE id IN (SELECT value FROM runs, json_each(in_flight) WHERE in_flight IS NOT NULL)"""
    )
    db.execute("UPDATE runs SET in_flight = NULL WHERE in_flight IS NOT NULL")
    db.execute("UPDATE batches SET state = 'interrupted' WHERE state = 'running'")
    insert = "INSERT INTO runs (batch_id, command, started_at) VALUES (?, ?, ?)"
    return db.execute(insert, (batch.id, command, time.time())).lastrowid or 0


def end_run(db: Checkpoint, run_id: int) -> None:
    db.execute("UPDATE runs SET ended_at = ?, in_flight = NULL WHERE id = ?", (time.time(), run_id))
