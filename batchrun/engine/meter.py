"""The tokens and the money that a run spends on model calls."""

import math

from ..checkpoint.journal import Spending
from ..errors import Failure
from ..limits.budget import Budget
from ..limits.control import Control
from ..models.prices import Usage
from ..policy.stop import Stop, StopReason


class Meter:
    def __init__(self, max_cost: float | None, earlier: Spending, control: Control) -> None:
        """`earlier` is what the batch's earlier runs have spent."""
        self._earlier, self._control, self._usage = earlier, control, Usage()
        spent = (earlier.cost_usd or 0) + earlier.unconfirmed_usd
        self.budget = Budget(max_cost, spent, earlier.dearest_usd)
        # The model calls that a stored reply has made needless.
        self.replayed = 0

    def count_call(self, usage: Usage | None, failure: Failure | None) -> None:
        if usage:
            self._usage.add(usage)
            self.budget.pay(usage.cost or 0.0)
        elif failure and failure.uncertain and not failure.status:
            self.budget.pay_unknown()
        elif not failure and self.budget.limit < math.inf:
            message = "The server does not report tokens, so limits.max_cost cannot be kept. Remove it."
            self._control.halt(Stop(StopReason.MAX_COST, message))

    def spending(self, calls_in_flight: int) -> Spending:
        """For the checkpoint. If the process is killed, calls in flight may still be billed."""
        usage, budget = self._usage, self.budget
        unconfirmed = budget.unconfirmed + budget.dearest * calls_in_flight
        return Spending(
            usage.input, usage.output, usage.cached, usage.cost, unconfirmed, budget.dearest, self.replayed
        )

    @property
    def batch_cost(self) -> float | None:
        costs = [cost for cost in (self._earlier.cost_usd, self._usage.cost) if cost is not None]
        return sum(costs) if costs else None
