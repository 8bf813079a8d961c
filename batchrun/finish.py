"""The end of a run: record how it ended, write the batch's files, and give its summary."""

import contextlib

from .checkpoint import batches, outcomes
from .checkpoint.database import Checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.rescue import put_back
from .delivery import Delivery
from .engine.session import Ending
from .errors import WriteError
from .job.locations import Url
from .policy.stop import Stop, StopReason
from .publish import publish
from .review.summary import Summary, summarize


def finish(
    folder: JobFolder,
    db: Checkpoint,
    ending: Ending,
    *,
    delivery: Delivery | None = None,
    url: Url | None = None,
) -> Summary:
    batch, totals = ending.batch, outcomes.totals(db, ending.batch)
    if db.is_gone:
        stop = Stop(StopReason.WRITE_FAILED, f"{db.path} was deleted or replaced during the run.")
        summary = summarize(folder, db, batches.update_batch(db, batch, **_ended("stopped", stop)), totals)
        return summary | {"stop_message": f"{stop.message}\n{put_back(folder, db, ending.run_id)}"}
    state = "complete" if ending.state == "partial" and not totals.counts["pending"] else ending.state
    try:
        with db.transaction():
            batch = batches.update_batch(
                db, batch, **_ended(state, ending.stop if state == "stopped" else None)
            )
            batches.end_run(db, ending.run_id)
        db.sync()
        summary = publish(folder, db, batch, totals, delivery=delivery, url=url)
        if state == "complete" and batch.layout.rows:
            batches.close_redo(db, batch.lineage_id)
    except WriteError as error:
        failed = _ended("stopped", Stop.for_write_error(error))
        # A stop for the failure rate has to outlast this one, or the next run would go on.
        if batch.stop_reason != StopReason.FAILURE_RATE:
            with contextlib.suppress(WriteError):
                batches.update_batch(db, batch, **failed)
        return summarize(folder, db, batch, totals) | failed
    if ending.stays_stopped and summary["stop_reason"] == StopReason.FAILURE_RATE:
        summary["stop_message"] += "\nNothing has changed since, so nothing was run."
    return summary


def _ended(state: str, stop: Stop | None) -> dict[str, str | None]:
    if not stop:
        return {"state": state, "stop_reason": None, "stop_message": None, "stop_setting": None}
    return {
        "state": state,
        "stop_reason": stop.reason.value,
        "stop_message": stop.message,
        "stop_setting": stop.setting,
    }
