"""Which rule an error falls under, and the waits that follow, on a simulated clock."""

import itertools
import random

import pytest

from batchrun.errors import Failure
from batchrun.job.row import Row
from batchrun.job.rule_settings import RetrySettings, RuleSettings
from batchrun.policy.decide import Retry, Tries, decide
from batchrun.policy.rules import Rules, suggests_outage, worst_case

ROW = Row(tier="gold")
START = 1000.0


def rule(*when, then=None, **retry):
    return RuleSettings(when, then, retry)


def rules(*listed, predicates=None, **retry):
    return Rules(RetrySettings(**retry), listed, predicates)


def error(kind, **fields):
    return Failure(kind, "no luck", **fields)


def match(policy, failure, is_model=False):
    return policy.match(failure, ROW, is_model=is_model)


def waits(policy, failures, *, call_time=0.0, chance=lambda: 0.0, is_model=False, used=0):
    """The waits between calls that all fail, so there is one call more than there are waits."""
    if isinstance(failures, Failure):
        failures = itertools.repeat(failures, 5000)
    tries, now, found = Tries(START, used), START, []
    for failure in failures:
        now += call_time
        matched = match(policy, failure, is_model)
        tries = tries.after(matched)
        decision = decide(failure, matched, tries, now=now, chance=chance())
        if not isinstance(decision, Retry):
            return found
        found.append(decision.wait)
        now += decision.wait
    pytest.fail("it never gave up")


@pytest.mark.parametrize(
    ("kinds", "calls", "model_calls", "then"),
    [
        ("Timeout Connection Server Transient", 3, 3, "fallback"),
        ("Empty Invalid", 1, 3, "fallback"),
        ("Truncated TooLong Refused Limit", 1, 1, "fallback"),
        ("BadRequest Permanent BadRow KeyError InDoubt Crash", 1, 1, "fail"),
        ("Auth Quota ModelNotFound Fatal", 1, 1, "stop"),
        ("Skip", 1, 1, "skip"),
    ],
)
def test_defaults(kinds, calls, model_calls, then):
    for kind, (is_model, expected) in itertools.product(kinds.split(), [(False, calls), (True, model_calls)]):
        found = match(rules(), error(kind), is_model)
        assert (found.name, found.then, found.repeats) == ("default", then, expected > 1), kind
        assert len(waits(rules(), error(kind), is_model=is_model)) + 1 == expected, kind


def test_the_first_matching_rule_wins():
    policy = rules(rule("Timeout", then="stop"), rule("429", "503", then="skip"), rule("Server", then="fail"))
    found = [match(policy, error("Server", status=status)) for status in (503, 500)]
    assert [(each.name, each.then) for each in found] == [("errors.1", "skip"), ("errors.2", "fail")]


@pytest.mark.parametrize(
    ("when", "failure", "matches"),
    [
        ("Server", error("Server"), True),
        ("Server", error("Timeout"), False),
        ("LookupError", error("KeyError", classes=("KeyError", "LookupError")), True),
        ("IndexError", error("KeyError", classes=("KeyError", "LookupError")), False),
        ("503", error("Server", status=503), True),
        ("503", error("Server", status=502), False),
        ("5xx", error("Server", status=529), True),
        ("5xx", error("RateLimit", status=429), False),
        ("5xx", error("Timeout"), False),
        ("None", error("Timeout"), False),
        ("Exception", error("Skip", classes=("Skip", "Exception")), False),
    ],
)
def test_when(when, failure, matches):
    assert (match(rules(rule(when, then="stop")), failure).then == "stop") is matches


def test_a_predicate_sees_the_failure_and_the_row():
    predicates = {"p.py:vip": lambda failure, row: failure.status == 500 and row["tier"] == "gold"}
    policy = rules(rule("p.py:vip", then="stop"), predicates=predicates)
    assert match(policy, error("Server", status=500)).then == "stop"
    assert match(policy, error("Server", status=502)).then == "fallback"
    assert policy.match(error("Server", status=500), Row(tier="tin"), is_model=False).then == "fallback"


