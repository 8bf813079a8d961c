"""A job on a schedule."""

import asyncio
import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from model_server import error
from project import BATCHRUN, QUICK, nonzero, read_csv, rows, wait_until

import batchrun


def query(project, statement, job="job"):
    with closing(sqlite3.connect(project.folder / "batches" / job / "checkpoint.db")) as db, db:
        return db.execute(statement).fetchall()


def backdate(project, days, job="job"):
    query(
        project,
        f"UPDATE batches SET created_at = created_at - {days} * 86400, used_at = used_at - {days} * 86400",
        job,
    )


def test_nightly_runs_pay_only_for_new_rows_and_notify_only_on_news(project, server):
    project.write("keys 100%.env", "export SHOP_KEY='sk-0123456789abcdef0123'\n")
    task = server.task(api_key_env="SHOP_KEY")
    notify = ["sh", "-c", "tr -d '\\n' >> news; echo >> news"]
    project.job(task, retry=QUICK, notify=notify, breaker={"give_up": 0.2}, limits={"concurrency": 4})
    line = project.cli(
        "cron", "job.yaml", "--schedule", "0 2 * * *", "--env-file", "keys 100%.env", "--quiet"
    ).stdout
    assert line.startswith("0 2 * * * ") and "100\\%" in line
    command = [
        "/bin/sh",
        "-c",
        line.removeprefix("0 2 * * * ").replace("\\%", "%").replace("&& ", "&& exec "),
    ]

    def usual(call):
        return error(400) if int(call.prompt.split()[1]) in (29, 79) else "ok"

    def night(number):
        """Each has ten more rows."""
        project.input(rows(10 * number))
        return subprocess.Popen(command, env={}, cwd="/")

    # Two quiet nights, and one with a bad row.
    server.reply = usual
    assert [night(number).wait() for number in (1, 2, 3)] == [0, 0, 1]

    # One hangs, is still there when the next is due, and is killed.
    server.reply = lambda call: asyncio.sleep(99)
    with night(4) as hanging:
        try:
            wait_until(lambda: server.busy == 4)
            assert night(4).wait() == 75
        finally:
            hanging.kill()
    server.reply = usual
    assert (hanging.returncode, night(5).wait()) == (-9, 1)

    # An outage, the night after it, and another bad row.
    server.stop()
    assert night(6).wait() == 3
    server.start()
    assert [night(number).wait() for number in (7, 8)] == [1, 1]

    assert (len(server.prompts), len(server.calls)) == (80, 84)
    news = [json.loads(line) for line in (project.folder / "news").read_text().splitlines()]
    nights = [(summary["counts"]["total"] // 10, summary["new_failures"]) for summary in news]
    assert nights == [(3, 1), (5, 0), (6, 0), (8, 1)]
    assert (project.folder / "job.log").read_text().count("job: batch") == 4
    assert query(project, "SELECT (SELECT count(*) FROM contents), count(input) FROM items") == [(80, 0)]
    assert server.calls[-1].headers["Authorization"] == "Bearer sk-0123456789abcdef0123"


@pytest.mark.parametrize("schedule", ["0 2 * *", "0 25 * * *", "nightly", "0 2 * * * ; rm"])
def test_a_bad_schedule_is_refused(project, schedule):
    project.job({"command": "true"})
    assert "--schedule" in project.cli("cron", "job.yaml", "--schedule", schedule, code=2).stderr


def test_cron_says_which_key_it_will_lack_and_finds_the_jobs_programs(project, monkeypatch):
    project.write("bin/ping-me", "#!/bin/sh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    project.job({"prompt": "{{ text }}", "model": "openai/m"}, notify="ping-me now")
    done = project.cli("cron", "job.yaml", "--schedule", "*/15 8-18 * * mon-fri")
    assert f"PATH={project.folder}/bin:/usr/bin:/bin {BATCHRUN} run {project.folder}/job.yaml" in done.stdout
    assert "OPENAI_API_KEY" in done.stderr and not (project.folder / "batches").exists()


@pytest.mark.parametrize("notify", [["false"], ["no-such-program"]])
def test_a_failing_notify_harms_nothing(project, notify):
    project.input(rows(1))
    project.job({"command": "false"}, notify=notify)
    assert f"notify: {notify[0]}" in project.cli("run", code=1).stderr
    assert project.cli("run", "--quiet", code=1).stderr == ""


def test_work_that_has_gone_stale_is_skipped_until_an_input_has_it_again(project):
    project.input(rows(4))
    project.code("def task(row): ran(row['id']); return 1 / int(row['id'])")
    project.job(input={"max_age": "1d"})
    project.run("--limit", 2, code=1)
    backdate(project, 2)
    summary = project.json("retry")
    assert (nonzero(summary["counts"]), project.ran().total()) == ({"succeeded": 1, "skipped": 3}, 2)
    assert "input.max_age" in read_csv(summary["files"]["results"])[3]["_error"]
    project.input(rows(4, start=1))
    assert nonzero(project.run()["counts"]) == {"succeeded": 4}


def test_a_column_that_changes_every_row_is_named(project):
    project.code("def task(row): return 1")
    project.job()
    for day in ("Monday", "Tuesday"):
        project.input([row | {"exported_at": day} for row in rows(20)])
        notes, said = project.run("--dry-run")["notes"], project.cli("run").stderr
        assert ("input.ignore: [exported_at]" in said) == bool(notes) == (day == "Tuesday")


def test_prune_frees_old_batches_and_keeps_what_is_reusable_or_in_doubt(project):
    project.code("""
        def task(row):
            ran(row["id"])
            if row["id"] == "15":
                raise TimeoutError
            return "x" * 1000
    """)
    project.job({"idempotent": False})
    batches = []
    for start in (0, 10, 20, 30):
        project.input(rows(10, start))
        batches.append(project.run(code=int(start == 10)))
    own = Path(batches[0]["files"]["results"]).with_name("my notes.txt")
    own.touch()
    assert project.json("prune")[0]["removed"] == []
    backdate(project, 40)
    assert "would remove 2" in project.cli("prune", "--dry-run").stdout
    (pruned,) = project.json("prune")

    assert (pruned["removed"], pruned["in_doubt"]) == (
        [batches[2]["batch"], batches[0]["batch"]],
        [batches[1]["batch"]],
    )
    assert [Path(batch["files"]["results"]).exists() for batch in batches] == [
        False,
        True,
        False,
        True,
    ] and own.exists()
    project.input(rows(40))
    assert nonzero(project.run(code=1)["counts"]) == {"succeeded": 39, "failed": 1}
    assert set(project.ran().values()) == {1} and query(project, "PRAGMA foreign_key_check") == []


def test_prune_frees_the_results_of_daily_batches(project):
    for day in range(4):
        batch = batchrun.run(lambda row: "x" * 10_000, rows(50), batch=f"day{day}", name="job")
    before = batch.files["checkpoint"].stat().st_size
    project.cli("prune", "--keep", 1)
    assert batch.files["checkpoint"].stat().st_size < before / 3
    assert batchrun.load().counts["succeeded"] == 50


def test_a_shell_completes_commands_and_batches(project):
    batchrun.run(lambda row: 1, rows(1), name="triage")

    def completed(line):
        words = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
            "_BATCHRUN_COMPLETE": "bash_complete",
        }
        return project.cli(env=os.environ | words).stdout.split()

    assert (completed("batchrun fai"), completed("batchrun retry tr")) == (
        ["plain,failures"],
        ["plain,triage"],
    )


def test_a_cached_result_outlives_its_batch(project):
    def task(row):
        return "known" if row["text"] == "first" else None

    for text in ("first", "second", "third"):
        batch = batchrun.run(task, [{"id": "a", "text": text}], key="id", fallback=[{"cached": "7d"}])
        project.cli("prune", "--keep", 1)
    assert list(batch.to_pandas()["output"]) == ["known"]
