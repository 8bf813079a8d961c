"""Limits on calls over time, where the job or the server states the rate."""

import math
from collections import OrderedDict
from typing import ClassVar

from ..events import Wait, WaitKind
from ..policy.rate_headers import Allowance

# Timers fire late; this much of the lost time may be made up.
CATCH_UP = 0.01
# Calls do not arrive as evenly as they leave, so a stated limit is spread over a little more than a minute.
LONG_MINUTE = 61.2


class Limit:
    """Holds calls back until some time. In its methods, `tokens` is what a call is expected to cost."""

    # What the progress line says while it does.
    wait: ClassVar[Wait | None] = None
    # It will never hold a call back again.
    is_over = False

    def free_at(self, tokens: float, in_flight: int) -> float:
        """When it lets the next call go."""
        raise NotImplementedError

    def take(self, number: int, tokens: float, now: float) -> None:
        """The call with this number starts."""
        raise NotImplementedError


class SpacedLimit(Limit):
    """Leaves even gaps between calls."""

    def __init__(self) -> None:
        self._next_at = -math.inf

    def free_at(self, tokens: float, in_flight: int) -> float:
        return self._next_at

    def _leave_gap(self, seconds: float, now: float) -> None:
        self._next_at = max(self._next_at, now - CATCH_UP) + seconds


class CallsPerMinute(SpacedLimit):
    wait = Wait(WaitKind.ROUTINE, "limits.rpm")

    def __init__(self, per_minute: float) -> None:
        super().__init__()
        self._gap = LONG_MINUTE / per_minute

    def take(self, number: int, tokens: float, now: float) -> None:
        self._leave_gap(self._gap, now)


class TokensPerMinute(SpacedLimit):
    """A call is charged a guess as it starts, and that is corrected by its reply."""

    wait = Wait(WaitKind.ROUTINE, "limits.tpm")

    def __init__(self, per_minute: float) -> None:
        super().__init__()
        self._per_minute, self._gap_per_token = per_minute, LONG_MINUTE / per_minute
        # By number, the start and the tokens of each call in the last minute; and the sum of those tokens.
        self._recent: OrderedDict[int, tuple[float, float]] = OrderedDict()
        self._spent = 0.0
        self._most_in_one_call = 0.0

    def take(self, number: int, tokens: float, now: float) -> None:
        self._leave_gap(tokens * self._gap_per_token, now)
        self._recent[number] = now, tokens
        self._spent += tokens
        while next(iter(self._recent.values()))[0] < now - LONG_MINUTE:
            _, (_, expired) = self._recent.popitem(last=False)
            self._spent -= expired

    def correct(self, number: int, tokens: float) -> None:
        self._most_in_one_call = max(self._most_in_one_call, tokens)
        if number in self._recent:
            started, guess = self._recent[number]
            self._recent[number] = started, tokens
            self._spent += tokens - guess
            self._next_at += (tokens - guess) * self._gap_per_token

    def free_at(self, tokens: float, in_flight: int) -> float:
        # Keep room for the next call, and those in flight, to cost more than was guessed.
        reserve = max(self._most_in_one_call - tokens, 0) * math.sqrt(in_flight + 1)
        excess = self._spent + tokens + min(reserve, self._per_minute / 4) - self._per_minute
        free_at = self._next_at
        for started, spent in self._recent.values():
            if excess <= 0:
                break
            excess, free_at = excess - spent, max(free_at, started + LONG_MINUTE)
        return free_at


class ReportedLimit(Limit):
    """A limit that response headers report: spend freely while plenty is left, then as it refills."""

    wait = Wait(WaitKind.RATE_LIMIT, "rate limit")

    def __init__(self, unit: str) -> None:
        self._counts_tokens = unit == "tokens"
        self._size = self._refill_per_second = math.inf
        # What the server had left at a moment, by its report and our own count since.
        self._left, self._left_at = math.inf, -math.inf
        self._reported_at = -math.inf

    def report(self, allowance: Allowance, started: float, calls_since: int, tokens: float) -> None:
        """The server counted when the call arrived, so the report is as old as the call's start."""
        if started < self._reported_at:
            return
        self._reported_at = self._left_at = started
        self._size = allowance.limit
        used = max(allowance.limit - allowance.remaining, 1)
        self._refill_per_second = used / max(allowance.full_in, 0.001)
        self._left = allowance.remaining - calls_since * self._cost(tokens)

    def take(self, number: int, tokens: float, now: float) -> None:
        refilled = self._left + (now - self._left_at) * self._refill_per_second
        self._left, self._left_at = min(refilled, self._size) - self._cost(tokens), now

    def free_at(self, tokens: float, in_flight: int) -> float:
        # Twice the cost, as the next call's is only a guess.
        lacking = min(2 * self._cost(tokens), self._size) - self._left
        return self._left_at + lacking / self._refill_per_second if lacking > 0 else -math.inf

    def _cost(self, tokens: float) -> float:
        return tokens if self._counts_tokens else 1
