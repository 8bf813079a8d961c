"""A machine that turns on the run: its disks, streams and clock, and a damaged checkpoint."""

import asyncio
import ctypes
import fcntl
import json
import os
import resource
import signal
import sqlite3
import subprocess
import termios
from pathlib import Path

import pytest
from project import BATCHRUN, nonzero, read_csv, rows, wait_until

import batchrun
from batchrun.checkpoint import folder
from batchrun.errors import UsageError

ECHO = "def task(row):\n    ran(row['id'])\n    return row['text']"
# It prints before and after the reader has gone.
CHATTY = """
def task(row):
    ran(row["id"])
    hold()
    print("out", flush=True)
    print("err", file=sys.stderr)
    return "ok"
"""
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def set_up(project, records, code=ECHO, **settings):
    project.input(records)
    project.code(code)
    project.job(**settings)


def finished(project, records):
    """Returns the checkpoint. Through the library, which spares the start of a process."""
    set_up(project, records)
    return batchrun.run("job.yaml").files["checkpoint"]


def files_up_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def as_an_ordinary_user():
    """Root obeys a file's mode once it has given up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        drop_from_bounding_set, dac_override = 24, 1
        assert ctypes.CDLL(None).prctl(drop_from_bounding_set, dac_override, 0, 0, 0) == 0


def with_startup_code(project, code):
    project.write("site/sitecustomize.py", code)
    return os.environ | {"PYTHONPATH": str(project.folder / "site")}


def test_no_room_for_the_input_runs_nothing_and_the_next_run_finishes(project):
    set_up(project, [{"id": str(n), "text": f"{n}" * 100_000} for n in range(10)])
    # The first is too little for the input's copy, the second for its rows in the checkpoint.
    for size, place in ((500_000, "TMPDIR"), (1_020_000, "checkpoint.db")):
        done = project.cli("run", "--json", code=3, preexec_fn=files_up_to(size))
        assert place in done.stderr and "Make room" in done.stderr
        assert json.loads(done.stdout)["stop_reason"] == "write_failed"
    assert not project.ran()
    batch = batchrun.run("job.yaml")
    assert nonzero(batch.counts) == {"succeeded": 10}
    assert json.loads(done.stdout).keys() == batch.summary.keys()


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_no_room_for_an_export_leaves_the_old_file(project, name):
    finished(project, [{"id": str(n), "text": os.urandom(5_000).hex()} for n in range(20)])
    old = project.write(f"exports/{name}", "old")
    said = project.cli("export", "-o", old, code=3, preexec_fn=files_up_to(50_000)).stderr
    assert said.count("\n") == 1 and f"{name} cannot be written" in said
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


def test_a_results_file_that_cannot_be_replaced_costs_no_call(project):
    set_up(project, rows(4))
    results = batchrun.run("job.yaml", limit=1).files["results"]
    results.unlink()
    (results / "in the way").mkdir(parents=True)
    summary = project.run(code=3)
    assert summary["stop_reason"] == "write_failed" and str(results) in summary["stop_message"]
    results.rename("aside")
    assert batchrun.run("job.yaml").state == "complete"
    assert [row["_status"] for row in read_csv(results)] == ["succeeded"] * 4
    assert project.ran().total() == 4


@needs_dev_full
def test_a_task_that_finds_the_disk_full_stops_the_run_and_fails_no_row(project):
    set_up(project, rows(30), "def task(row):\n    open('/dev/full', 'wb', 0).write(b'x')")
    summary = project.run(code=3)
    assert nonzero(summary["counts"]) == {"pending": 30} and "No space left" in summary["stop_message"]


def test_read_only_state_refuses_a_run_and_can_still_be_read(project):
    home = finished(project, rows(2)).parent
    for path in (home, *home.iterdir()):
        path.chmod(0o500 if path.is_dir() else 0o400)
    try:
        assert "--state" in project.cli("run", code=2, preexec_fn=as_an_ordinary_user).stderr
        assert project.cli("export", preexec_fn=as_an_ordinary_user).stdout.count("succeeded") == 2
    finally:
        for path in (home, *home.iterdir()):
            path.chmod(0o700)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_closed_pipes_fail_no_row_and_keep_the_exit_code(project, executor):
    set_up(project, rows(20), CHATTY, executor=executor, limits={"concurrency": 2})
    # A real exit flushes the streams, and a failure there would change the exit code.
    process = project.start(fork=False)
    process.stdout.close()
    process.stderr.close()
    project.write("go", "")
    assert process.wait() == 0
    assert nonzero(batchrun.load().counts) == {"succeeded": 20}


def test_streams_that_were_never_open_are_no_obstacle(project):
    set_up(project, rows(2), CHATTY)
    project.write("go", "")
    project.cli("run", "-o", "-", preexec_fn=lambda: os.closerange(0, 3))
    assert nonzero(batchrun.load().counts) == {"succeeded": 2}


@needs_dev_full
def test_data_that_stdout_cannot_take_is_an_error_unless_its_reader_has_left(project):
    finished(project, rows(2))
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as unread, open("/dev/full", "w") as full:
        left, lost = (
            subprocess.run([BATCHRUN, "export"], stdout=out, stderr=subprocess.PIPE, text=True)
            for out in (unread, full)
        )
    assert (left.returncode, left.stderr) == (0, "")
    assert lost.returncode == 3 and lost.stderr.startswith("Error: Standard output cannot be written")


@pytest.mark.parametrize("nohup", [False, True])
def test_a_lost_terminal_lets_calls_land_or_under_nohup_goes_unnoticed(project, nohup):
    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)

    set_up(project, rows(20), CHATTY.replace("hold()", "hold()\n    time.sleep(0.25)"))
    window, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen([BATCHRUN, "run"], start_new_session=True, preexec_fn=take_terminal, **streams)
    try:
        os.close(terminal)
        wait_until(lambda: len(project.ran()) == 8)
        os.close(window)
        project.write("go", "")
        # A shell passes the hang-up on.
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == (0 if nohup else 129)
    finally:
        process.kill()
    counts = batchrun.load().counts
    assert counts["succeeded"] == project.ran().total() == 20 - counts["pending"]


@pytest.mark.parametrize("jump", [10**8, -(10**8)])
def test_a_jump_of_the_clock_moves_no_deadline_and_no_batch(project, jump):
    code = """
    def task(row, ctx):
        ran(row["id"])
        if row["id"] == "3" and ctx.attempt == 1:
            time.jump()
            time.sleep(0.1)
            raise batchrun.TransientError
        return "ok"
    """
    set_up(project, rows(2), code, retry={"wait": 0.01}, limits={"max_runtime": "1h"})
    batchrun.run("job.yaml")
    project.input(rows(20))
    clock = (
        f"import time\nreal = time.time\ndef jump(): time.time = lambda: real() + {jump}\ntime.jump = jump\n"
    )
    summary = project.run(env=with_startup_code(project, clock))
    assert (nonzero(summary["counts"]), project.ran().total()) == ({"succeeded": 19, "retried": 1}, 21)
    project.cli("report")
    project.input(rows(21))
    assert batchrun.run("job.yaml").id == batchrun.load().id != summary["batch"]


@pytest.mark.parametrize("kind", ["model", "command"])
def test_more_concurrency_than_open_files_fails_no_row(project, server, kind):
    server.reply = lambda call: asyncio.sleep(0.1, "ok")
    project.input(rows(150))
    project.job(server.task() if kind == "model" else {"command": "sleep 0.1"}, limits={"concurrency": 500})
    few = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))  # noqa: E731
    done = project.cli("run", "--json", preexec_fn=few)
    assert nonzero(json.loads(done.stdout)["counts"]) == {"succeeded": 150}
    assert "ulimit -n" in done.stderr


def overwritten(content, start, end):
    return content[:start] + b"\xa5" * (end - start) + content[end:]


DAMAGE = {
    "header": lambda content: overwritten(content, 0, 100),
    "middle": lambda content: overwritten(content, len(content) // 2 - 20_000, len(content) // 2 + 20_000),
    "cut short": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_left_as_it_is_and_nothing_runs(project, damage):
    path = finished(project, [{"id": str(n), "text": f"{n}" * 100} for n in range(500)])
    content = DAMAGE[damage](path.read_bytes())
    path.write_bytes(content)
    project.input(rows(2))
    for command in ("run", "export"):
        assert "is damaged" in project.cli(command, code=2).stderr
    assert (path.read_bytes(), project.ran().total()) == (content, 500)


@pytest.mark.parametrize("junk", [b"\xa5\xa5\xa5\xa5\xa5\xa5", b"{{{{{{"])
def test_damage_inside_a_value_is_called_damage(project, junk):
    path = finished(project, rows(2))
    path.write_bytes(path.read_bytes().replace(b'row 1"', junk))
    with pytest.raises(UsageError, match="is damaged"):
        batchrun.load().export("out.csv")


def test_a_newer_checkpoint_is_not_read_or_changed(project):
    path = finished(project, rows(2))
    db = sqlite3.connect(path)
    db.execute("PRAGMA user_version = 99")
    db.close()
    content = path.read_bytes()
    for command in ("status", "prune"):
        assert "newer batchrun" in project.cli(command, code=2).stderr
    assert path.read_bytes() == content


def test_state_on_a_network_file_system_is_refused_and_a_disk_below_it_is_not(project, monkeypatch):
    set_up(project, rows(2))
    shared = project.folder.resolve() / "our team"
    escaped = str(shared).replace(" ", r"\040")
    table = f"/dev/a / ext4 rw 0 0\nnas:/ {escaped} nfs4 rw 0 0\n/dev/b {escaped}/disk ext4 rw 0 0\n"
    mounts = project.write("mounts", table)
    code = f"from batchrun.checkpoint import folder\nfolder.MOUNTS = folder.Path({str(mounts)!r})"
    said = project.cli("run", "--state", shared, code=2, env=with_startup_code(project, code)).stderr
    assert "network file system (nfs4)" in said and "--state" in said
    assert not shared.exists()
    monkeypatch.setattr(folder, "MOUNTS", Path(mounts))
    assert batchrun.run("job.yaml", state=shared / "disk/state").state == "complete"
