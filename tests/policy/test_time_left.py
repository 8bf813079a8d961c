"""The time left, second by second, for runs whose rows take known times."""

import heapq

import pytest

from batchrun.policy.time_left import TimeLeft


def estimates(lengths, slots, gap=0):
    """By second. `gap` is the least time between two starts."""
    free, spans = [0] * slots, []
    for number, length in enumerate(lengths):
        start = max(heapq.heappop(free), number * gap)
        spans.append((start, start + length))
        heapq.heappush(free, start + length)
    time_left, found = TimeLeft(0), []
    for now in range(int(max(free))):
        took = [end - start for start, end in spans if end <= now]
        ages = [now - start for start, end in spans if start <= now < end]
        usual = sum(took) / max(len(took), 1)
        found.append(time_left.estimate(now, len(took), len(spans) - len(took), usual, ages))
    return found


@pytest.mark.parametrize(("length", "slots", "gap"), [(1, 2, 0), (60, 8, 0), (1, 8, 20)])
def test_a_steady_run_has_a_time_left_that_is_near_the_truth(length, slots, gap):
    found = estimates([length] * 80, slots, gap)
    for now in range(len(found) // 4, len(found)):
        assert found[now].seconds_left == pytest.approx(len(found) - now, rel=0.3, abs=length + 2 * gap)


def test_it_is_unknown_until_a_row_has_ended_and_under_a_row_that_hangs():
    found = estimates([200, *[1] * 70], 8)
    assert found[0].seconds_left is None and found[2].seconds_left
    assert {(each.seconds_left, each.slow_rows) for each in found[10:]} == {(None, 1)}


def test_a_slow_row_does_not_hide_the_time_left_of_a_long_run():
    assert estimates([100, *[1] * 400], 2)[50].seconds_left == pytest.approx(350, rel=0.1)


def test_it_is_unknown_when_every_slot_hangs_with_many_rows_to_go():
    found = estimates([*[1] * 20, 60, 60, *[1] * 400], 2)
    assert {(each.rate, each.seconds_left) for each in found[15:70]} == {(0, None)}


def test_the_last_row_takes_its_whole_time_though_slots_are_free():
    assert estimates([100] * 9, 8)[110].seconds_left == 90


def test_the_rate_forgets_a_quick_start():
    assert estimates([*[0.01] * 500, *[1] * 100], 1)[50].rate == 1
