"""How the work and the memory of the commands grow with a batch. Nothing here is timed."""

import gc
import sqlite3
import tracemalloc
import weakref
from pathlib import Path

import pytest

import batchrun
from batchrun.review.diff import Diff
from batchrun.sources import mangling


def wants_fix(row):
    if row["text"] == "wrong":
        raise ValueError("wrong")
    return row["text"]


def steps_to_retry_edits(monkeypatch, name, count, line, old_batches=0):
    """Hundreds of instructions of SQLite's, from the run's first write to its end."""
    options = {"name": name, "key": "id", "stop": {"failure_rate": 1}}
    for night in range(old_batches):
        rows = ({"id": n, "text": f"night {night}", "more": ""} for n in range(500))
        batchrun.run(wants_fix, rows, limit=1, **options)
    Path("in.csv").write_text("id,text,more\ngood,row,\n" + "".join(map(line.format, range(count))))
    batch = batchrun.run(wants_fix, "in.csv", **options)
    Path("fixed.csv").write_bytes(batch.files["failures"].read_bytes().replace(b",wrong,", b",right,"))
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **keywords):
        db = connect(*arguments, **keywords)

        # Every writer checks all of the file's pages first, whatever it is going to do.
        def trace(statement):
            if statement == "BEGIN":
                db.set_progress_handler(lambda: steps.append(1), 100)

        db.set_trace_callback(trace)
        return db

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting)
        assert batchrun.retry(batch, edited="fixed.csv").counts["failed"] == 0
    return len(steps)


@pytest.mark.parametrize("line", ["{},wrong,\n", "{},wrong\n"], ids=["failed", "unreadable"])
def test_edits_take_work_in_step_with_their_number_and_none_for_old_batches(project, monkeypatch, line):
    few = steps_to_retry_edits(monkeypatch, "few", 50, line)
    assert steps_to_retry_edits(monkeypatch, "many", 400, line) < 9 * few
    assert steps_to_retry_edits(monkeypatch, "old", 50, line, old_batches=4) < 1.1 * few


OUTPUT_SIZE = 300_000


def long_answer(row):
    return {"text": row["letter"] * OUTPUT_SIZE}


def test_reading_long_outputs_holds_only_a_few_at_a_time(project):
    for letter in "ab":
        rows = [{"id": n, "letter": letter} for n in range(40)]
        batch = batchrun.run(long_answer, rows, key="id")
    diff = Diff(None, None, None)
    readers = {
        "diff": lambda: [line for line in diff.lines(100) if "40 changed output" in line],
        "diff --json": lambda: sum(map(len, diff.json_pieces())) > 80 * OUTPUT_SIZE,
        "export to CSV": lambda: batch.export("out.csv") or Path("out.csv").stat().st_size > 40 * OUTPUT_SIZE,
        "retry --where": lambda: batchrun.retry(batch, where="id == 7").counts["total"] == 40,
    }
    for name, read in readers.items():
        tracemalloc.start()
        try:
            assert read(), name
            assert tracemalloc.get_traced_memory()[1] < 20 * OUTPUT_SIZE, name
        finally:
            tracemalloc.stop()


def test_keys_with_no_row_number_are_not_each_compared_with_all(project, monkeypatch):
    keys = [f"{n:013}" for n in range(1, 200)]
    rows = [{"id": key, "text": "wrong"} for key in keys]
    batch = batchrun.run(wants_fix, rows, key="id", stop={"failure_rate": 1})
    project.write("fixed.csv", "_key,text\n" + "".join(f"{key},right\n" for key in keys))
    compared, looks_mangled = [], mangling.looks_mangled
    monkeypatch.setattr(
        mangling, "looks_mangled", lambda *pair: compared.append(pair) or looks_mangled(*pair)
    )
    assert batchrun.retry(batch, edited="fixed.csv").counts["failed"] == 0
    assert len(compared) <= len(keys)


def test_what_a_failed_call_had_in_hand_is_freed_without_the_cycle_collector(project):
    class Document:
        pass

    alive, seen = weakref.WeakSet(), []

    async def fails(row):
        alive.add(document := Document())
        seen.append(len(alive))
        raise ValueError(document)

    gc.disable()
    try:
        batchrun.run(fails, [{"id": n} for n in range(15)], concurrency=1, keep=True)
    finally:
        gc.enable()
    assert len(seen) == 15 and max(seen) <= 2
