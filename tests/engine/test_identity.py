"""When a row runs again."""

import os
import time
from pathlib import Path

import pytest
from project import QUICK, nonzero, read_csv, rows

import batchrun

TASK = """
def task(row, ctx):
    ran(row["id"])
    if row["text"] == "bad":
        raise ValueError("bad row")
    if row["text"] == "flaky" and not os.path.exists("well"):
        raise batchrun.TransientError("not now")
    return {"seen": sorted(row), "upper": row["text"].upper(), "token": ctx.idempotency_key}
"""


@pytest.fixture
def run(project):
    project.code(TASK)
    project.job(retry=QUICK)

    def run(records=None, **options):
        if records:
            project.input(records)
        project.write("ran.log", "")
        return batchrun.run("job.yaml", **options)

    return run


def test_reversed_edited_and_extended_input_costs_two_calls(project, run):
    records = rows(50)
    records[3]["text"] = "bad"
    first = run(records)
    before = first.files["failures"].read_bytes(), first.files["results"].read_bytes()
    records[10]["text"] = "edited"
    second = run([*reversed(records), {"id": "new", "text": "bad"}])

    assert project.ran() == {"10": 1, "new": 1}
    assert (second.summary["reused"], second.summary["new_failures"]) == (48, 1)
    assert [row["_key"] for row in read_csv(second.files["failures"])] == ["3", "new"]
    assert (first.files["failures"].read_bytes(), first.files["results"].read_bytes()) == before
    assert all(row["upper"] in (row["text"].upper(), "") for row in read_csv(second.files["results"]))
    assert (
        Path("batches/job/latest").resolve()
        == second.files["results"].parent
        != first.files["results"].parent
    )


def test_a_failure_that_could_pass_runs_again_only_in_a_new_batch(project, run):
    records = [{"id": "a", "text": "flaky"}, {"id": "b", "text": "bad"}]
    assert run(records).counts["failed"] == 2
    project.write("well", "")
    assert run().counts["failed"] == 2
    assert not project.ran()
    assert nonzero(run([*records, *rows(1)]).counts) == {"succeeded": 1, "retried": 1, "failed": 1}
    assert project.ran() == {"a": 1, "0": 1}


def test_moved_or_recased_columns_and_another_format_are_the_same_rows(project, run):
    run(rows(5))
    batch = run([{"TEXT": row["text"], "Id": row["id"]} for row in rows(5)])
    assert next(iter(read_csv(batch.files["results"])[0].items())) == ("TEXT", "row 0")
    assert batchrun.run("job.yaml", rows(5)).summary["reused"] == 5
    assert not project.ran()


def test_ignored_columns_are_kept_hidden_and_no_part_of_identity(project, run):
    project.job(input={"ignore": ["at"]})
    run([{"at": "monday", **row} for row in rows(3)])
    result = read_csv(run([{"at": "tuesday", **row} for row in rows(3)]).files["results"])[0]
    assert not project.ran()
    assert (result["at"], result["seen"]) == ("tuesday", '["id","text"]')


def test_without_a_key_identical_rows_are_separate_items(project, run):
    project.write("job.yaml", "input: {path: in.csv}\ntask: {python: 'tasks.py:task'}")
    assert run(rows(1) * 2).to_pandas()["token"].nunique() == 2
    run(rows(1) * 3)
    assert project.ran().total() == 1


def test_a_repeated_key_is_skipped_if_exact_and_fails_if_not(project, run):
    results = read_csv(
        run([*rows(2), *rows(1), {"id": "1", "text": "other"}, {"id": " ", "text": "x"}]).files["results"]
    )
    assert [row["_status"] for row in results] == ["succeeded", "succeeded", "skipped", "failed", "failed"]
    assert "line 5: the key '1' is on line 3 too" in results[3]["_error"]
    assert project.ran() == {"0": 1, "1": 1}


