"""Record each item's ending, count it, and judge whether the batch should go on."""

import math
import time

from ..errors import SETUP_TYPES, TRANSIENT_TYPES
from ..policy.stop import FailureRate, Span
from .floor import Floor, Stop
from .item import Good, Item, Lost

_GOOD = ("succeeded", "retried")


class Tally:
    def __init__(self, floor: Floor, counts: dict[str, int]) -> None:
        self._floor, self._settings = floor, floor.plan.job.settings.stop
        self._rate = FailureRate(self._settings.failure_rate, self._settings.window, self._settings.min_items)
        job = floor.plan.job
        self._constants = {fallback.name for fallback in job.fallbacks if fallback.kind == "value"}
        for last in job.settings.task.steps[-1:]:
            self._constants |= {
                f"{last.name}/{spare.name}" for spare in last.fallbacks if spare.kind == "value"
            }
        # Among the items that the failure rate judges: those that have ended, those that it counts as
        # failing, and those of the latter that ended on a fallback's value.
        self._judged = self._failures = self._on_values = 0
        self.counts = dict(counts)
        self.finished = self.withdrawn = 0
        self.last_fallback_at = -math.inf

    def start(self, item: Item) -> None:
        if item.queued.work_status == "pending":
            item.number = self._rate.start()

    def record(self, item: Item, ending: Good | Lost) -> None:
        queued, journal = item.queued, self._floor.journal
        if isinstance(ending, Good):
            failing = ending.stands_in and (ending.fallback or "").rpartition(", ")[2] in self._constants
        else:
            failing = ending.then != "skip"
        if item.has_records:
            item.records.forget_dead_ends()
        error_type = ending.failure.type if isinstance(ending, Lost) else None
        is_worse = isinstance(ending, Lost) or ending.stands_in
        # A good result must not hide a doubt.
        if queued.status in _GOOD and is_worse and error_type != "InDoubt":
            status = queued.status
            item.note("kept", "task", "the earlier result stands")
            journal.progress(queued.work_id, item.spent())
        elif isinstance(ending, Good):
            # A success that a person has had redone was no failed try.
            tries = item.attempts - queued.attempts * (queued.status == "succeeded")
            status = "retried" if ending.fallback or tries > 1 else "succeeded"
            journal.good(
                queued.work_id,
                item.spent(),
                status,
                ending.output,
                ending.fallback,
                ending.stands_in,
                ending.version,
            )
            if ending.fallback:
                self.last_fallback_at = time.monotonic()
        else:
            status, failure = "failed" if failing else "skipped", ending.failure
            kind = failure.type if failing else "Skip"
            reason = failure.message if kind == failure.type else str(failure)
            could_pass = kind in TRANSIENT_TYPES | SETUP_TYPES
            journal.no_result(
                queued.work_id, item.spent(), status, kind, reason, could_pass, failure.step or "task"
            )
            if item.is_unproven:
                journal.unproven(queued.work_id)
        self.counts[queued.status] -= 1
        self.counts[status] += 1
        self.finished += 1
        if item.number and (
            status == "skipped" or item.excused or item.is_unproven or error_type == "Repeat"
        ):
            self._rate.drop(item.number)
        elif item.number:
            self._judged += 1
            if failing:
                self._rate.fail(item.number)
                self._failures += 1
                if isinstance(ending, Good):
                    self._on_values += 1

    def withdraw(self, item: Item) -> None:
        stop = self._floor.stop
        defer = item.suspected and stop is not None and stop.reason in ("fatal", "outage")
        self._floor.journal.progress(item.queued.work_id, item.spent(), defer)
        self.withdrawn += 1

    def reason_to_stop(self) -> Stop | None:
        if span := self._rate.passed:
            return Stop("failure_rate", self._rate_message(span))
        if self._failures >= (self._settings.max_failures or math.inf):
            return Stop(
                "max_failures",
                f"{self._failures} items failed; stop.max_failures is {self._settings.max_failures}.",
            )
        return None

    def final(self, stop: Stop | None) -> Stop | None:
        """The same stop, counting the calls that landed after it, so that it agrees with the summary."""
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
