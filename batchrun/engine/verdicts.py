"""A person's verdict on a failed item."""

import time
from typing import Any

from ..checkpoint import batches, outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.history import History
from ..checkpoint.journal import Event, Journal
from ..errors import Failure, UsageError
from ..review.summary import Summary, publish
from ..tasks.acceptance import storable


def resolve_item(
    folder: JobFolder, db: Checkpoint, batch: StoredBatch, key: str, *, done: bool, output: Any
) -> Summary:
    history = History(db, batch)
    items = history.items(key)
    failed = [item for item in items if item["status"] == "failed"]
    if not failed:
        state = f"is {items[0]['status']}, not failed" if items else f"is not in batch {batch.name}"
        raise UsageError(f"Key {key!r} {state}. `batchrun failures` lists the keys that can be resolved.")
    item = failed[0]
    try:
        stored = storable(output)
    except Failure as failure:
        raise UsageError(f"--output: {failure.message}.") from None
    spent = item["attempts"], 0, 0, 0, None, None
    with db.transaction():
        run_id = batches.begin_run(db, batch, "resolve")
        journal = Journal(db, run_id, batches.version_in_use(db, batch))
        if done:
            journal.good(
                item["work_id"],
                spent,
                "retried" if item["attempts"] > 1 else "succeeded",
                stored,
                None,
                False,
            )
            for step, _ in journal.steps(item["work_id"], history.work_key(item)):
                # The verdict's output is the item's, and so no tool's or step's.
                if step.kind == "task" or step.state == "intended":
                    output = stored if step.kind == "task" else None
                    journal.put_step(item["work_id"], step._replace(state="confirmed", output=output))
        else:
            reason = f"resolved by hand after {item['error_type']}"
            journal.no_result(item["work_id"], spent, "skipped", "Skip", reason, False)
        action = f"marked {'done' if done else 'skipped'} by hand"
        journal.event(Event("resolve", "task", action, time.time(), item["work_id"], key))
        journal.commit()
        batches.end_run(db, run_id)
    db.sync()
    return publish(folder, db, batches.find_batches(db, id=batch.id)[0], outcomes.totals(db, batch))
