"""No process outlives its run, and no row starts or is confirmed while an earlier copy of it is alive."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from project import BATCHRUN, QUICK, nonzero, read_csv, rows, wait_until

import batchrun
from batchrun import marks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

# It stands for a payment under way: it says that it is alive, and never ends by itself.
LINGER = 'echo $$ >> "${1:-pids}"; exec sleep 300'
HIDING = [
    "sh linger.sh &",
    "(nohup sh linger.sh >/dev/null 2>&1 &)",
    "(setsid sh linger.sh &)",
    "(env -i sh linger.sh &)",
    "(env -i setsid sh linger.sh <&- >&- 2>&- &)",
    "(setsid sh -c 'echo $$ >> pids; kill -STOP $$' &)",
]
HIDE = "\n".join(HIDING) + "\n"
ALL_HIDDEN = f'until [ "$(cat pids | wc -l)" -ge {len(HIDING)} ]; do sleep 0.01; done\n'
# The first attempt hides its processes and stays; later ones are done at once.
ACT = f"echo acted >> ran.log; [ -e pids ] && exit\ntouch pids\n{HIDE}exec env -i sh linger.sh"
CONFIRM = """
import contextlib, subprocess

def confirm(row):
    ran("confirmed")
    for pid in open("pids").read().split():
        with contextlib.suppress(OSError):
            if ") Z " not in open(f"/proc/{pid}/stat").read():
                ran("overlap")
    return False
"""
ACTION = {"idempotent": False, "confirm": "tasks.py:confirm"}


def stat_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None


def is_alive(pid):
    return bool((stat := stat_of(pid)) and stat[0] not in "ZX")


def pids(name="pids"):
    return [int(pid) for pid in Path(name).read_text().split()] if Path(name).exists() else []


def alive(name="pids"):
    return list(filter(is_alive, pids(name)))


def kill_with_helpers(process):
    """As a kill by name might. It is stopped first, so that it cannot react to their deaths."""
    process.send_signal(signal.SIGSTOP)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if (stat := stat_of(pid)) and int(stat[1]) == process.pid and int(pid) not in pids():
            os.kill(int(pid), signal.SIGKILL)
    process.kill()
    process.wait()


@pytest.fixture(autouse=True)
def scripts(project):
    project.input(rows(1))
    project.write("linger.sh", LINGER)
    project.write("act.sh", ACT)
    yield
    for pid in alive() + alive("others"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/cwd") == str(project.folder):
                os.kill(pid, signal.SIGKILL)


def start_acting(project, *arguments):
    process = project.start(*arguments)
    wait_until(lambda: len(alive()) == len(HIDING) + 1)
    return process


ACTORS = {
    "command": ({"command": "sh act.sh"}, "thread", ""),
    "subprocess": ({}, "thread", "subprocess.run(['sh', 'act.sh'], env={'PATH': os.defpath})"),
    "system": ({}, "thread", "os.system('sh act.sh')"),
    "worker": ({}, "process", "subprocess.run(['sh', 'act.sh'], start_new_session=True)"),
}


def set_up(project, actor, **task):
    kind, executor, line = ACTORS[actor]
    project.code(f"{CONFIRM}\ndef task(row):\n    {line}\n    return 'ok'")
    project.job(kind | task, executor=executor, retry=QUICK)


@pytest.mark.parametrize(("actor", "command"), [*((actor, "run") for actor in ACTORS), ("command", "try")])
def test_everything_dies_with_a_killed_run(project, actor, command):
    set_up(project, actor)
    start_acting(project, command, "job.yaml").kill()
    wait_until(lambda: not alive(), 20)


@pytest.mark.parametrize("actor", ["command", "subprocess", "worker"])
def test_the_next_run_ends_what_a_kill_of_the_helpers_left_before_it_confirms(project, actor):
    set_up(project, actor, **ACTION)
    kill_with_helpers(start_acting(project))
    assert alive()
    assert project.json("status")["state"] == "interrupted"

    assert project.run()["state"] == "complete"
    assert project.ran() == {"acted": 2, "confirmed": 1}


@pytest.mark.parametrize("actor", ["command", "worker"])
def test_a_call_that_timed_out_is_wholly_dead_before_it_is_confirmed(project, actor):
    set_up(project, actor, timeout=1, **ACTION)
    project.run()
    assert pids() and project.ran()["confirmed"] and not project.ran()["overlap"]


@pytest.mark.parametrize(
    ("actor", "ending"), [("command", "kill -9 $$"), ("command", "exit 75"), ("worker", "kill -9 $PPID")]
)
def test_what_a_failed_call_started_is_dead_before_the_next_attempt(project, actor, ending):
    set_up(project, actor)
    look = (
        "for pid in $(cat pids); do ps -o stat= -p $pid | grep -v Z >> ran.log; done; echo again >> ran.log"
    )
    project.write("act.sh", f"[ -e pids ] && {{ {look}; exit; }}\ntouch pids\n{HIDE}{ALL_HIDDEN}{ending}")
    project.run("--set", 'errors=[{"when": "Crash", "attempts": 2}]')
    assert project.ran() == {"again": 1}


def test_an_async_call_that_timed_out_is_not_confirmed_while_its_program_runs(project):
    project.code(
        CONFIRM
        + """
