"""How a step ends."""

from dataclasses import dataclass

from ..errors import Failure
from ..policy.decide import AskPerson, Fail, FallBack, Skip, WaitForEndpoint


@dataclass(slots=True)
class Success:
    # JSON.
    output: str
    # The fallbacks that it owes something to.
    fallback: str | None = None
    # It rests on a value, a cached output or a guess made in an outage, so later batches do not reuse it.
    provisional: bool = False
    # The version of the task that gave it, if that may not be today's.
    version: str | None = None


@dataclass(slots=True)
class GaveUp:
    failure: Failure
    # WaitForEndpoint is here for an endpoint that is down, where there was something better to do than wait.
    decision: FallBack | Fail | Skip | AskPerson | WaitForEndpoint


Outcome = Success | GaveUp


class StepGaveUp(Exception):
    """Ends the workflow around a step. The step's own policy has decided, so it is not retried again."""

    def __init__(self, outcome: GaveUp) -> None:
        self.outcome = outcome
