"""`limits.max_cost`: start no call that might not be affordable."""

import math

from ..policy.stop import Stop, StopReason


class Budget:
    """A call's cost is known only afterwards, so the dearest one so far stands in for it."""

    def __init__(self, limit: float | None, spent: float, dearest: float) -> None:
        self.limit = limit or math.inf
        self.spent, self.dearest = spent, dearest
        # For this run's calls that were cut off, which a provider may bill all the same.
        self.unconfirmed = 0.0
        self._measured = 0

    def pay(self, cost: float) -> None:
        self.spent += cost
        self.dearest = max(self.dearest, cost)
        self._measured += 1

    def pay_unknown(self) -> None:
        self.spent += self.dearest
        self.unconfirmed += self.dearest

    def allows(self, in_flight: int) -> bool:
        # Few calls say little about the rest, and any in flight may turn out dearer than all before.
        if in_flight > self._measured:
            return False
        worst = self.spent + (2 * in_flight + 1) * self.dearest
        return self.spent < self.limit and worst <= self.limit * (1 + 1e-9)

    def stop(self) -> Stop:
        spent = f"${self.spent:.4g} is spent, and another call could pass the budget of ${self.limit:g}."
        # A dear call may have passed the budget by so much that twice the budget would not pay for another.
        higher = max(2 * self.limit, self.spent + 2 * self.dearest)
        message = f"{spent}\nRaise limits.max_cost to go on."
        return Stop(StopReason.MAX_COST, message, f"limits.max_cost={higher:g}")
