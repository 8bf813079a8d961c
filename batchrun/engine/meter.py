"""The tokens and the money that a run spends: on model calls, and what its own code reports."""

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
        self.has_charges = False
        # Of the functions and commands that name a model: one has given a result; one has made a model call.
        self.has_agent_finished = self.has_heard_from_agent = False
        # For the end of the run.
        self._why_cost_is_unknown: str | None = None

    def count_call(self, usage: Usage | None, failure: Failure | None) -> None:
        if usage:
            self._usage.add(usage)
            self.budget.pay(usage.cost or 0.0)
        elif failure and failure.uncertain and not failure.status:
            self.budget.pay_unknown()
        elif not failure and self.budget.limit < math.inf:
            self.cost_is_unknown("The server does not report tokens")

    def count_paid_code(self, charged: float, failure: Failure | None) -> None:
        """A function or a command that reports its spending has ended. What it has charged is counted."""
        if failure and failure.uncertain and not charged:
            self.budget.pay_unknown()
        else:
            self.budget.pay(0.0)

    def charge(self, dollars: float, in_its_call: float) -> None:
        """`in_its_call` is all that the same call has charged."""
        self.has_charges = True
        self._usage.add(Usage(cost=dollars))
        self.budget.spent += dollars
        self.budget.dearest = max(self.budget.dearest, in_its_call)
        if self.budget.spent >= self.budget.limit:
            self._control.halt(self.budget.stop())
        self._control.wake()

    def cost_is_unknown(self, why: str) -> None:
        self._why_cost_is_unknown = self._why_cost_is_unknown or why
        if self.budget.limit < math.inf:
            message = f"{why}, so limits.max_cost cannot be kept. Fix that, or remove the limit."
            self._control.halt(Stop(StopReason.MAX_COST, message, "limits.max_cost=null"))

    def notes(self, *, relies_on_charges: bool) -> list[str]:
        """`relies_on_charges` is for a run that has made calls, in a job with no model."""
        if self._why_cost_is_unknown:
            # With a budget the run has stopped, and says why.
            has_budget = self.budget.limit < math.inf
            return [] if has_budget else [f"{self._why_cost_is_unknown}, so the cost leaves such rows out."]
        if self.has_agent_finished and not self.has_heard_from_agent:
            return [
                "The task names a model, but made no call through batchrun, so nothing was counted. "
                "Have it use OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or in a function, ctx.base_url."
            ]
        if relies_on_charges and self.budget.limit < math.inf and not self.has_charges:
            return [
                "limits.max_cost had no effect, as no cost was reported. Call ctx.charge, or name a `model`."
            ]
        return []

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
