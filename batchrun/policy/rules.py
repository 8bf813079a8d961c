"""Which rule an error falls under, and how long to wait under it."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import (
    OUTAGE_TYPES,
    PERSON_TYPES,
    REJECTED_TYPES,
    SETUP_TYPES,
    TRANSIENT_TYPES,
    UNREPEATABLE_TYPES,
    Failure,
)
from ..job.row import Row
from ..job.settings import RetrySettings, RuleSettings

if TYPE_CHECKING:
    from tenacity.stop import stop_base

Predicate = Callable[[Failure, Row], bool]


@dataclass(frozen=True)
class Rule:
    """A job's rule merged with the defaults for one error's type."""

    name: str
    then: str
    retry: RetrySettings
    # False for rate limits, which end at the deadline alone.
    uses_attempts: bool = True

    @property
    def repeats(self) -> bool:
        return self.retry.attempts > 1 or not self.uses_attempts


class Rules:
    def __init__(
        self,
        retry: RetrySettings,
        rules: Sequence[RuleSettings] = (),
        predicates: dict[object, Predicate] | None = None,
    ) -> None:
        self._retry = retry
        self._rules = rules
        self._predicates = predicates or {}

    def under(
        self, retry: dict[str, Any], rules: Sequence[RuleSettings], predicates: dict[object, Predicate]
    ) -> "Rules":
        """With a step's own settings first."""
        return Rules(
            dataclasses.replace(self._retry, **retry), [*rules, *self._rules], self._predicates | predicates
        )

    def match(self, failure: Failure, row: Row, *, is_model: bool) -> Rule:
        """The first of the job's rules that matches, else the default."""
        if failure.type != "Skip":
            for index, rule in enumerate(self._rules):
                if any(self._matches(when, failure, row) for when in rule.when):
                    return self.merge(failure.type, is_model, rule, rule.name or f"errors.{index}")
        return self.merge(failure.type, is_model)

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
        self, kind: str, is_model: bool, rule: RuleSettings | None = None, name: str = "default"
    ) -> Rule:
        own, then = (rule.retry, rule.then) if rule else ({}, None)
        reasks = is_model and kind in REJECTED_TYPES
        retry = dataclasses.replace(self._retry, wait=0.0) if reasks else self._retry
        if not (kind in TRANSIENT_TYPES or reasks or own):
            retry = dataclasses.replace(retry, attempts=1)
        bounded = "attempts" in own or (then is not None and "deadline" not in own)
        uses_attempts = kind != "RateLimit" or bounded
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
    return "stop" if kind in SETUP_TYPES else "skip" if kind == "Skip" else "fail"


def suggests_outage(failure: Failure, rule: Rule) -> bool:
    """A job that skips or stops on such an error has said what it means, and is obeyed."""
    return failure.type in OUTAGE_TYPES and rule.then in ("fallback", "fail")


class Tries:
    """One item's attempts at one task, from its first failure on."""

    def __init__(self, started: float, used: int = 0, chance: Callable[[], float] = random.random) -> None:
        self.started = started
        self.used = used
        self.throttled = 0
        self._chance = chance

    def next_wait(self, failure: Failure, rule: Rule, now: float) -> float | None:
        """Count a failed call. Returns the wait before the next, or None if there is to be none."""
        import tenacity

        if rule.uses_attempts:
            self.used += 1
        else:
            self.throttled += 1
        retry = rule.retry
        state = tenacity.RetryCallState(None, None, (), {})  # type: ignore[arg-type]
        state.attempt_number = self.used if rule.uses_attempts else self.throttled
        state.start_time, state.outcome_timestamp = self.started, now
        wait = failure.retry_after
        if wait is None or (not wait and self.throttled > 3):  # "retry now", over and over, would spin
            base = 2 if retry.backoff == "exponential" else 1
            first = retry.wait if rule.uses_attempts else max(retry.wait, 0.01)
            wait = tenacity.wait_exponential(first, retry.max_wait, base)(state)
        # Jitter only adds: Retry-After is a minimum.
        state.upcoming_sleep = min(wait * (1 + retry.jitter * self._chance()), retry.max_wait)
        stop: stop_base = tenacity.stop_before_delay(retry.deadline)
        if rule.uses_attempts:
            stop |= tenacity.stop_after_attempt(retry.attempts)
        return None if stop(state) else state.upcoming_sleep


def worst_case(rule: Rule, timeout: float) -> tuple[int, float]:
    """The most attempts and seconds that one task can take under a rule, Retry-After aside."""
    retry = rule.retry
    # The last call may start just before the deadline, and then runs to its timeout.
    ceiling = retry.deadline + timeout
    if not rule.uses_attempts:
        return retry.attempts, ceiling
    seconds, wait = timeout, retry.wait * (1 + retry.jitter)
    for _ in range(retry.attempts - 1):
        seconds += min(wait, retry.max_wait) + timeout
        if seconds >= ceiling:
            return retry.attempts, ceiling
        wait *= 2 if retry.backoff == "exponential" else 1
    return retry.attempts, seconds
