"""The guard against a changed task, --keep and --redo, and saying which task made what."""

import pytest
from project import nonzero, read_csv, rows

import batchrun


@pytest.fixture
def job(project, server):
    server.reply = lambda call: f"{call.body['model']}: {call.prompt}"
    project.job(server.task(model="small"))

    def run(records, *flags, **options):
        project.input(records)
        return project.cli("run", *flags, **options)

    return run


@pytest.mark.parametrize("next_week", [rows(8), rows(3, start=100)])
def test_leaving_out_the_model_of_the_latest_batch_is_stopped(job, server, next_week):
    job(rows(2))
    job(rows(6), "--model", "big", "--redo")
    said = job(next_week, code=2).stderr
    assert "The model was big, and is now small" in said and len(server.calls) == 8


def test_a_redo_that_came_to_nothing_is_forgotten(project, job, server, backup):
    job(rows(2))
    backup.stop()
    job(rows(2), "--model", "big", "--base-url", backup.url, "--redo", "--set", "breaker.give_up=0", code=3)
    assert project.run()["counts"]["succeeded"] == len(server.calls) == 2


def test_redo_goes_on_until_it_is_complete_and_then_starts_another(job, server):
    job(rows(4))
    assert "starts a new redo" in job(rows(4), "--redo", "--limit", 1).stderr
    assert "goes on" in job(rows(4), "--redo").stderr
    assert len(server.calls) == 8
    assert "paid for afresh" in job(rows(4), "--redo").stderr
    job(rows(5), "--redo")
    assert len(server.calls) == 17


def test_keep_runs_the_new_task_on_every_row_that_has_no_good_result(project):
    code = """
        def task(row):
            ran(row["id"])
            if row["id"] == "1":
                raise batchrun.Skip("not this one")
            return 1 / (row["id"] == "0")
    """
    project.input(rows(4))
    project.code(code)
    project.job()
    batchrun.resolve("3", batchrun.run("job.yaml"), done=False)
    project.code("def task(row):\n    ran(row['id'])\n    return 'new'")
    assert nonzero(project.run("--keep", "--dry-run")["rows"]) == {"reused": 1, "unfinished": 2, "skipped": 1}
    found = read_csv(project.run("--keep")["files"]["results"])
    assert [row["output"] for row in found] == ["1.0", "new", "new", ""]
    assert project.ran() == {"0": 1, "1": 2, "2": 2, "3": 1}


def test_failures_of_an_earlier_task_do_not_stand(project):
    project.input(rows(2))
    project.code("def task(row): raise ValueError")
    project.job()
    project.run(code=1)
    project.code("def task(row): return 'fixed'")
    assert project.run()["counts"]["failed"] == 0


def test_every_view_says_which_model_made_what(project, job):
    job(rows(2))
    first = project.json("status")
    assert (first["model"], first["task"], len(first["versions"])) == ("small", "prompt", 1)
    assert "_version" not in read_csv(first["files"]["results"])[0]
    assert "2 from prompt on small" in job(rows(3), "--model", "big", "--keep").stderr

    mixed = project.json("status")
    assert [(found["model"], found["results"]) for found in mixed["versions"]] == [("small", 2), ("big", 1)]
    assert [(row["_version"], row["_model"]) for row in read_csv(mixed["files"]["results"])][1:] == [
        (first["version"], "small"),
        (mixed["version"], "big"),
    ]
    assert "small + big" in project.cli("list").stdout
    assert "prompt on big" in project.cli("show", "2").stdout
    assert "Before prompt on small" in project.cli("diff").stdout
    with open(project.cli("report").stdout.strip(), encoding="utf-8") as report:
        assert "1 from prompt on big" in report.read()