def test_a_changed_task_needs_keep_which_holds_for_later_batches(project, run):
    run(rows(4), limit=2)
    project.code(TASK.replace("upper()", "title()"))
    for command in ("run", "resume"):
        message = project.cli(command, code=2).stderr
        assert all(word in message for word in ("tasks.py", "--keep", "--redo", "2 of these rows"))
    assert list(run(keep=True).to_pandas()["upper"]) == ["ROW 0", "ROW 1", "Row 2", "Row 3"]
    run(rows(5))
    assert project.ran() == {"4": 1}


def test_redo_starts_one_new_batch_and_going_back_finds_the_old_one(project, run):
    first = run(rows(4))
    project.code(TASK.replace("upper()", "title()"))
    second = run(redo=True, limit=1)
    assert run(redo=True).id == second.id != first.id
    assert project.ran().total() == 3
    assert list(first.to_pandas()["upper"]) == [f"ROW {n}" for n in range(4)]
    project.code(TASK)
    assert "--go-back" in project.cli("run", code=2).stderr
    assert run(go_back=True).id == run().id == first.id
    assert not project.ran()
    project.code(TASK + "# new")
    assert "no batch of this job has had this task" in project.cli("run", "--go-back", code=2).stderr


def test_resume_can_redo_without_the_input(project, run):
    first = run([*rows(2), *rows(1)])
    os.remove("in.csv")
    second = batchrun.resume(redo=True)
    assert second.id != first.id
    assert second.files["results"].read_text() == first.files["results"].read_text()
    assert project.ran() == {"0": 2, "1": 2}


def test_policy_is_no_part_of_the_task(project, run):
    first = run(rows(3))
    assert run(concurrency=2, task={"timeout": 5}, retry={"attempts": 9}).id == first.id
    assert not project.ran()


def test_with_no_good_result_at_stake_a_changed_task_just_runs(project, run):
    run([{"id": "a", "text": "bad"}])
    project.code(TASK.replace('== "bad"', '== "never"'))
    assert run(rows(2)).counts["succeeded"] == 2


def test_a_named_batch_reuses_nothing_and_has_its_own_idempotency_keys(project, run):
    plain, named = run(rows(3)), run(batch="daily-{date}")
    assert named.id == time.strftime("daily-%Y-%m-%d")
    assert project.ran().total() == 3
    assert not set(plain.to_pandas()["token"]) & set(named.to_pandas()["token"])
    assert run(batch="daily-{date}").id == named.id
    assert not project.ran()
    assert list(run(redo=True).to_pandas()["token"]) == list(plain.to_pandas()["token"])


def test_a_finished_batch_rewrites_only_missing_files(project, run):
    first = run(rows(3))
    first.files["failures"].write_text("my notes")
    expected = first.files["results"].read_text()
    first.files["results"].unlink()
    run()
    assert (first.files["failures"].read_text(), first.files["results"].read_text()) == ("my notes", expected)


def test_dry_run_counts_and_stores_nothing(project, run):
    project.input(rows(5))
    assert nonzero(project.run("--dry-run")["rows"]) == {"new": 5}
    assert not Path("batches").exists()
    run([*rows(5), {"id": "x", "text": "bad"}], limit=4)
    project.input([{"id": "0", "text": "edited"}, *rows(6, start=1)])
    assert nonzero(project.run("--dry-run")["rows"]) == {"changed": 1, "reused": 3, "unfinished": 1, "new": 2}
    assert project.ran().total() == 4
    assert len(project.json("list")) == 1


def test_state_is_found_from_any_folder(project, run, tmp_path_factory):
    first = run(rows(3))
    elsewhere = tmp_path_factory.mktemp("cron")
    assert project.json("run", project.folder / "job.yaml", cwd=elsewhere, env={})["batch"] == first.id
    assert not list(elsewhere.iterdir())
    assert project.json("status", cwd=project.write("deep/er/file", "").parent)["batch"] == first.id
    assert Path("batches").stat().st_mode & 0o777 == 0o700
    assert Path("batches/.gitignore").read_text() == "*\n"


def test_a_users_own_batches_folder_is_not_taken_over(project, run):
    project.write("batches/mine.txt", "x")
    with pytest.raises(batchrun.UsageError, match="--state"):
        run(rows(1))
    assert run(state="elsewhere").files["checkpoint"] == project.folder / "elsewhere/job/checkpoint.db"
