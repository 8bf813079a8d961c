"""A checkpoint that a release has written opens, whole, in every later one."""

import functools
import json
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from batch_server import BatchServer
from project import nonzero, read_csv
from protocols import use

import batchrun

FIXTURES = Path(__file__).parent / "fixtures"


def test_format_1_goes_on_where_it_left_off(project):
    shutil.copytree(FIXTURES / "format-1", project.folder, dirs_exist_ok=True)
    (project.folder / "state/job").mkdir(parents=True)
    shutil.move("checkpoint.db", "state/job")
    before = project.json("status", "--state", "state")
    assert "ValueError: broken" in project.cli("show", "b", "--state", "state").stdout

    project.write("ready", "")
    assert project.run("--state", "state", code=1)["batch"] == before["batch"]
    results = read_csv(project.json("retry", "--state", "state", code=1)["files"]["results"])
    assert [(row["output"], row["_error"].partition(":")[0]) for row in results] == [
        ("FINE", ""),
        ("", "ValueError"),
        ("", "InDoubt"),
        ("LATE", ""),
        ("FINE TOO", ""),
    ]
    assert (project.folder / "sent.log").read_text() == "fine too\n"


@pytest.fixture
def night(project):
    """The state in fixtures/format-1-night, and the server that it was made with."""
    shutil.copytree(FIXTURES / "format-1-night", project.folder, dirs_exist_ok=True)
    project.write("healthy", "")
    with closing(BatchServer()) as server:
        saved = json.loads(Path("provider.json").read_text())
        server.batches, server.files = saved["batches"], {k: v.encode() for k, v in saved["files"].items()}
        server.reply = lambda call: (
            "refunded" if call.results else use("refund", order=call.prompt.partition(":")[0])
        )
        with closing(sqlite3.connect("state/labels/checkpoint.db")) as db, db:
            db.execute("UPDATE submissions SET address = ?", (f"{server.url}/chat/completions",))
        yield server


def run(project, server, job, *flags, code=0):
    address = ("--base-url", server.url) if job != "charge" else ()
    return project.json("run", f"{job}.yaml", "--state", "state", *address, *flags, code=code)


def payments():
    return [tuple(line.split()) for line in Path("paid.log").read_text().splitlines()]


def change_every_row(project, **cells):
    project.input([row | cells for row in read_csv("rows.csv")], "rows.csv")


def dump(job):
    with closing(sqlite3.connect(f"state/{job}/checkpoint.db")) as db:
        return [db.execute("PRAGMA user_version").fetchone(), *db.iterdump()]


def test_readers_read_format_1_and_leave_it_as_it_is(project, night):
    before = dump("agent")
    summary = project.json("status", "agent", "--state", "state")
    assert (nonzero(summary["counts"]), summary["model"]) == (
        {"succeeded": 2, "failed": 1, "pending": 2},
        "m",
    )
    assert len(project.json("list", "--state", "state")) == 5
    assert "not seen to end" in project.cli("show", "doubt", "agent", "--state", "state").stdout
    assert project.json("diff", "agent", "--state", "state")["counts"]["added"] == 0
    assert run(project, night, "agent", "--dry-run")["rows"]["unfinished"] == 2
    assert dump("agent") == before


def test_an_agents_night_finishes_with_no_extra_call_and_its_actions_hold_through_an_edit(project, night):
    before = payments()
    assert nonzero(run(project, night, "agent", code=1)["counts"]) == {"succeeded": 4, "failed": 1}
    assert [(call.prompt[:4], len(call.results)) for call in night.calls] == [
        ("half", 1),
        ("new:", 0),
        ("new:", 1),
    ]

    change_every_row(project, text="Where is my refund?", status="open")
    (failure,) = read_csv(run(project, night, "agent", code=1)["files"]["failures"])
    assert (failure["_key"], failure["_error_type"]) == ("doubt", "InDoubt")
    project.cli("retry", "agent", "--key", "doubt", "--state", "state")
    (new, _), again = payments()[len(before) :]
    assert (new, again) == ("new", next(paid for paid in before if paid[0] == "doubt"))


def test_the_idempotency_keys_that_were_given_out_stay(project, night):
    before = payments()
    change_every_row(project, text="edited")
    run(project, night, "charge")
    assert sorted(payments()[len(before) :]) == sorted(
        paid for paid in before if paid[0].startswith("charge")
    )


@pytest.mark.parametrize(
    ("job", "output"), [("labels", "re: Label new"), ("steps", "RE: SECOND RE: FIRST NEW")]
)
@pytest.mark.parametrize("finishes_first", [True, False])
def test_answers_and_submitted_rows_are_not_paid_for_again(project, night, job, output, finishes_first):
    if finishes_first:
        assert run(project, night, job)["counts"]["succeeded"] == 5
    change_every_row(project, added="x")
    if job == "steps":
        assert run(project, night, job, "--dry-run")["calls"]["replayed"] == 10
    assert read_csv(run(project, night, job)["files"]["results"])[-1]["output"] == output
    assert (night.calls, night.submitted) == ([], {})


def test_an_edited_helper_is_seen_once_the_job_has_run_in_the_new_format(project, night):
    run(project, night, "steps")
    project.write("till.py", "# edited\n")
    assert (
        "till.py"
        in project.cli("run", "steps.yaml", "--state", "state", "--base-url", night.url, code=2).stderr
    )


def test_an_upgraded_checkpoint_has_the_schema_of_a_new_one(project, night):
    run(project, night, "agent", code=1)
    batchrun.run(len, [{"a": 1}], state="state")
    schemas = [
        sorted(line for line in dump(job)[1:] if line.startswith("CREATE")) for job in ("agent", "len")
    ]
    assert schemas[0] == schemas[1]


KILLED_AT_THE_LAST_MOMENT = """
import os, signal
from batchrun.checkpoint import migration
from batchrun.cli import main
upgrade = migration.from_format_1

def upgrade_and_die(db, job_name):
    db.execute("PRAGMA cache_size = 1")  # so that the changes reach the log
    upgrade(db, job_name)
    os.kill(os.getpid(), signal.SIGKILL)

migration.from_format_1 = upgrade_and_die
main()
"""


def test_a_kill_or_a_full_disk_leaves_format_1_whole(project, night):
    before, words = dump("agent"), ["run", "agent.yaml", "--state", "state", "--base-url", night.url]
    assert subprocess.run([sys.executable, "-c", KILLED_AT_THE_LAST_MOMENT, *words]).returncode == -9
    assert dump("agent") == before
    small_disk = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert "Make room" in project.cli(*words, code=3, preexec_fn=small_disk).stderr
    assert (dump("agent"), night.calls) == (before, [])
    assert run(project, night, "agent", code=1)["counts"]["succeeded"] == 4
