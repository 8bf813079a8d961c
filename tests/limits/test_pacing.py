"""The pacer against model servers, on a simulated clock."""

import math
from bisect import bisect_left
from itertools import accumulate, product
from statistics import median

import pytest
from simulation import Bucket, FixedWindow, SlidingWindow, simulate

from batchrun.errors import Failure
from batchrun.job.settings import BreakerSettings, LimitSettings
from batchrun.job.task_settings import TaskSettings
from batchrun.limits.concurrency import Hosting
from batchrun.limits.pacer import Pacer
from batchrun.limits.start_up import FIRST_CALLS_WAIT
from batchrun.models.providers import find_deployment

RETRY_AFTER = {"absent": None, "exact": float, "rounded": math.ceil}
KINDS = ["small bucket", "bucket", "fixed", "sliding"]


def limiter(kind, rate, seconds=1, seed=0):
    """A server's limiter, and how many seconds' worth it lets through at the start."""
    if kind == "small bucket":
        return Bucket(rate, rate * seconds / 10), seconds / 10
    if kind == "bucket":
        return Bucket(rate, rate * seconds), seconds
    if kind == "fixed":
        return FixedWindow(rate * seconds, seconds, phase=seed * 0.37 % 1 * seconds), seconds
    return SlidingWindow(rate * seconds, seconds), seconds


def against(kind, rate, rows, *, seconds=1, latency=0.05, seed=1, **options):
    """The time as a multiple of the ideal, and the 429s as a share of the rows."""
    server, head_start = limiter(kind, rate, seconds, seed)
    result = simulate(rows, limiter=server, latency=latency, seed=seed, **options)
    assert not result.failed
    return result.seconds / (rows / rate - head_start + latency), result.refused / rows


def most_within(seconds, served):
    times = [at for at, _ in served]
    spent = [0, *accumulate(cost for _, cost in served)]
    return max(spent[bisect_left(times, at + seconds)] - spent[index] for index, at in enumerate(times))


def make_pacer(concurrency, hosting=Hosting.UNKNOWN):
    return Pacer(
        LimitSettings(concurrency=concurrency),
        BreakerSettings(),
        timeout=600,
        max_wait=60,
        hosting=hosting,
    )


def varied_tokens(chance):
    return chance.randint(100, 900)


@pytest.mark.parametrize(
    ("seed", "kind", "latency", "retry_after"),
    [(seed, *case) for seed, case in enumerate(2 * [*product(KINDS, [0.005, 0.05, 0.2, 1], RETRY_AFTER)])],
)
def test_an_untold_limit_of_100_a_second(seed, kind, latency, retry_after):
    time, refused = against(kind, 100, 3000, latency=latency, retry_after=RETRY_AFTER[retry_after], seed=seed)
    # There a 429 in the last second, its wait and its slow reply can just pass 1.15.
    assert time < (1.17 if (kind, latency) == ("sliding", 1) else 1.15)
    assert refused < 0.03


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    ("rate", "rows", "seconds", "slowest"),
    [(2, 200, 1, 1.2), (10, 600, 1, 1.15), (500, 7000, 1, 1.25), (10, 3000, 60, 1.15)],
)
def test_other_untold_limits(kind, rate, rows, seconds, slowest):
    time, refused = against(kind, rate, rows, seconds=seconds)
    assert time < slowest
    assert refused < 0.05


@pytest.mark.parametrize("kind", ["small bucket", "sliding"])
@pytest.mark.parametrize(("concurrency", "latency"), [(8, 0.02), (64, 0.05), (256, 0.05), (256, 1)])
def test_a_fixed_concurrency_is_paced_too(kind, concurrency, latency):
    limits = LimitSettings(concurrency=concurrency)
    time, refused = against(kind, 100, 3000, latency=latency, limits=limits, hosting=None)
    assert time < 1.15
    assert refused < 0.04


@pytest.mark.parametrize(("headers", "most_refused"), [(False, 0.05), (True, 0.025)])
def test_a_token_limit(headers, most_refused):
    result = simulate(2000, limiter=Bucket(10_000, 10_000), tokens=varied_tokens, headers=headers)
    assert result.seconds < 1.05 * sum(cost for _, cost in result.served) / 10_000
    assert result.refused < 2000 * most_refused


def test_headers_spare_every_429_even_at_a_fixed_concurrency():
    limits = LimitSettings(concurrency=8)
    time, refused = against("bucket", 100, 2000, headers=True, limits=limits, hosting=None)
    assert time < 1.05
    assert refused == 0


def test_a_sliding_minute_that_frees_its_first_calls_in_a_trickle():
    time, refused = against("sliding", 10, 3000, seconds=60, latency=1)
    assert time < 1.15
    assert refused < 0.03


@pytest.mark.parametrize("says_so", [True, False])
@pytest.mark.parametrize("cap", [1, 4, 20, 64])
def test_a_cap_on_calls_at_once(cap, says_so):
    rows = max(400, cap * 60)
    result = simulate(rows, cap=cap, cap_message=says_so, latency=1, spread=0.2)
    assert result.seconds < 1.15 * (rows / cap + 1)
    assert result.refused < rows * 0.04


