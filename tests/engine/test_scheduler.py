"""The scheduler and the attempt loop, with the real defaults, on a simulated clock."""

import asyncio
import itertools
from collections import Counter

import pytest
from project import nonzero, read_json_lines, rows
from simulated_loop import SimulatedLoop

import batchrun

NO_JITTER = {"jitter": 0}


@pytest.fixture(autouse=True)
def simulated_clock(project, monkeypatch):
    monkeypatch.setattr("batchrun.engine.driver.AwakeLoop", SimulatedLoop)


class Service:
    """Notes when each call began. `answer` gets the row's number and the time, and may raise."""

    def __init__(self, answer=lambda number, now: "ok", seconds=1.0):
        self.answer, self.seconds, self.calls, self.busy, self.peak = answer, seconds, [], 0, 0

    async def call(self, row):
        now = asyncio.get_running_loop().time()
        self.calls.append((int(row["id"]), now))
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        try:
            await asyncio.sleep(self.seconds)
            return self.answer(int(row["id"]), now)
        finally:
            self.busy -= 1

    def times(self, number=None):
        return [pytest.approx(now, abs=0.06) for row, now in self.calls if number in (None, row)]


def run(task, count, **settings):
    job = {"name": "job", "task": task if isinstance(task, dict) else {"python": task.call}}
    return batchrun.run(job, rows(count), key="id", keep=True, **settings)


def down_between(start, end):
    def answer(number, now):
        if start <= now < end:
            raise ConnectionResetError
        return "ok"

    return answer


def test_every_slot_is_kept_busy_and_no_more():
    service = Service(seconds=10)
    assert nonzero(run(service, 40, concurrency=4).counts) == {"succeeded": 40}
    assert service.times() == [10 * (number // 4) for number in range(40)] and service.peak == 4


def test_a_row_that_waits_to_retry_holds_no_slot_and_goes_before_new_rows():
    def answer(number, now):
        if number == 0:
            raise batchrun.TransientError
        return "ok"

    service = Service(answer)
    batch = run(service, 20, concurrency=1, retry={"wait": 2.5, **NO_JITTER})
    assert nonzero(batch.counts) == {"succeeded": 19, "failed": 1}
    # Each wait, of 2.5 s and then 5 s, ends while another row has the slot.
    assert service.times(0) == [0, 4, 10] and service.times()[-1] == 21


def test_a_call_is_cut_off_at_its_timeout_and_the_deadline_ends_the_retries():
    service = Service(seconds=10_000)
    task = {"python": service.call, "timeout": "1m"}
    batch = run(task, 1, retry={"attempts": 9, "wait": 10, "deadline": 150, **NO_JITTER})
    assert service.times() == [0, pytest.approx(70, abs=0.2)]
    assert [error["type"] for error in batch.summary["errors"]] == ["Timeout"]


def test_an_outage_of_minutes_fails_no_row_uses_no_attempt_and_takes_few_calls():
    service = Service(down_between(5, 245))
    assert nonzero(run(service, 200).counts) == {"succeeded": 200}
    assert sum(1 for _, now in service.calls if 5 <= now < 245) < 70
    assert max(now for _, now in service.calls) < 245 + 15 + 30


def test_a_longer_outage_stops_the_run_and_leaves_the_rows_pending():
    service = Service(down_between(4.5, 1e9))
    batch = run(service, 200)
    assert (batch.summary["stop_reason"], nonzero(batch.counts)) == (
        "outage",
        {"succeeded": 40, "pending": 160},
    )
    assert 290 < service.calls[-1][1] < 320


def test_in_an_outage_rows_take_the_fallback_and_afterwards_the_task_again():
    service, backup = Service(down_between(0, 30)), Service()
    batch = run(service, 600, fallback=[{"python": backup.call}])
    assert batch.counts["failed"] == 0 and batch.summary["fallbacks"] == len(backup.calls) > 100
    assert max(now for _, now in backup.calls) < 50 < service.calls[-1][1]


def test_max_runtime_starts_nothing_more_and_lets_calls_in_flight_finish():
    service = Service(seconds=25)
    batch = run(service, 100, concurrency=2, limits={"max_runtime": "1m"})
    assert (batch.summary["stop_reason"], nonzero(batch.counts)) == (
        "max_runtime",
        {"succeeded": 6, "pending": 94},
    )


@pytest.mark.parametrize("in_steps", [False, True])
def test_rpm_spaces_the_rows_of_a_function_and_of_a_sequence_alike(in_steps):
    service = Service(seconds=0.1)
    steps = {"steps": [{"name": "first", "python": service.call}, {"name": "last", "python": Service().call}]}
    run(steps if in_steps else service, 10, limits={"rpm": 30})
    gaps = [later - earlier for (_, earlier), (_, later) in itertools.pairwise(service.calls)]
    assert len(gaps) == 9 and all(2 <= gap < 2.1 for gap in gaps)


def test_rpm_spaces_a_sequence_of_functions_whose_fallback_is_a_model(server):
    service = Service(seconds=0.1)
    run(
        {"steps": [{"name": "only", "python": service.call}]}, 3, limits={"rpm": 30}, fallback=[server.task()]
    )
    assert [int(now) for _, now in service.calls] == [0, 2, 4]


def test_a_sequences_timeout_does_not_count_its_steps_waits():
    calls = Counter()

    async def flaky(row):
        calls[row["id"]] += 1
        if calls[row["id"]] < 3:
            raise batchrun.TransientError
        return "ok"

    task = {"timeout": 5, "steps": [{"name": "only", "python": flaky, "retry": {"wait": 20}}]}
    assert nonzero(run(task, 3).counts) == {"retried": 3} and set(calls.values()) == {3}


def test_each_decision_is_in_the_log():
    def answer(number, now):
        raise [batchrun.TransientError, batchrun.Skip, ValueError][number]

    run(
        Service(answer),
        3,
        concurrency=1,
        retry={"attempts": 2, "wait": 0},
        log="log",
        stop={"max_failures": 9},
    )
    assert Counter(event["decision"] for event in read_json_lines("log")) == dict.fromkeys(
        ["retry", "fall back", "skip", "fail"], 1
    )
