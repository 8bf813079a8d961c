"""How a step ends."""

from dataclasses import dataclass

from ..errors import Failure
from ..jsontext import Stored
from ..policy.decide import AskPerson, Fail, FallBack, Skip


@dataclass(slots=True)
class Success:
    output: Stored
    # The fallbacks that it owes something to.
    fallback: str | None = None
    # It rests on a value, a cached output or a guess made in an outage, so later batches do not reuse it.
    provisional: bool = False
    # The version of the task that gave it, if that may not be today's.
    version: str | None = None
    # The share of `task.samples` that gave it; 0 without samples.
    agreement: float = 0


@dataclass(frozen=True)
class EndpointIsDown:
    """No call was made, as there may be something better to do than to wait out the outage."""


@dataclass(slots=True)
class GaveUp:
    failure: Failure
    decision: FallBack | Fail | Skip | AskPerson | EndpointIsDown


Outcome = Success | GaveUp


class StepGaveUp(Exception):
    """Ends the workflow around a step. The step's own policy has decided, so it is not retried again."""

    def __init__(self, outcome: GaveUp) -> None:
        self.outcome = outcome
