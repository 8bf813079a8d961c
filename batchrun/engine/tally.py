"""Record each row's outcome, count it, and judge whether the batch should go on."""

import math

from ..checkpoint.journal import Journal
from ..errors import SETUP_TYPES, TRANSIENT_TYPES
from ..events import EventKind
from ..job.load import Job
from ..policy.decide import Skip
from ..policy.stop import FailureRate, Span, Stop, StopReason
from .item import Item
from .outcome import GaveUp, Outcome, Success

_GOOD = ("succeeded", "retried")


class Tally:
    def __init__(self, job: Job, journal: Journal, counts: dict[str, int]) -> None:
        """`counts` are the batch's rows by status, as the run begins."""
        self._journal, self._settings = journal, job.settings.stop
        self._rate = FailureRate(self._settings.failure_rate, self._settings.window, self._settings.min_items)
        # The names of the fallbacks whose constant would be the row's result.
        self._constants = {fallback.name for fallback in job.fallbacks if fallback.kind == "value"}
        for last in job.settings.task.steps[-1:]:
            self._constants |= {f"{last.name}/{each.name}" for each in last.fallbacks if each.kind == "value"}
        self._without_task = {fallback.name for fallback in job.fallbacks if not fallback.task}
        # Among the rows that the failure rate judges: those that have ended, those that it counts as
        # failing, and those of the latter that ended on a fallback's value.
        self._judged = self._failures = self._on_values = 0
        self.counts = dict(counts)
        # Of this run's rows.
        self.finished = self.left_pending = 0
        self.last_fallback_at = -math.inf

    def start(self, item: Item) -> None:
        if item.queued.work_status == "pending":
            item.number = self._rate.start()

    def record(self, item: Item, outcome: Outcome) -> None:
        if item.has_records:
            item.records.forget_dead_ends()
        earlier = item.queued.status
        if earlier in _GOOD and _is_worse_than_a_result(outcome):
            status = earlier
            item.note(EventKind.KEPT, "task", "the earlier result stands")
            item.record_progress()
        elif isinstance(outcome, Success):
            status = self._record_success(item, outcome)
        else:
            status = self._record_no_result(item, outcome)
        self.counts[earlier] -= 1
        self.counts[status] += 1
        self.finished += 1
        if item.number:
            self._judge(item, outcome)

    def count_guesses(self, rows: int) -> None:
        """A cascade has given these their results."""
        self.counts["pending"] -= rows
        self.counts["succeeded"] += rows
        self.finished += rows

    def _record_success(self, item: Item, success: Success) -> str:
        queued, attempts = item.queued, item.attempts
        # A success that a person has had redone was no failed attempt.
        if queued.status == "succeeded":
            attempts -= queued.attempts
        status = "retried" if success.fallback or attempts > 1 else "succeeded"
        self._journal.good(
            queued.work_id,
            item.spent(),
            status,
            success.output,
            success.fallback,
            success.provisional,
            success.version,
            success.agreement,
        )
        if item.workspace:
            item.workspace.record_result(is_constant=success.fallback in self._without_task)
        if success.fallback:
            self.last_fallback_at = item.control.now()
        return status

    def _record_no_result(self, item: Item, outcome: GaveUp) -> str:
        failure, work_id = outcome.failure, item.queued.work_id
        status, kind = ("skipped", "Skip") if isinstance(outcome.decision, Skip) else ("failed", failure.type)
        reason = failure.message if kind == failure.type else str(failure)
        could_pass = kind in TRANSIENT_TYPES | SETUP_TYPES
        self._journal.no_result(
            work_id, item.spent(), status, kind, reason, could_pass, failure.step or "task"
        )
        if item.workspace:
            item.workspace.record_failure()
        if item.is_unproven:
            self._journal.unproven(work_id)
        return status

    def _judge(self, item: Item, outcome: Outcome) -> None:
        gave_up = isinstance(outcome, GaveUp)
        if not item.counts_in_failure_rate or (isinstance(outcome, GaveUp) and _is_no_fault(outcome)):
            self._rate.drop(item.number)
            return
        self._judged += 1
        is_on_value = isinstance(outcome, Success) and outcome.provisional and self._ends_on_value(outcome)
        if is_on_value:
            self._on_values += 1
        if gave_up or is_on_value:
            self._rate.fail(item.number)
            self._failures += 1

    def _ends_on_value(self, success: Success) -> bool:
        return (success.fallback or "").rpartition(", ")[2] in self._constants

    def leave_pending(self, item: Item) -> None:
        stop = item.control.stop
        is_about_a_row = stop is not None and stop.reason in (StopReason.FATAL, StopReason.OUTAGE)
        self._journal.progress(
            item.queued.work_id, item.spent(), item.may_have_caused_stop and is_about_a_row
        )
        self.left_pending += 1

    def reason_to_stop(self) -> Stop | None:
        if span := self._rate.passed:
            return Stop(StopReason.FAILURE_RATE, self._rate_message(span))
        if (most := self._settings.max_failures) and self._failures >= most:
            return Stop(
                StopReason.MAX_FAILURES, f"{self._failures} items failed; stop.max_failures is {most}."
            )
        return None

    def final(self, stop: Stop | None) -> Stop | None:
        """The same stop, counting the calls that ended after it, so that it agrees with the summary."""
        again = self.reason_to_stop()
        return again if stop and again and again.reason == stop.reason else stop

    def _rate_message(self, span: Span) -> str:
        failed, judged = self._failures - self._on_values, max(self._judged, span.size)
        limit = f"the limit of {self._settings.failure_rate * 100:g}% (stop.failure_rate)"
        counted = f"{failed:,} of {judged:,} items failed"
        if self._on_values:
            counted += f" and {self._on_values:,} ended on a fallback's value"
        if self._failures / judged > self._settings.failure_rate:
            return f"{counted} in this run ({self._failures / judged:.0%}), above {limit}."
        share = self._rate.failures(span) / span.size
        return f"{counted} in this run. Among {span.size:,} in a row that was {share:.0%}, above {limit}."


def _is_worse_than_a_result(outcome: Outcome) -> bool:
    """A doubt is not, nor a wait for approval: an earlier good result must not hide them."""
    if isinstance(outcome, Success):
        return outcome.provisional
    return outcome.failure.type not in ("InDoubt", "NeedsApproval")


def _is_no_fault(outcome: GaveUp) -> bool:
    return isinstance(outcome.decision, Skip) or outcome.failure.type in ("Repeat", "NeedsApproval")
