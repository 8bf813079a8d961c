"""A batch's summary and its files."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ..checkpoint import answers, outcomes
from ..checkpoint.approvals import count_waiting
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.journal import spending_of
from ..checkpoint.outcomes import Totals
from ..checkpoint.submissions import standing
from ..errors import JobLocked, UsageError, WriteError
from ..events import STATUSES
from ..job.locations import is_stored_url
from ..policy.setting_secrets import message_without_secrets
from ..workspaces.kept import FORMS
from .cascade import cascade_summary
from .provenance import provenance

Summary = dict[str, Any]
ERRORS_LISTED = 5


def batch_files(folder: JobFolder, batch: StoredBatch) -> dict[str, Path]:
    home, output = folder.path / batch.name, batch.output_path
    return {
        "checkpoint": folder.checkpoint,
        "results": home / f"results.{batch.layout.format}",
        "failures": home / "failures.csv",
        "summary": home / "summary.json",
        **({form.folder: home / form.folder} if (form := FORMS.get(batch.workspace or "")) else {}),
        **({"output": Path(output)} if output and not is_stored_url(output) else {}),
    }


def summarize(folder: JobFolder, db: Checkpoint, batch: StoredBatch, totals: Totals | None = None) -> Summary:
    totals = totals or outcomes.totals(db, batch)
    state, spending = batch.state, spending_of(db, batch.id)
    if state == "running" and not folder.is_locked():
        state = "interrupted"
    elif state == "partial" and not totals.counts["pending"]:  # a later batch did the rest
        state = "complete"
    answered = len(answers.answered_rows(db, batch))
    errors = outcomes.commonest_errors(db, batch, ERRORS_LISTED) if totals.counts["failed"] else []
    return {
        "batch": batch.name,
        "job": folder.name,
        "state": state,
        "stop_reason": batch.stop_reason,
        "stop_message": batch.stop_message,
        "counts": totals.counts,
        "reused": batch.reused,
        "submitted": standing(db, batch).rows,
        "fallbacks": totals.fallbacks,
        "new_failures": totals.new_failures,
        "errors": [{"type": kind, "count": count, "message": message} for kind, count, message in errors],
        "tokens": {
            "input": spending.input_tokens,
            "output": spending.output_tokens,
            "cached": spending.cached_tokens,
        },
        "cost_usd": spending.cost_usd and round(spending.cost_usd, 10),
        "files": {name: str(path) for name, path in batch_files(folder, batch).items()}
        | ({"output": batch.output_path} if batch.output_path else {}),
        "replayed": spending.replayed,
        **provenance(db, batch, totals.counts["succeeded"] + totals.counts["retried"] - answered),
        "escaped": batch.escaped or 0,
        "input_notes": batch.layout.notes,
        "needs_approval": count_waiting(db, batch) if totals.counts["failed"] else 0,
        "by_person": answered,
        "table": batch.results_table and {"name": str(batch.results_table), "written": batch.table_writes},
        "cascade": cascade_summary(db, batch),
        "stop_setting": batch.stop_setting if batch.stop_reason else None,
    }


def options_to_go_on(summary: Summary) -> tuple[str, ...]:
    """What `resume` or `retry` needs, so that it does not stop again at once."""
    return ("--set", summary["stop_setting"]) if summary["stop_setting"] else ()


def saved_summary(folder: JobFolder, batch: StoredBatch) -> Summary | None:
    """As of the batch's last command, which is quick but may be stale. None if it is known to be."""
    with contextlib.suppress(OSError, ValueError):
        saved = json.loads(batch_files(folder, batch)["summary"].read_bytes())
        # An earlier release wrote fewer fields.
        if isinstance(saved, dict) and saved.keys() >= no_batch_summary(Exception()).keys():
            return saved if saved["state"] == batch.state else None
    return None


def error_summary(error: BaseException) -> Summary:
    """For a command that could not do its work."""
    is_explained = isinstance(error, UsageError | WriteError | JobLocked)
    message = str(error) if is_explained else f"{type(error).__name__}: {error}"
    return {"state": "error", "error": message_without_secrets(message)}


def no_batch_summary(error: BaseException) -> Summary:
    """For a run that ended before it had a batch to report on."""
    interrupted = isinstance(error, KeyboardInterrupt)
    return {
        **dict.fromkeys(("batch", "job", "cost_usd")),
        "state": "interrupted" if interrupted else "stopped",
        "stop_reason": None if interrupted else "write_failed",
        "stop_message": str(error) or None,
        "counts": dict.fromkeys(("total", *STATUSES), 0),
        **dict.fromkeys(("reused", "submitted", "fallbacks", "new_failures"), 0),
        "errors": [],
        "tokens": dict.fromkeys(("input", "output", "cached"), 0),
        "files": {},
        "replayed": 0,
        **dict.fromkeys(("version", "model", "task")),
        "versions": [],
        "escaped": 0,
        "input_notes": [],
        "needs_approval": 0,
        "by_person": 0,
        "table": None,
        "cascade": None,
        "stop_setting": None,
    }