@pytest.mark.parametrize("stall", [0.02, 0.05])
def test_a_cap_is_found_on_a_busy_machine(stall):
    told = simulate(2000, stall=stall, limits=LimitSettings(concurrency=10))
    runs = [simulate(2000, stall=stall, cap=10, seed=seed) for seed in range(5)]
    assert median(run.seconds for run in runs) < 1.25 * told.seconds
    assert max(run.refused for run in runs) < 2000 * 0.05


def test_a_cap_that_lifts():
    result = simulate(4200, cap=lambda now: 4 if now < 10 else 40, cap_message=True, latency=0.2)
    assert result.seconds < 1.3 * 30


@pytest.mark.parametrize(("before", "after"), [(100, 50), (100, 20), (20, 100)])
def test_a_limit_that_changes(before, after):
    rows = before * 15 + after * 30
    result = simulate(rows, limiter=Bucket(lambda now: before if now < 15 else after, 10))
    assert result.seconds < 1.15 * 45
    assert result.refused < rows * 0.03


def test_the_pace_returns_after_a_spell_of_nothing_but_429s():
    result = simulate(4000, limiter=Bucket(100, 10), noise=lambda now: 10 < now < 40, retry_after=None)
    assert result.seconds < 1.15 * 70
    assert result.refused < 80


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("share", [0.05, 0.15, 0.3])
def test_random_429s_do_not_bring_a_crawl(share, seed):
    # It would take 13 seconds with no 429s.
    options = {"limits": LimitSettings(concurrency=8), "hosting": None, "retry_after": float}
    assert simulate(2000, noise=share, seed=seed, **options).seconds < 40


