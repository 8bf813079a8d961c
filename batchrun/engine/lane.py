"""The items that are waiting on one endpoint."""

import asyncio
import math
from collections import deque
from typing import NamedTuple

from ..errors import Failure
from ..limits.pacer import Pacer, Permit
from ..tasks.call import Call


class Turn(NamedTuple):
    """A place in line. It gives a ticket, or None if the endpoint is down and the item will not wait."""

    granted: "asyncio.Future[Permit | None]"
    counted: bool
    patient: bool


class Lane:
    def __init__(self, name: str, gate: Pacer, *, takes_slot: bool, is_model: bool) -> None:
        """`takes_slot` says that its calls count towards `limits.concurrency`."""
        self.name, self.gate, self.takes_slot, self.is_model = name, gate, takes_slot, is_model
        self.turns: deque[Turn] = deque()
        # Items whose error may be the start of an outage, by when it came. They learn whether it was.
        self.suspects: deque[tuple[float, asyncio.Future[bool]]] = deque()
        # Threads that timed out and still run: each holds its slot.
        self.stuck = 0

    def opens_at(self) -> float:
        if self.stuck and self.gate.busy + self.stuck >= self.gate.concurrency:
            return math.inf
        return self.gate.opens_at()

    def leave(
        self, ticket: Permit, call: Call, now: float, failure: Failure | None = None, outage: bool = False
    ) -> None:
        if not call.reached:
            self.gate.withdraw(ticket)
            return
        if (usage := call.usage) or call.allowances:
            self.gate.observe(ticket, usage.input + usage.output if usage else 0, call.allowances)
        self.gate.leave(ticket, now, failure, outage)
        if self.gate.breaker.cause:
            self.judge_suspects(outage=True)
        elif not outage:  # it answered a call made after those errors
            self.judge_suspects(outage=False, until=ticket.started)

    def next_turn(self) -> Turn:
        """An item that has not failed here makes the better probe."""
        if self.gate.breaker.cause and (untried := next((turn for turn in self.turns if turn.counted), None)):
            self.turns.remove(untried)
            return untried
        return self.turns.popleft()

    def judge_suspects(self, *, outage: bool, until: float = math.inf) -> None:
        while self.suspects and self.suspects[0][0] <= until:
            _, verdict = self.suspects.popleft()
            if not verdict.done():
                verdict.set_result(outage)

    def turn_away_impatient(self) -> None:
        for turn in self.turns:
            if not turn.patient and not turn.granted.done():
                turn.granted.set_result(None)
        self.turns = deque(turn for turn in self.turns if not turn.granted.done())