async def task(row):
    if not os.path.exists("pids"):
        program = await asyncio.create_subprocess_exec("sh", "-c", "echo $$ >> pids; read x", stdin=-1)
        try:
            await asyncio.Future()
        finally:
            asyncio.get_running_loop().call_later(0.5, program.stdin.close)
    return "ok"
"""
    )
    project.job({"timeout": 0.5, **ACTION}, retry=QUICK)
    project.run()
    assert project.ran() == {"confirmed": 1}


def test_a_process_that_keeps_forking_and_exiting_is_caught(project):
    # Its lock is free only once every copy of it is gone.
    hop = "[ -e stop ] || { echo hop >> ran.log; setsid sh hop.sh & }"
    project.write("hop.sh", hop)
    project.job({"command": ["sh", "-c", "flock held sh hop.sh; exec sh linger.sh"]})
    try:
        project.kill_when(lambda: project.ran()["hop"] > 20)
        assert subprocess.run(["flock", "-w", "20", "held", "true"]).returncode == 0
    finally:
        project.write("stop", "")


def test_a_second_signal_leaves_nothing(project):
    set_up(project, "subprocess")
    process = start_acting(project)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in process.stderr.readline())
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert not alive()


@pytest.mark.parametrize("redirection", [">/dev/null", ""])
def test_a_command_with_a_background_child_succeeds_once_and_the_child_ends_with_the_run(
    project, redirection
):
    script = f"echo once >> ran.log; sleep 300 {redirection} & echo $! >> pids; seq 20000"
    project.job({"command": ["sh", "-c", script], "timeout": 10}, retry=QUICK)
    (result,) = read_csv(project.run()["files"]["results"])

    assert result["output"].split() == [str(number) for number in range(1, 20001)]
    assert project.ran() == {"once": 1}
    assert pids() and not alive()


def test_a_large_row_reaches_a_command_and_output_through_a_filter_is_whole(project):
    command = ["bash", "-c", "exec > >(tr a b); cat"]
    batch = batchrun.run({"task": {"command": command}}, [{"x": "a" * 1_000_000}])
    assert Path(batch.summary["files"]["results"]).read_text().count("b" * 1_000_000) == 1


def test_an_mcp_server_that_ignores_its_stdin_dies_with_the_run(project, server):
    project.job(server.task(tools=[{"mcp": ["sh", "act.sh"]}]))
    start_acting(project).kill()
    wait_until(lambda: not alive(), 20)


def test_a_nested_run_works_and_its_commands_die_with_the_outer_one(project):
    inner = [BATCHRUN, "run", "in.csv", "--state", "inner", "--command"]
    project.write("both.sh", f"{' '.join(inner)} true && exec {' '.join(inner)} 'sh act.sh' --redo")
    project.job({"command": "sh both.sh"})
    start_acting(project).kill()
    wait_until(lambda: not alive(), 20)


def test_what_notify_starts_is_left_alone_even_by_the_run_that_it_starts(project):
    project.write(
        "notify.sh",
        "[ -e others ] && exit; sleep 300 >/dev/null 2>&1 & echo $! > others\n"
        f"touch fixed; {BATCHRUN} retry && echo retried >> ran.log",
    )
    project.write("act.sh", "[ -e fixed ] || exit 1; sleep 300 >/dev/null & echo $! > pids")
    project.job({"command": "sh act.sh"}, notify="sh notify.sh")
    project.run(code=1)
    assert project.ran() == {"retried": 1}
    assert alive("others") and not alive()


def test_a_copy_of_the_state_leaves_the_originals_run_alone_but_resolve_does_not(project):
    set_up(project, "command")
    process = start_acting(project)
    shutil.copytree("batches", "copy", symlinks=True)
    project.run("--state", "copy")
    assert len(alive()) == len(HIDING) + 1

    kill_with_helpers(process)
    subprocess.run([BATCHRUN, "resolve", "0", "--skip"], capture_output=True)
    assert not alive()


def test_a_leftover_that_cannot_be_ended_is_named_and_nothing_runs(project, monkeypatch):
    project.write("act.sh", f"echo acted >> ran.log; [ -e pids ] || {{ {LINGER}; }}")
    project.job({"command": "sh act.sh"})
    process = project.start()
    wait_until(alive)
    kill_with_helpers(process)

    def as_if_another_users(pid, number):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(batchrun.JobLocked, match=f"kill -9 {pids()[0]}"):
        patch.setattr(os, "kill", as_if_another_users)
        patch.setattr(marks, "ENDING_TIME", 0.1)
        batchrun.run("job.yaml")
    assert project.ran() == {"acted": 1}
    assert nonzero(batchrun.run("job.yaml").summary["counts"]) == {"succeeded": 1}


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_library_run_ends_its_own_programs_and_no_others(project, monkeypatch, has_proc):
    monkeypatch.setattr(marks, "HAS_PROC", has_proc)
    began, started = threading.Barrier(3, timeout=60), {}
    host_has_started, go = threading.Event(), threading.Event()

    def task(row):
        started[row["id"]] = subprocess.Popen(["sleep", "300"], env={"PATH": os.defpath})
        began.wait()
        go.wait()
        return "ok"

    def brief(row):
        started["brief"] = subprocess.Popen(["sleep", "300"])
        began.wait()
        host_has_started.wait()
        return "ok"

    runs = [
        threading.Thread(target=batchrun.run, args=[function, [{"id": name}]], kwargs={"state": name})
        for name, function in (("other", task), ("brief", brief))
    ]
    try:
        for run in runs:
            run.start()
        began.wait()
        started["host"] = subprocess.Popen(["sleep", "300"])
        host_has_started.set()
        runs[1].join()
        assert [name for name, program in started.items() if program.poll() is not None] == ["brief"]
        go.set()
        runs[0].join()
        assert [name for name, program in started.items() if program.poll() is None] == ["host"]
    finally:
        host_has_started.set()
        go.set()
        for program in started.values():
            program.kill()
            program.wait()


def test_a_thread_that_may_yet_act_holds_off_the_next_run_and_starts_no_program(project, monkeypatch):
    monkeypatch.setattr(marks, "ENDING_TIME", 0.3)
    project.code("""
    import subprocess

    def task(row):
        ran("acted")
        if not os.path.exists("began"):
            open("began", "w").close()
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGTERM)
            hold()
            subprocess.run(["touch", "late"])
        return "ok"

    def confirm(row):
        ran("confirmed")
        return False
    """)
    project.job(ACTION)
    try:
        with pytest.raises(batchrun.Interrupted):
            batchrun.run("job.yaml")
        with pytest.raises(batchrun.JobLocked, match=f"thread of pid {os.getpid()}"):
            batchrun.run("job.yaml")
    finally:
        project.write("go", "")
    project.run()
    assert project.ran() == {"acted": 2, "confirmed": 1}
    assert not os.path.exists("late")