@pytest.mark.parametrize("rpm", [30, 600, 6000])
def test_rpm_is_never_exceeded(rpm):
    rows = max(rpm // 4, 90) if rpm > 600 else rpm * 3
    result = simulate(rows, limits=LimitSettings(rpm=rpm), latency=0.3, spread=0.5)
    assert most_within(60, result.served) <= rpm
    assert most_within(2, result.served) <= rpm / 30
    assert result.seconds < 1.03 * rows / rpm * 60 + 2


@pytest.mark.parametrize(("tpm", "rows"), [(10_000, 200), (300_000, 2000)])
def test_tpm_is_not_exceeded(tpm, rows):
    result = simulate(rows, limits=LimitSettings(tpm=tpm), tokens=varied_tokens, latency=0.5)
    assert 0.9 * tpm < most_within(60, result.served) <= tpm


def test_auto_concurrency_ramps_quickly():
    assert simulate(20_000).seconds < 1.2 * 20_000 * 0.052 / 256


@pytest.mark.parametrize(
    ("slots", "latency", "spread", "most_timeouts"),
    [(1, 2, 0.3, 0), (4, 2, 0.6, 0), (1, 5, 0.3, 0.2), (4, 5, 0.3, 0), (4, 5, 0.6, 1.5), (1, 5, 0.6, 3.5)],
)
def test_auto_concurrency_does_not_swamp_a_slow_server(slots, latency, spread, most_timeouts):
    runs = [simulate(200, slots=slots, latency=latency, spread=spread, timeout=30, seed=n) for n in range(5)]
    assert sum(run.timeouts for run in runs) / 5 <= most_timeouts
    assert sum(run.seconds for run in runs) / 5 < 1.3 * 200 * latency * math.exp(spread**2 / 2) / slots


def test_slower_rows_are_not_taken_for_a_queue():
    result = simulate(6000, latency=lambda row: 0.1 if row < 1000 else 1)
    assert result.seconds < 2 * 5000 / 256


def against_256(rows, seeds, *, rpm=10_000, hosting=Hosting.POSSIBLE_PROVIDER, latency=5, **options):
    """The median time on default settings, as a multiple of that at a concurrency of 256."""

    def seconds(seed, limits):
        server = {"limiter": Bucket(rpm / 60, rpm), "headers": True} if rpm else {}
        settings = {"latency": latency, "hosting": hosting, "limits": limits, **server, **options}
        return simulate(rows, seed=seed, **settings).seconds

    return median(
        seconds(seed, None) / seconds(seed, LimitSettings(concurrency=256)) for seed in range(seeds)
    )


@pytest.mark.parametrize("spread", [0.3, 0.6, 1])
def test_a_provider_with_slow_replies_is_soon_at_full_speed(spread):
    assert against_256(200, 7, spread=spread) < 1.3
    assert against_256(2000, 1, spread=spread) < 1.15
    assert against_256(400, 3, spread=spread, latency=lambda row: 5 if row else 30) < 1.15


@pytest.mark.parametrize(
    ("hosting", "slowest"),
    [(Hosting.PROVIDER, 1.15), (Hosting.POSSIBLE_PROVIDER, 1.3), (Hosting.UNKNOWN, 1.4)],
)
def test_a_large_server_that_sends_no_headers(hosting, slowest):
    assert against_256(2000, 3, rpm=None, hosting=hosting, spread=0.5) < slowest


@pytest.mark.parametrize("hosting", [Hosting.POSSIBLE_PROVIDER, Hosting.UNKNOWN])
@pytest.mark.parametrize(("latency", "spread"), [*product([0.2, 5], [0, 0.3, 0.6, 1])])
def test_four_slots_never_queue_a_call_for_ten_times_their_mean_reply_time(hosting, latency, spread):
    mean = latency * math.exp(spread**2 / 2)
    runs = [simulate(200, slots=4, latency=latency, spread=spread, hosting=hosting, seed=n) for n in range(5)]
    assert max(run.longest_wait for run in runs) < 10 * mean
    assert median(run.seconds for run in runs) < 1.15 * 200 * mean / 4


def test_headers_alone_do_not_make_a_server_a_provider():
    assert simulate(200, slots=4, latency=5, spread=0.5, limiter=Bucket(100, 6000), headers=True).peak < 40


def test_a_small_server_that_was_taken_for_a_provider_is_found_out():
    options = {"limiter": Bucket(100, 6000), "headers": True, "hosting": Hosting.POSSIBLE_PROVIDER}
    result = simulate(1000, slots=4, latency=5, spread=0.5, **options)
    assert (result.peak, result.timeouts) == (256, 0)
    # The last call met only a short queue.
    assert result.seconds - result.served[-1][0] < 50


@pytest.mark.parametrize("spread", [0, 0.5])
def test_a_server_that_takes_every_call_and_slows_down_is_not_swamped(spread):
    runs = [simulate(400, shared_slots=4, latency=2, spread=spread, seed=n) for n in range(5)]
    assert median(run.peak for run in runs) < 64


@pytest.mark.parametrize(("rpm", "most_refused"), [(3, 5), (20, 1), (60, 1), (500, 1)])
def test_a_providers_low_limit_holds_from_the_start(rpm, most_refused):
    options = {"limiter": Bucket(rpm / 60, rpm), "headers": True, "hosting": Hosting.PROVIDER}
    result = simulate(3 * rpm, latency=5, spread=0.5, refusal_latency=0.15, **options)
    assert result.refused <= most_refused
    assert result.seconds < 150


@pytest.mark.parametrize(
    ("model", "base_url", "hosting"),
    [
        ("openai/m", None, Hosting.PROVIDER),
        ("m", "https://openrouter.ai/api/v1", Hosting.PROVIDER),
        ("openai/m", "http://localhost:8000/v1", Hosting.POSSIBLE_PROVIDER),
        ("m", "https://models.example/v1", Hosting.POSSIBLE_PROVIDER),
        ("m", "http://localhost:8000/v1", Hosting.UNKNOWN),
        ("vllm/m", "https://models.example/v1", Hosting.UNKNOWN),
        ("ollama/m", None, Hosting.UNKNOWN),
    ],
)
def test_what_a_name_and_an_address_say_about_a_server(model, base_url, hosting):
    assert find_deployment(TaskSettings(model=model, base_url=base_url), "task").hosting is hosting


def start_all(pacer, until):
    """Start every call that is allowed up to that time, while none ends."""
    permits, now = [], 0.0
    while (now := max(now, pacer.opens_at())) <= until:
        permits.append(pacer.enter(now))
    return permits


@pytest.mark.parametrize("hosting", Hosting)
def test_a_key_that_is_refused_slowly_costs_few_requests(hosting):
    assert len(start_all(make_pacer(None, hosting), until=500)) <= 8


def test_a_function_makes_eight_calls_until_half_of_them_have_ended():
    pacer = make_pacer(64, hosting=None)
    permits = start_all(pacer, until=1)
    assert [permit.started for permit in permits] == [0] * 8
    for permit in permits[:3]:
        pacer.leave(permit, 0)
    assert len(start_all(pacer, until=1)) == 3
    pacer.leave(permits[3], 0)
    assert len(start_all(pacer, until=1)) == 64 - 7


def test_a_slow_function_is_not_held_for_long():
    assert len(start_all(make_pacer(64, hosting=None), until=FIRST_CALLS_WAIT)) == 64


def test_the_first_call_goes_alone():
    pacer = make_pacer(8)
    assert pacer.opens_at() <= 10
    permit = pacer.enter(10)
    assert pacer.opens_at() == 10 + FIRST_CALLS_WAIT
    assert pacer.waiting_for(10.1).text.startswith("first call")
    pacer.leave(permit, 10.5)
    for _ in range(8):
        assert pacer.opens_at() <= 10.5
        pacer.enter(10.5)
    assert pacer.opens_at() == math.inf


@pytest.mark.parametrize(("retry_after", "pause"), [(20, 20), (3600, 60)])
def test_a_long_retry_after_holds_every_call(retry_after, pause):
    pacer = make_pacer(8)
    pacer.leave(pacer.enter(0), 1, Failure("RateLimit", "", 429, retry_after))
    assert pacer.opens_at() == 1 + pause
    assert [note.kind for note in pacer.notes] == ["pace"]
