"""The failure rate is judged in the order that items started."""

import random

import pytest

from batchrun.policy.stop import FailureRate, Span, StartOrder


def started(count, threshold=0.5, window=200, minimum=20):
    rate = FailureRate(threshold, window, minimum)
    for _ in range(count):
        rate.start()
    return rate


def stops_at(rate, outcomes):
    """Runs items one at a time: x fails, s is skipped, and anything else succeeds."""
    for outcome in outcomes:
        number = rate.start()
        if outcome == "x":
            rate.fail(number)
        elif outcome == "s":
            rate.drop(number)
        if rate.passed:
            return number
    return None


@pytest.mark.parametrize(
    ("outcomes", "number"),
    [
        pytest.param("x" * 99, 20, id="all fail"),
        pytest.param("x" * 19, None, id="fewer than the minimum"),
        pytest.param("x" * 11 + "." * 99, 20, id="early failures are judged at the minimum"),
        pytest.param("x" * 10 + "." * 99, None, id="at the threshold"),
        pytest.param(".x" * 500, None, id="always at the threshold"),
        pytest.param("." * 5000 + "x" * 500, 5101, id="a good start does not hide a bad stretch"),
        pytest.param(("." * 150 + "x" * 50) * 9, None, id="old failures leave the window"),
        pytest.param("sssx" * 99, 77, id="skipped items do not dilute"),
    ],
)
def test_one_at_a_time(outcomes, number):
    assert stops_at(started(0), outcomes) == number


def test_a_threshold_of_one_never_stops_and_of_zero_stops_at_any_failure():
    assert stops_at(started(0, threshold=1), "x" * 500) is None
    assert stops_at(started(0, threshold=0), "." * 300 + "x") == 301


def test_fast_failures_do_not_stop_a_healthy_batch():
    rate = started(1000)
    for number in range(3, 1001, 3):  # all are back before any success is
        rate.fail(number)
    assert rate.passed is None


def test_items_that_started_later_do_not_dilute_a_failure():
    rate = started(1000)
    for number in range(1, 11):
        rate.fail(number)
    assert rate.passed is None
    rate.fail(11)
    assert rate.passed == Span(1, 20, 20)
    assert rate.failures(rate.passed) == 11


def test_the_first_verdict_stands_while_calls_land():
    rate = started(100)
    for number in range(1, 101):
        rate.fail(number)
    assert rate.passed == Span(1, 20, 20)


def test_a_window_is_never_smaller_than_the_minimum():
    assert stops_at(started(0, window=4), "." * 50 + "x" * 50) == 61


def test_a_span_reaches_over_dropped_items():
    order = StartOrder(window=3, minimum=2)
    assert [order.start() for _ in range(7)] == [1, 2, 3, 4, 5, 6, 7]
    for number in (5, 2, 6):
        order.drop(number)
    assert [order.span(number) for number in (1, 4, 7)] == [Span(1, 3, 2), Span(1, 4, 3), Span(3, 7, 3)]


class Reference:
    """The same rule with plain lists, recounted each time."""

    def __init__(self, threshold, window, minimum):
        self.threshold, self.window, self.minimum = threshold, window, minimum
        self.items, self.failed, self.unjudged, self.passed = [], set(), [], None

    def judge(self):
        while self.unjudged and len(self.items) >= self.minimum:
            so_far = self.items[: max(self.items.index(self.unjudged.pop()) + 1, self.minimum)]
            judged = so_far[-self.window :]
            if not self.passed and len(self.failed.intersection(judged)) / len(judged) > self.threshold:
                self.passed = Span(judged[0], judged[-1], len(judged))


def test_it_agrees_with_a_naive_count():
    stopped = 0
    for seed in range(400):
        chance = random.Random(seed)
        minimum = chance.randint(1, 12)
        settings = (chance.choice([0.2, 0.5, 0.8]), minimum + chance.randint(0, 20), minimum)
        rate, reference = FailureRate(*settings), Reference(*settings)
        concurrency, weights, running = chance.randint(1, 25), [chance.random() for _ in range(3)], []
        for _ in range(250):
            if not running or (len(running) < concurrency and chance.random() < 0.6):
                running.append(rate.start())
                reference.items.append(running[-1])
            else:
                number = running.pop(chance.randrange(len(running)))
                [outcome] = chance.choices(["succeed", "fail", "drop"], weights)
                if outcome == "fail":
                    rate.fail(number)
                    reference.failed.add(number)
                    reference.unjudged.append(number)
                elif outcome == "drop":
                    rate.drop(number)
                    reference.items.remove(number)
            reference.judge()
            assert rate.passed == reference.passed, f"seed {seed}"
        stopped += rate.passed is not None
    assert 100 < stopped < 300  # both endings were compared
