"""Kills, signals, the lock, and rows or disks that turn on the process."""

import asyncio
import json
import os
import resource
import signal
import sqlite3

import pytest
from project import QUICK, is_alive, nonzero, read_csv, rows, wait_until

HELD = """
def task(row):
    ran(row["id"])
    if int(row["id"]) >= 5:
        hold()
    return row["text"]
"""


def test_five_kills_lose_nothing_and_repeat_only_calls_in_flight(project, server):
    async def reply(call):
        await asyncio.sleep(0.005)
        return f"re: {call.prompt}"

    server.reply = reply
    project.input(rows(3000))
    project.job(server.task(), limits={"concurrency": 16})
    for kill in range(1, 6):
        project.kill_when(lambda kill=kill: len(server.prompts) >= 450 * kill)
        assert len(server.calls) - project.json("status")["counts"]["succeeded"] <= 16 * kill
    summary = project.run()

    assert nonzero(summary["counts"]) == {"succeeded": 3000}
    assert [row["output"] for row in read_csv(summary["files"]["results"])] == [
        f"re: row {n}" for n in range(3000)
    ]
    assert 3000 <= (calls := len(server.calls)) <= 3000 + 5 * 16
    assert sqlite3.connect(summary["files"]["checkpoint"]).execute("PRAGMA integrity_check").fetchall() == [
        ("ok",)
    ]
    assert project.run()["batch"] == summary["batch"]
    assert len(server.calls) == calls


def test_a_second_run_is_refused_while_status_works_and_a_kill_leaves_no_lock(project):
    project.input(rows(20))
    project.code(HELD)
    project.job()
    first = project.start()
    wait_until(lambda: len(project.ran()) == 13)

    for command in (["run", "job.yaml"], ["retry"]):
        assert f"pid {first.pid}" in project.cli(*command, code=75).stderr
    status = project.json("status")
    assert (status["state"], status["counts"]["succeeded"]) == ("running", 5)
    assert project.cli("export").stdout.count("pending") == 15
    first.kill()
    first.wait()
    assert project.json("status")["state"] == "interrupted"
    project.write("go", "")
    os.remove("in.csv")
    assert nonzero(project.json("resume")["counts"]) == {"succeeded": 20}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_calls_land_and_writes_the_files(project, number):
    project.input(rows(50))
    project.code(HELD)
    project.job()
    process = project.start()
    wait_until(lambda: len(project.ran()) == 13)
    process.send_signal(number)
    wait_until(lambda: "Stopping" in process.stderr.readline())
    project.write("go", "")
    summary = json.loads(process.communicate()[0])

    assert process.returncode == 128 + number
    assert (summary["state"], nonzero(summary["counts"])) == ("interrupted", {"succeeded": 13, "pending": 37})
    assert len(read_csv(summary["files"]["results"])) == 50
    project.run()
    assert set(project.ran().values()) == {1}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_second_signal_ends_a_run_whose_calls_never_would(project, kind):
    project.input(rows(50))
    project.code(HELD.replace("def", kind))
    project.job()
    # It has to get through the whole of Python's exit with its threads stuck.
    process = project.start(fork=False)
    wait_until(lambda: "5" in project.ran())
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in process.stderr.readline())
    process.send_signal(signal.SIGINT)

    assert json.loads(process.communicate(timeout=20)[0])["counts"]["succeeded"] == 5
    assert process.returncode == 130


def test_a_row_that_kills_the_process_is_the_only_one_blamed(project):
    project.input(rows(30))
    project.code("""
    def task(row):
        if row["id"] == "9":
            os._exit(7)
        time.sleep(0.01)
        return "ok"
    """)
    project.job()
    project.cli("run", code=7)
    project.cli("run", code=7)
    summary = project.run(code=1)

    assert [(row["_key"], row["_error_type"]) for row in read_csv(summary["files"]["failures"])] == [
        ("9", "Crash")
    ]
    assert nonzero(summary["counts"]) == {"succeeded": 29, "failed": 1}


def test_with_processes_a_timeout_kills_and_a_death_costs_one_row(project):
    project.input(rows(6))
    project.code("""
    def task(row, ctx):
        if row["id"] == "1":
            os.kill(os.getpid(), signal.SIGSEGV)
        if row["id"] == "2":
            ran(os.getpid())
            hold()
        if row["id"] == "3":
            raise KeyError("nope")
        return {"own": ctx.key}
    """)
    project.job({"timeout": 1}, executor="process", retry={"attempts": 1}, limits={"concurrency": 2})
    results = read_csv(project.run(code=1)["files"]["results"])

    assert [row["own"] or row["_error"].split(":")[0] for row in results] == [
        "0",
        "Crash",
        "Timeout",
        "KeyError",
        "4",
        "5",
    ]
    assert [is_alive(pid) for pid in project.ran()] == [False]


def test_workers_die_with_a_killed_parent(project):
    project.input(rows(2))
    project.code("def task(row):\n    ran(os.getpid())\n    hold()")
    project.job(executor="process")
    project.kill_when(lambda: len(project.ran()) == 2)
    wait_until(lambda: not any(map(is_alive, project.ran())))


def test_a_timed_out_command_takes_its_children_with_it(project):
    project.input(rows(1))
    project.job(
        {"command": ["sh", "-c", "sleep 300 & echo $! >> ran.log; wait"], "timeout": 0.5},
        retry={"attempts": 1},
    )
    assert project.run(code=1)["errors"][0]["type"] == "Timeout"
    assert len(project.ran()) == 1
    wait_until(lambda: not any(map(is_alive, project.ran())))


def test_a_stuck_thread_is_never_doubled_and_never_holds_up_the_exit(project):
    project.input(rows(8))
    project.code(HELD.replace(">= 5", "== 5"))
    project.job({"timeout": 0.3}, retry=QUICK)
    assert nonzero(project.run(code=1)["counts"]) == {"succeeded": 7, "failed": 1}
    assert project.ran()["5"] == 1


def test_the_run_stops_when_every_thread_is_stuck(project):
    project.input(rows(40))
    project.code(HELD)
    project.job({"timeout": 0.3}, limits={"concurrency": 2})
    summary = project.run(code=3)
    assert summary["stop_reason"] == "stuck_threads"
    assert "executor: process" in summary["stop_message"]
    assert project.ran().total() == 7


def test_a_full_disk_stops_the_run_and_the_next_one_finishes(project):
    project.input(rows(300))
    project.code("def task(row):\n    ran(row['id'])\n    return row['id'] * 5000")
    project.job()
    small_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))  # noqa: E731
    assert project.run(code=3, preexec_fn=small_disk)["stop_reason"] == "write_failed"
    assert nonzero(project.run()["counts"]) == {"succeeded": 300}
    assert project.ran().total() <= 308


def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone(project):
    project.input(rows(2))
    project.job({"command": "true"})
    path = project.run()["files"]["checkpoint"]
    db = sqlite3.connect(path)
    db.execute("PRAGMA user_version = 99")
    db.close()
    assert "newer batchrun" in project.cli("run", code=2).stderr
    damaged = project.write(path, b"not a database" * 500)
    assert "damaged" in project.cli("run", code=2).stderr
    assert damaged.read_bytes() == b"not a database" * 500
