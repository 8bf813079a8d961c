"""What follows a failed call. This only decides; engine/attempts.py carries the decision out."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import PERSON_TYPES, Failure
from .rules import Rule
from .stop import Stop, StopReason
from .suggestions import suggestion


@dataclass(frozen=True)
class Retry:
    """Call again after so many seconds."""

    wait: float


@dataclass(frozen=True)
class WaitForEndpoint:
    """The error may be an outage's. Call again when the endpoint allows it, and use no attempt."""


@dataclass(frozen=True)
class Reroute:
    """The error is that of one member of a pool. Call another, and use no attempt."""


@dataclass(frozen=True)
class Pause:
    """A usage limit holds the whole job for so many seconds. Call again after that, and use no attempt."""

    wait: float


@dataclass(frozen=True)
class FallBack:
    """Try the step's fallbacks. If none gives a result, the step fails."""


@dataclass(frozen=True)
class Fail:
    # The error would meet every row, so this fallback is not used again in this run.
    disables_fallback: bool = False


@dataclass(frozen=True)
class Skip:
    pass


@dataclass(frozen=True)
class AskPerson:
    """The row fails with a question. No retry, fallback or model may touch it."""

    # Set where the job's rule also stops the run on this.
    stop: Stop | None = None


# `Stop` ends the run, and leaves the row pending.
Decision = Retry | WaitForEndpoint | Reroute | Pause | FallBack | Fail | Skip | AskPerson | Stop


class Health(enum.Enum):
    """What the endpoint's other calls say about a failed one."""

    # Nothing suggests that the failure is any but the row's own.
    UP = enum.auto()
    # The call fell into an outage.
    DOWN = enum.auto()
    # It is a pool, and another of its members may do better.
    PARTLY_DOWN = enum.auto()
    # It keeps telling this row of a usage limit, while the calls of others succeed.
    SERVES_OTHERS = enum.auto()
    # It has answered nobody since, and too few rows are left to tell whether it is down.
    SILENT = enum.auto()
    # It has been silent for as long as the job waits for it.
    SILENT_TOO_LONG = enum.auto()


class Tries(NamedTuple):
    """A row's failed calls at one task, without those that fell into an outage."""

    # When the first of them began. `retry.deadline` counts from then.
    started: float
    attempts: int = 0
    # Rate limits use no attempt, and so have a count of their own.
    rate_limits: int = 0

    def after(self, rule: Rule) -> Tries:
        """With one more failure under this rule."""
        if rule.uses_attempts:
            return self._replace(attempts=self.attempts + 1)
        return self._replace(rate_limits=self.rate_limits + 1)


def decide(
    failure: Failure,
    rule: Rule,
    tries: Tries,
    health: Health = Health.UP,
    *,
    now: float,
    chance: float,
    is_fallback: bool = False,
    still_runs: bool = False,
) -> Decision:
    """`tries` includes this failure. `chance` is a random number from 0 to 1, for jitter."""
    if still_runs:
        # The call timed out but goes on, and the same row must never run twice at once.
        return give_up(failure, rule, is_fallback=is_fallback)
    if health is Health.DOWN:
        return WaitForEndpoint()
    if health is Health.PARTLY_DOWN:
        return Reroute()
    if rule.then == "pause":
        return Fail() if health is Health.SERVES_OTHERS else Pause(rule.pause_for(failure))
    wait = _wait(failure, rule, tries, chance)
    has_attempts = tries.attempts < rule.retry.attempts or not rule.uses_attempts
    has_time = now + wait - tries.started < rule.retry.deadline
    if has_attempts and has_time:
        return Retry(wait)
    if health is Health.SILENT:
        return WaitForEndpoint()
    if health is Health.SILENT_TOO_LONG:
        return Stop.for_outage(now - tries.started, failure)
    return give_up(failure, rule, is_fallback=is_fallback)


def give_up(failure: Failure, rule: Rule, *, is_fallback: bool) -> FallBack | Fail | Skip | AskPerson | Stop:
    """The decision where there is to be no further call."""
    if failure.type in PERSON_TYPES:
        return AskPerson(_stop(failure, rule) if rule.then == "stop" else None)
    match rule.then:
        case "fallback":
            return FallBack()
        case "fail" | "pause":
            return Fail()
        case "skip":
            return Skip()
    if is_fallback and rule.is_default and failure.type != "Fatal":
        # A backup's dead key is no reason to stop the rows that do not need it.
        return Fail(disables_fallback=True)
    return _stop(failure, rule)


def _wait(failure: Failure, rule: Rule, tries: Tries, chance: float) -> float:
    wait = failure.retry_after
    # A server that says "retry now" over and over must not make the row spin.
    if wait is None or (wait == 0 and tries.rate_limits > 3):
        wait = rule.wait_after(tries.attempts if rule.uses_attempts else tries.rate_limits)
    return rule.with_jitter(wait, chance)


def _stop(failure: Failure, rule: Rule) -> Stop:
    advice = suggestion(failure.type) if rule.is_default else f"The job's rule {rule.name} stops on this."
    return Stop(StopReason.FATAL, f"{failure}\n{advice}")
