"""Drive a Gate against model servers on a simulated clock."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

from batchrun.errors import OUTAGE_TYPES, Failure
from batchrun.job.settings import BreakerSettings, LimitSettings, RetrySettings
from batchrun.policy.gate import Gate
from batchrun.policy.headers import Allowance
from batchrun.policy.rules import Rules, Tries


class Bucket:
    """A token bucket. `rate` may be a function of the time."""

    def __init__(self, rate, burst):
        self.rate = rate if callable(rate) else lambda now: rate
        self.burst = self.level = burst
        self.at = 0.0

    def wait(self, now, cost):
        self.level = min(self.burst, self.level + (now - self.at) * self.rate(now))
        self.at = now
        if self.level < cost - 1e-9:
            return (cost - self.level) / self.rate(now)
        self.level -= cost
        return 0

    def allowance(self, unit):
        return Allowance(unit, int(self.level), self.burst, (self.burst - self.level) / self.rate(self.at))


class FixedWindow:
    def __init__(self, limit, seconds):
        self.limit, self.seconds, self.window, self.used = limit, seconds, 0, 0

    def wait(self, now, cost):
        if now // self.seconds != self.window:
            self.window, self.used = now // self.seconds, 0
        self.left = self.seconds - now % self.seconds
        if self.used + cost > self.limit:
            return self.left
        self.used += cost
        return 0

    def allowance(self, unit):
        return Allowance(unit, self.limit - self.used, self.limit, self.left)


class SlidingWindow:
    def __init__(self, limit, seconds):
        self.limit, self.seconds, self.calls = limit, seconds, deque()

    def wait(self, now, cost):
        while self.calls and self.calls[0] <= now - self.seconds:
            self.calls.popleft()
        if len(self.calls) >= self.limit:
            return self.calls[0] + self.seconds - now
        self.calls.append(now)
        return 0


@dataclass
class Result:
    seconds: float = 0.0
    refused: int = 0
    timeouts: int = 0
    peak: int = 0
    openings: int = 0


def simulate(
    rows,
    *,
    limiter=None,
    latency=0.05,
    spread=0.0,
    cap=math.inf,
    cap_message=False,
    slots=None,
    noise=0.0,
    poison=0.0,
    retry_after=math.ceil,
    refusal_latency=0.002,
    headers=False,
    tokens=None,
    limits=None,
    timeout=600.0,
    seed=1,
):
    chance = random.Random(seed)
    gate = Gate(
        limits or LimitSettings(),
        BreakerSettings(),
        timeout=timeout,
        max_wait=60,
        one_address=True,
        lone_first_call=True,
    )
    rules, order = Rules(RetrySettings()), itertools.count()
    free_slots = [0.0] * (slots or 0)
    serving, events, due = [], [], deque()
    result, now, started, done = Result(), 0.0, 0, 0

    def serve(row):
        """When the reply comes, its failure, and the tokens it used."""
        while serving and serving[0] <= now:
            heapq.heappop(serving)
        cost = tokens(chance) if tokens else 1
        if random.Random(row).random() < poison:
            return refusal_latency, Failure("Server", ""), 0
        crowded = len(serving) >= cap
        wait = 0.1 if crowded or chance.random() < noise else limiter.wait(now, cost) if limiter else 0
        if wait:
            result.refused += 1
            after = retry_after(wait) if retry_after else None
            return refusal_latency, Failure("RateLimit", "", 429, after, crowded=crowded and cap_message), 0
        seconds = (latency(row) if callable(latency) else latency) * chance.lognormvariate(0, spread)
        if slots:
            ends = max(now, heapq.heappop(free_slots)) + seconds
            heapq.heappush(free_slots, ends)
            seconds = ends - now
        heapq.heappush(serving, now + seconds)
        result.peak = max(result.peak, len(serving))
        if seconds > timeout:
            result.timeouts += 1
            return timeout, Failure("Timeout", ""), 0
        return seconds, None, cost

    while done < rows:
        opens = (
            gate.opens_at() if due or (started < rows and started - done < 4 * gate.concurrency) else math.inf
        )
        if opens <= now:
            if not due:
                due.append((started, Tries(now, chance=chance.random)))
                started += 1
            row, tries = due.popleft()
            ticket = gate.enter(now, counted=not tries.used)
            seconds, failure, cost = serve(row)
            said = [limiter.allowance("tokens" if tokens else "requests")] if headers else []
            heapq.heappush(events, (now + seconds, next(order), row, tries, (ticket, failure, cost, said)))
        elif not events or opens < events[0][0]:
            now = opens
        else:
            now, _, row, tries, call = heapq.heappop(events)
            if call is None:
                due.append((row, tries))
                continue
            ticket, failure, cost, said = call
            gate.observe(ticket, now, cost, said)
            gate.leave(ticket, now, failure, outage=bool(failure and failure.type in OUTAGE_TYPES))
            wait = failure and tries.next_wait(failure, rules.match(failure, {}, is_model=True), now)
            if wait is None:
                done += 1
            else:
                heapq.heappush(events, (now + wait, next(order), row, tries, None))
    result.seconds, result.openings = now, gate.breaker.openings
    return result