def test_a_predicate_that_raises_is_passed_over_and_reported_once():
    predicates = {"p.py:vip": lambda failure, row: row["rank"]}
    policy = rules(rule("p.py:vip", then="stop"), rule("Server", then="skip"), predicates=predicates)
    failure = error("Server")
    assert [match(policy, failure).then for _ in range(2)] == ["skip", "skip"]
    assert failure.message == "no luck (a `when` predicate raised KeyError)"


@pytest.mark.parametrize("when", ["Exception", "Timeout", "504", "5xx", "p.py:always"])
def test_no_broad_rule_touches_what_is_in_doubt(when):
    policy = rules(rule(when, then="fallback", attempts=9), predicates={"p.py:always": lambda *_: True})
    fields = {"status": 504, "classes": ("Timeout", "Exception")}
    assert match(policy, error("Server", **fields)).name == "errors.0"
    assert match(policy, error("InDoubt", **fields)).then == "fail"
    assert waits(policy, error("InDoubt", **fields)) == []


def test_in_doubt_can_be_named_to_stop_the_batch():
    found = match(rules(rule("InDoubt", then="stop")), error("InDoubt"))
    assert (found.then, found.repeats) == ("stop", False)


def test_a_pattern_alone_is_for_any_error_but_one_that_needs_a_person():
    policy = rules(RuleSettings(then="skip", name="mine", matches="TRY (again|later)"))
    assert match(policy, Failure("ValueError", "please try later")).name == "mine"
    assert match(policy, Failure("ValueError", "try harder")).is_default
    assert match(policy, Failure("InDoubt", "it ended in: try later")).is_default


def test_a_rule_changes_only_the_keys_it_sets():
    policy = rules(rule("Server", attempts=4), rule("KeyError", wait=7), rule("OSError", then="skip"), wait=2)
    assert waits(policy, error("Server")) == [2, 4, 8]
    assert match(policy, error("Server")).then == "fallback"
    assert waits(policy, error("KeyError")) == [7, 14]
    assert match(policy, error("KeyError")).then == "fail"
    assert waits(policy, error("OSError")) == []


@pytest.mark.parametrize("attempts", [1, 2, 3, 10])
def test_attempts_counts_every_call(attempts):
    assert len(waits(rules(attempts=attempts), error("Server"))) + 1 == attempts


def test_attempts_are_shared_between_kinds_of_error():
    assert len(waits(rules(), map(error, ["Server", "Timeout", "Connection", "Server"]))) == 2


def test_attempts_used_before_a_resume_count():
    assert waits(rules(), error("Server"), used=1) == [1]


@pytest.mark.parametrize(
    ("retry", "expected"),
    [
        ({}, [0.5, 1, 2, 4]),
        ({"backoff": "fixed", "wait": 3}, [3, 3, 3, 3]),
        ({"wait": 2, "max_wait": 5}, [2, 4, 5, 5]),
        ({"wait": 0}, [0, 0, 0, 0]),
        ({"wait": 10, "deadline": 69}, [10, 20]),
        ({"wait": 10, "deadline": 71}, [10, 20, 40]),
    ],
)
def test_backoff(retry, expected):
    assert waits(rules(attempts=5, **retry), error("Server")) == expected


@pytest.mark.parametrize(("wait", "last"), [(0.5, 1), (0, 0)])
def test_a_very_long_series_does_not_overflow(wait, last):
    found = waits(rules(attempts=1500, wait=wait, max_wait=1), error("Server"))
    assert (len(found), found[-1]) == (1499, last)


def test_time_in_calls_counts_towards_the_deadline():
    assert waits(rules(attempts=9, wait=1, deadline=100), error("Timeout"), call_time=40) == [1, 2]


