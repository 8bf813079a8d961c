"""`run --dry-run`: what a run would find and how it would treat errors. Nothing is called or stored."""

from typing import Any

from .alerts.watch import setup_problems
from .checkpoint import audits, staging
from .checkpoint.calls import CallStore
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.sampling import draw_sample
from .engine import admission, earlier_work
from .engine.answers import rows_answered
from .engine.choices import Choices
from .engine.forecast import forecast_calls, repeat_notes
from .engine.guess_review import reopening_note, why_unproven
from .engine.plan import Plan
from .errors import UsageError
from .review import policy
from .sources.copies import Data
from .tasks.prompt.replies import StoredReplies


def forecast(
    plan: Plan, rows: Data, folder: JobFolder, choices: Choices, sample: int | None
) -> dict[str, Any]:
    if problems := list(setup_problems(plan.job.settings.notify, plan.job.source.folder, is_thorough=True)):
        raise UsageError("\n".join(problems))
    with open_checkpoint(folder.checkpoint) as db, db.transaction():
        candidate = admission.from_input(db, plan, rows, choices, always_stage=True)
        if db.is_copy:
            earlier_work.store_replies(db, plan, candidate.today.version)
        answered = rows_answered(db, plan.job, candidate.lineage.name, candidate.layout)
        sampled = draw_sample(db, candidate.layout, sample, plan.read_columns) if sample else None
        counts = staging.forecast(db, candidate.lineage, candidate.stored, candidate.today, answered, sampled)
        notes, cascade = list(candidate.notes), plan.job.settings.task.cascade
        target = cascade.agreement if cascade else None
        standing = audits.forecast_standing(db)
        if standing.guessed and not sample and (why := why_unproven(standing, target, sum(counts))):
            counts = staging.forecast_without_guesses(db)
            notes.append(reopening_note(standing, why))
        store = CallStore(db, (candidate.stored or candidate.lineage).replays_from)
        replays = StoredReplies(store, candidate.lineage.name, dedupe=plan.job.settings.task.dedupe)
        model_calls = forecast_calls(plan, replays, staging.rows_to_do(db))
    calls, seconds = policy.worst_item(plan.job)
    return {
        "job": plan.job.name,
        "batch": candidate.stored and candidate.stored.name,
        "rows": {"total": sum(counts), **counts._asdict()},
        "sampled_from": candidate.layout.rows if sample else None,
        "calls": vars(model_calls) if plan.job.model else None,
        "notes": [*notes, *repeat_notes(model_calls.paid, model_calls.repeats)],
        "policy": policy.policy_table(plan.job),
        "parts": policy.parts_table(plan.job),
        "fallbacks": [fallback.name for fallback in plan.job.fallbacks],
        "timeout": plan.job.settings.task.timeout,
        "idempotent": plan.job.settings.task.idempotent,
        "approve": plan.job.settings.task.approve or False,
        **{section: vars(getattr(plan.job.settings, section)) for section in ("stop", "breaker", "limits")},
        "worst_case": {"calls": calls, "seconds": seconds},
        "notify": [{"to": each.name, "when": each.when} for each in plan.job.settings.notify],
    }
