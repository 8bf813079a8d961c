"""Which rule an error falls under, and how long to wait under it."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import (
    OUTAGE_TYPES,
    PERSON_TYPES,
    REJECTED_TYPES,
    SETUP_TYPES,
    TRANSIENT_TYPES,
    UNREPEATABLE_TYPES,
    Failure,
)
from ..job.predicates import Predicate
from ..job.row import Row
from ..job.rule_settings import RetrySettings, RuleSettings
from ..job.task_settings import StepSettings
from .backoff import backoff

_DEFAULT = "default"
# How soon a limit is probed again that has not lifted at the time which it named.
OVERDUE_WAIT = 60.0


@dataclass(frozen=True)
class Rule:
    """A job's rule merged with the defaults for one error's type."""

    name: str
    then: str
    retry: RetrySettings
    # False for rate limits, which end at the deadline alone, and for a pause.
    uses_attempts: bool = True

    @property
    def repeats(self) -> bool:
        return self.retry.attempts > 1 or not self.uses_attempts

    @property
    def is_default(self) -> bool:
        """Whether none of the job's own rules has matched."""
        return self.name == _DEFAULT

    def wait_after(self, failures: int) -> float:
        retry = self.retry
        # Rate limits are not bounded by attempts, so their wait must grow even from 0.
        first = retry.wait if self.uses_attempts else max(retry.wait, 0.01)
        return backoff(first, 2 if retry.backoff == "exponential" else 1, failures - 1, retry.max_wait)

    def pause_for(self, failure: Failure) -> float:
        if failure.resets_in is None:
            return self.retry.wait
        return failure.resets_in or min(self.retry.wait, OVERDUE_WAIT)

    def with_jitter(self, wait: float, chance: float) -> float:
        """Jitter only adds, since Retry-After is a minimum."""
        return min(wait * (1 + self.retry.jitter * chance), self.retry.max_wait)


class Rules:
    def __init__(
        self,
        retry: RetrySettings,
        rules: Sequence[RuleSettings] = (),
        predicates: dict[object, Predicate] | None = None,
    ) -> None:
        self._retry = retry
        self.listed = rules
        self._predicates = predicates or {}

    def under(self, step: StepSettings, predicates: dict[object, Predicate] | None = None) -> Rules:
        """With a step's own settings first."""
        retry = dataclasses.replace(self._retry, **step.retry)
        return Rules(retry, [*step.errors, *self.listed], self._predicates | (predicates or {}))

    def match(self, failure: Failure, row: Row, *, is_model: bool) -> Rule:
        """The first of the job's rules that matches, else the default."""
        if failure.type != "Skip":
            for index, rule in enumerate(self.listed):
                if self._applies(rule, failure, row):
                    return self.merge(failure.type, is_model, rule, rule.name or f"errors.{index}")
        return self.merge(failure.type, is_model)

    def _applies(self, rule: RuleSettings, failure: Failure, row: Row) -> bool:
        if rule.matches and not re.search(rule.matches, failure.all_that_was_said, re.IGNORECASE):
            return False
        if not rule.when:
            return failure.type not in PERSON_TYPES
        return any(self._matches(when, failure, row) for when in rule.when)

    def _matches(self, when: object, failure: Failure, row: Row) -> bool:
        if when == failure.type:
            return True
        if failure.type in PERSON_TYPES:  # no broad rule may repeat what has, or might have, happened
            return False
        if when in self._predicates:
            return _holds(self._predicates[when], failure, row)
        statuses = (str(failure.status), f"{failure.status // 100}xx") if failure.status else ()
        return when in failure.classes or when in statuses

    def merge(
        self, kind: str, is_model: bool, rule: RuleSettings | None = None, name: str = _DEFAULT
    ) -> Rule:
        own, then = (rule.retry, rule.then) if rule else ({}, None)
        reasks = is_model and kind in REJECTED_TYPES
        retry = dataclasses.replace(self._retry, wait=0.0) if reasks else self._retry
        if not (kind in TRANSIENT_TYPES or reasks or own):
            retry = dataclasses.replace(retry, attempts=1)
        bounded = "attempts" in own or (then is not None and "deadline" not in own)
        uses_attempts = then != "pause" and (kind != "RateLimit" or bounded)
        return Rule(name, then or _default_ending(kind), dataclasses.replace(retry, **own), uses_attempts)


def _holds(predicate: Predicate, failure: Failure, row: Row) -> bool:
    """A predicate that trips over one row does not match it, and the row's error says so."""
    try:
        return bool(predicate(failure, row))
    except Exception as error:
        # Only the class is named: the message may have been cleared of keys already.
        note = f" (a `when` predicate raised {type(error).__name__})"
        if note not in failure.message:
            failure.message += note
        return False


def _default_ending(kind: str) -> str:
    if kind in TRANSIENT_TYPES | REJECTED_TYPES | UNREPEATABLE_TYPES:
        return "fallback"
    if kind in SETUP_TYPES:
        return "stop"
    return "skip" if kind == "Skip" else "fail"


def suggests_outage(failure: Failure, rule: Rule) -> bool:
    """A job that skips or stops on such an error has said what it means, and is obeyed."""
    return failure.type in OUTAGE_TYPES and rule.then in ("fallback", "fail")


def worst_case(rule: Rule, timeout: float) -> tuple[int, float]:
    """The most attempts and seconds that one task can take under a rule, Retry-After aside."""
    retry = rule.retry
    # The last call may start just before the deadline, and then runs to its timeout.
    ceiling = retry.deadline + timeout
    if not rule.uses_attempts:
        return retry.attempts, ceiling
    seconds = timeout
    for failures in range(1, retry.attempts):
        seconds += rule.with_jitter(rule.wait_after(failures), 1.0) + timeout
        if seconds >= ceiling:
            return retry.attempts, ceiling
    return retry.attempts, seconds