def test_jitter_spreads_waits_upwards_but_not_past_max_wait():
    chance = random.Random(1).random
    found = waits(rules(attempts=101, backoff="fixed", wait=4), error("Server"), chance=chance)
    assert 4 <= min(found) < 4.1 and 4.9 < max(found) <= 5
    assert waits(rules(wait=4, max_wait=9), error("Server"), chance=lambda: 1.0) == [5, 9]
    assert waits(rules(wait=4, jitter=0), error("Server"), chance=chance) == [4, 8]


def test_a_model_is_asked_again_without_waiting():
    assert waits(rules(), error("Invalid"), is_model=True) == [0, 0]


@pytest.mark.parametrize(("asked", "chance", "wait"), [(8, 0, 8), (8, 1, 10), (0.1, 0, 0.1), (3600, 1, 60)])
def test_retry_after_comes_first_up_to_max_wait(asked, chance, wait):
    assert waits(rules(), error("Server", retry_after=asked), chance=lambda: chance) == [wait, wait]


def test_a_rate_limit_outlasts_attempts_and_ends_at_the_deadline():
    policy, limited = rules(attempts=1, deadline=95), error("RateLimit", retry_after=10)
    assert waits(policy, limited) == [10] * 9
    assert (match(policy, limited).then, match(policy, limited).repeats) == ("fallback", True)


def test_rate_limits_leave_attempts_and_backoff_for_other_errors():
    failures = [error("RateLimit", retry_after=3)] * 5 + [error("Server")] * 9
    assert waits(rules(), failures) == [3] * 5 + [0.5, 1]


@pytest.mark.parametrize("retry_after", [None, 0])
def test_a_rate_limit_never_spins(retry_after):
    found = waits(rules(wait=0, deadline=600), error("RateLimit", retry_after=retry_after))
    assert len(found) < 30 and sum(found) > 500


@pytest.mark.parametrize(
    ("keys", "calls"),
    [
        ({"attempts": 2}, 2),
        ({"then": "fail"}, 3),
        ({"deadline": 55}, 6),
        ({"deadline": 55, "then": "fail"}, 6),
    ],
)
def test_a_rule_can_bound_rate_limits(keys, calls):
    assert len(waits(rules(rule("RateLimit", **keys)), error("RateLimit", retry_after=10))) + 1 == calls


@pytest.mark.parametrize(
    ("kind", "then", "outage"),
    [
        ("Server", None, True),
        ("Timeout", "fail", True),
        ("Server", "skip", False),
        ("Transient", None, False),
    ],
)
def test_what_suggests_an_outage(kind, then, outage):
    assert suggests_outage(error(kind), match(rules(rule(kind, then=then)), error(kind))) is outage


@pytest.mark.parametrize(
    ("kind", "retry", "expected"),
    [
        ("Server", {"wait": 4}, (3, 45)),
        ("Server", {"wait": 4, "backoff": "fixed", "jitter": 0}, (3, 38)),
        ("Server", {"wait": 4, "max_wait": 6}, (3, 41)),
        ("Server", {"attempts": 50, "deadline": 25}, (50, 35)),
        ("Server", {"attempts": 2000, "wait": 0, "deadline": 1e9}, (2000, 20_000)),
        ("KeyError", {}, (1, 10)),
        ("RateLimit", {"deadline": 100}, (3, 110)),
    ],
)
def test_worst_case(kind, retry, expected):
    assert worst_case(match(rules(**retry), error(kind)), timeout=10) == expected


def test_no_run_is_worse_than_the_worst_case():
    chance = random.Random(2)
    for _ in range(300):
        policy = rules(
            attempts=chance.randint(1, 9), wait=chance.uniform(0, 9), deadline=chance.uniform(0, 99)
        )
        call_time = chance.uniform(0, 10)
        found = waits(policy, error("Server"), call_time=call_time, chance=chance.random)
        calls, seconds = worst_case(match(policy, error("Server")), timeout=10)
        assert len(found) + 1 <= calls
        assert sum(found) + (len(found) + 1) * call_time <= seconds
