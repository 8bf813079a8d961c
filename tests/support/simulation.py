"""Drive a Pacer against model servers on a simulated clock."""

import heapq
import itertools
import math
import random
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

from batchrun.errors import OUTAGE_TYPES, Failure
from batchrun.job.rule_settings import RetrySettings
from batchrun.job.settings import BreakerSettings, LimitSettings
from batchrun.limits.concurrency import Hosting
from batchrun.limits.pacer import Pacer
from batchrun.policy.decide import Retry, Tries, decide
from batchrun.policy.rate_headers import Allowance
from batchrun.policy.rules import Rules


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
    """`phase` is how far into a window the run begins."""

    def __init__(self, limit, seconds, phase=0.0):
        self.limit, self.seconds, self.phase = limit, seconds, phase
        self.window = self.used = 0

    def wait(self, now, cost):
        now += self.phase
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


class BusyCore:
    """A process that gets its core for a few milliseconds, and then waits about `stall` seconds for it."""

    def __init__(self, stall, chance):
        self.stall, self.chance = stall, chance
        self.starts, self.ends = [0.0], [0.0 if stall else math.inf]

    def next_chance(self, moment):
        while self.ends[-1] < moment:
            self.starts.append(self.ends[-1] + self.chance.expovariate(1 / self.stall))
            self.ends.append(self.starts[-1] + 0.004)
        return max(self.starts[bisect_left(self.ends, moment)], moment)


@dataclass
class Result:
    seconds: float = 0.0
    refused: int = 0
    timeouts: int = 0
    failed: int = 0
    peak: int = 0
    openings: int = 0
    # The longest that a call waited for a slot.
    longest_wait: float = 0.0
    # When each accepted call reached the server, and what it cost.
    served: list = field(default_factory=list)


def simulate(
    rows,
    *,
    limiter=None,
    latency=0.05,
    spread=0.05,
    cap=math.inf,
    cap_message=False,
    slots=None,
    shared_slots=None,
    noise=0.0,
    poison=0.0,
    retry_after=math.ceil,
    refusal_latency=0.001,
    stall=0.0,
    headers=False,
    tokens=None,
    limits=None,
    hosting=Hosting.UNKNOWN,
    timeout=600.0,
    seed=1,
):
    """`latency` may be a function of the row, and `cap` and `noise` of the time.

    A server with `slots` queues the other calls. One with `shared_slots` takes all, and is slower at each.
    With a `stall`, both the client and the server are on a `BusyCore`.
    """
    chance = random.Random(seed)
    pacer = Pacer(
        limits or LimitSettings(),
        BreakerSettings(),
        timeout=timeout,
        max_wait=60,
        hosting=hosting,
    )
    rules, order = Rules(RetrySettings()), itertools.count()
    poisoned = {row for row in range(rows) if chance.random() < poison}
    # Each row takes as long under any settings, so that two runs of one seed can be compared.
    lengths = [_at(latency, row) * chance.lognormvariate(0, spread) for row in range(rows)]
    free_slots = [0.0] * (slots or 0)
    serving, events, due, tried = [], [], deque(), set()
    result, now, started, done = Result(), 0.0, 0, 0

    client, server = BusyCore(stall, chance), BusyCore(stall, chance)

    def after(seconds, action, *arguments):
        moment = (server if action is arrive else client).next_chance(now + seconds)
        heapq.heappush(events, (moment, next(order), action, arguments))

    def transit():
        return chance.uniform(0.0002, 0.002)

    def serve(row):
        """How long the reply takes, its failure, and the tokens it used."""
        while serving and serving[0] <= now:
            heapq.heappop(serving)
        cost = tokens(chance) if tokens else 1
        if row in poisoned:
            return refusal_latency, Failure("Server", ""), 0
        crowded = len(serving) >= _at(cap, now)
        wait = 0.1 if crowded or chance.random() < _at(noise, now) else limiter and limiter.wait(now, cost)
        if wait:
            result.refused += 1
            told = retry_after(wait) if retry_after else None
            return refusal_latency, Failure("RateLimit", "", 429, told, crowded=crowded and cap_message), 0
        seconds = lengths[row] if row not in tried else _at(latency, row) * chance.lognormvariate(0, spread)
        tried.add(row)
        if shared_slots:
            seconds *= max((len(serving) + 1) / shared_slots, 1)
        if slots:
            queued = max(heapq.heappop(free_slots) - now, 0)
            result.longest_wait, seconds = max(result.longest_wait, queued), queued + seconds
            heapq.heappush(free_slots, now + seconds)
        if stall:
            seconds = server.next_chance(now + seconds) - now
        heapq.heappush(serving, now + seconds)
        result.peak = max(result.peak, len(serving))
        result.served.append((now, cost))
        if seconds > timeout:
            result.timeouts += 1
            return timeout, Failure("Timeout", ""), 0
        return seconds, None, cost

    def arrive(row, tries, permit):
        seconds, failure, cost = serve(row)
        said = [limiter.allowance("tokens" if tokens else "requests")] if headers else []
        after(seconds + transit(), reply, row, tries, permit, failure, cost, said)

    def reply(row, tries, permit, failure, cost, said):
        nonlocal done
        pacer.observe(permit, cost, said)
        pacer.leave(permit, now, failure, outage=bool(failure and failure.type in OUTAGE_TYPES))
        wait = None
        if failure:
            rule = rules.match(failure, {}, is_model=True)
            tries = tries.after(rule)
            decision = decide(failure, rule, tries, now=now, chance=chance.random())
            wait = decision.wait if isinstance(decision, Retry) else None
        if wait is None:
            done += 1
            result.failed += bool(failure)
        else:
            after(wait, due.append, (row, tries))

    while done < rows:
        has_work = due or (started < rows and started - done < 4 * pacer.concurrency)
        opens = pacer.opens_at() if has_work else math.inf
        if opens <= now:
            if not due:
                due.append((started, Tries(now)))
                started += 1
            row, tries = due.popleft()
            after(transit(), arrive, row, tries, pacer.enter(now, counted=not tries.attempts))
            continue
        wakes = opens + chance.uniform(0.001, 0.005)  # timers fire late
        if wakes < math.inf:
            wakes = client.next_chance(wakes)
        # The client does not see a call arrive, so that is no chance to send the next.
        while events and events[0][0] <= wakes:
            now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
            if action is not arrive:
                break
        else:
            assert wakes < math.inf, "the pacer is shut and nothing will open it"
            now = wakes
    result.seconds, result.openings = now, pacer.breaker.openings
    return result


def _at(setting, point):
    return setting(point) if callable(setting) else setting
