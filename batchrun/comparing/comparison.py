"""From the variants' runs to one table."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..checkpoint.folder import JobFolder
from ..engine.plan import Plan
from ..job.variants import WrittenVariant, blaming, read_variants
from ..review.score import wilson_interval
from ..review.score_gold import template_reading
from ..review.verdicts import Difference, Verdicts, fields_in, share_right
from ..sources.copies import Data
from ..text import one_line, plural
from .judge import Judge
from .trials import Trial, run_trials

_ADDRESS_KEYS = ("base_url", "endpoints")


@dataclass(frozen=True)
class Comparison:
    job: str
    # The rows of the sample, and all those of the input that would run.
    sample: int
    rows: int
    gold: str | None
    # None for the whole output.
    field: str | None
    # The job as written comes first.
    variants: list[dict[str, Any]]
    notes: list[str]


def compare(
    plan: Plan,
    data: Data,
    folder: JobFolder,
    variants: Iterable[WrittenVariant],
    size: int,
    judge: Judge,
    *,
    progress: bool,
) -> Comparison:
    trials = run_trials(plan, data, folder, read_variants(variants), size, judge, progress=progress)
    answers = []
    for trial in trials:
        with blaming(trial.name):
            answers.append(judge.answers(trial.plan, trial.items))
    accuracies = [each.against(judge.wanted) for each in answers]
    agreements = [each.against(answers[0].by_row) for each in answers]
    lines = []
    for trial, accuracy, agreement in zip(trials, accuracies, agreements, strict=True):
        is_tested = judge.gold is not None and trial is not trials[0]
        difference = Difference.between(accuracy, accuracies[0]) if is_tested else None
        lines.append(_line(trial, accuracy, agreement, difference, has_gold=judge.gold is not None))
    first = trials[0]
    notes = list(dict.fromkeys([*first.batch.layout.notes, *_notes(trials, judge)]))
    return Comparison(
        folder.name, len(first.items), first.projected.rows, judge.gold, judge.field, lines, notes
    )


def _line(
    trial: Trial, accuracy: Verdicts, agreement: Verdicts, difference: Difference | None, *, has_gold: bool
) -> dict[str, Any]:
    judged = accuracy if has_gold else agreement
    statuses = Counter(item["status"] for item in trial.items)
    failures = [item for item in trial.items if item["status"] == "failed"]
    messages = {item["error_type"]: item["error"] for item in reversed(failures)}
    return {
        "name": trial.name,
        "accuracy": share_right(accuracy),
        "cost_usd": trial.projected.cost_usd and round(trial.projected.cost_usd, 10),
        "agreement": share_right(agreement),
        "rows": len(judged),
        "interval": list(wilson_interval(sum(judged.values()), len(judged))) if judged else None,
        **{
            name: difference and getattr(difference, name)
            for name in ("better", "worse", "p_value", "may_be_chance")
        },
        **{status: statuses[status] for status in ("failed", "skipped", "pending")},
        "fallbacks": sum(item["fallback"] is not None for item in trial.items),
        "errors": [
            {"type": kind, "count": count, "message": messages[kind]}
            for kind, count in Counter(item["error_type"] for item in failures).most_common()
        ],
        "latency": statistics.median(trial.latencies) if trial.latencies else None,
        "seconds": trial.projected.seconds,
        "concurrency": trial.projected.concurrency,
        "tokens": trial.projected.tokens,
        "spent_usd": round(trial.spent.cost_usd or 0.0, 10),
        "replayed": trial.spent.replayed,
        "stop_reason": trial.stop and trial.stop.reason.value,
        "stop_message": trial.stop and trial.stop.message,
    }


def _notes(trials: Sequence[Trial], judge: Judge) -> Iterator[str]:
    """What may make the figures misleading."""
    first = trials[0]
    if judge.gold is None and judge.field is None and len(fields_in(first.items)) > 1:
        yield "Two outputs agree only if all their fields do. --field NAME compares one."
    if judge.gold is not None and (blank := len(first.items) - len(judge.wanted)):
        yield f"{plural(blank, 'row')} with blank gold had no part in the accuracy."
    for trial in trials:
        plan, name = trial.plan, repr(one_line(trial.name, 60))
        yield from plan.notes()
        if judge.gold and (key := template_reading(trial.batch, judge.gold)):
            yield f"In {name}, {key} reads {judge.gold!r}, so the task sees the right answer."
        if plan.job.settings.task.cascade:
            yield "A comparison leaves task.cascade out, so its figures are for the job's model on every row."
        if _has_borrowed_price(plan, first.plan):
            yield f"{name} is costed at the task.price of the job's own model. Give it a price of its own."
        if plan.can_act and any(item["status"] == "skipped" for item in trial.items):
            yield (
                "A row that comes to an action is skipped there, so it has no answer, and the cost and the "
                "time leave out the rest of it. `batchrun try` shows what it would do."
            )
        if trial.spent.replayed and plan.job.model == first.plan.job.model and _has_moved(plan, first.plan):
            yield (
                f"{name} has replayed answers that another address may have given, as a model is known by "
                "its name. To compare two servers, have each serve the model under a name of its own."
            )


def _has_borrowed_price(variant: Plan, job: Plan) -> bool:
    now, was = variant.job.settings.task, job.job.settings.task
    return now.model != was.model and now.price is not None and now.price == was.price


def _has_moved(variant: Plan, job: Plan) -> bool:
    now, was = variant.job.settings.task, job.job.settings.task
    return any(getattr(now, key) != getattr(was, key) for key in _ADDRESS_KEYS)
