"""A name belongs to one job."""

import json
import shutil

import pytest
from project import read_csv, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def write_job(project, folder, **settings):
    project.input(rows(2))
    script = f"echo {folder} >> ../ran.log; echo {folder} sent"
    task = {"command": ["sh", "-c", script], "idempotent": False}
    project.write(
        f"{folder}/job.yaml",
        json.dumps({"input": {"path": "../in.csv", "key": "id"}, "task": task, **settings}),
    )


def outputs(batch):
    return [line["output"] for line in read_json_lines(batch.files["results"])]


def test_another_file_under_a_jobs_name_is_refused_until_it_has_its_own(project):
    write_job(project, "mail")
    write_job(project, "sms")
    project.cli("run", "mail/job.yaml")
    for flags in ((), ("--redo",), ("--keep",), ("--dry-run",), ("--batch", "x")):
        said = project.cli("run", "sms/job.yaml", *flags, code=2).stderr
        assert all(words in said for words in ("mail/job.yaml", "name: sms", "--take-over"))
    for command in ("status", "resume", "retry"):
        assert "mail/job.yaml" in project.cli(command, "sms/job.yaml", code=2).stderr
    assert "name=" in project.cli("run", "in.csv", "--command", "true", "--set", "name=job", code=2).stderr

    write_job(project, "sms", name="sms")
    assert read_csv(project.json("run", "sms/job.yaml")["files"]["results"])[0]["output"] == "sms sent"
    assert project.ran() == {"mail": 2, "sms": 2}


def test_a_moved_job_is_taken_over_with_its_actions(project):
    write_job(project, "mail")
    first = project.json("run", "mail/job.yaml")["batch"]
    shutil.move("mail", "post")
    project.cli("run", "post/job.yaml", code=2)
    project.cli("run", "post/job.yaml", "--take-over")
    assert project.json("run", "post/job.yaml")["batch"] == first
    assert project.ran() == {"mail": 2}


def test_a_job_that_moves_with_its_state_or_is_reached_through_a_link_is_the_same(project, tmp_path_factory):
    write_job(project, "mail")
    first = project.json("run", "mail/job.yaml")["batch"]
    (project.folder / "current").symlink_to("mail")
    assert project.json("run", "current/job.yaml")["batch"] == first
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("new") / "home", symlinks=True)
    assert project.json("run", "mail/job.yaml", cwd=copy)["batch"] == first


def test_unnamed_library_jobs_do_not_collide(server):
    def night(count):
        jobs = [
            lambda row: row["text"].upper(),
            lambda row: row["text"].title(),
            {"task": server.task()},
            {"task": server.task(prompt="Or {{ text }}")},
        ]
        return [batchrun.run(job, rows(count)) for job in jobs]

    first, second = night(1), night(2)
    assert [outputs(batch)[0] for batch in second] == ["ROW 0", "Row 0", "re: row 0", "re: Or row 0"]
    assert (
        [batch.job for batch in first]
        == [batch.job for batch in second]
        == ["lambda", "lambda-2", "job", "job-2"]
    )
    assert [batch.summary["reused"] for batch in second] == [1] * 4


def test_functions_of_one_name_in_two_files_are_two_jobs():
    def defined_in(file, result):
        variables = {"__file__": file}
        exec(f"def task(row): return {result!r}", variables)
        return variables["task"]

    assert outputs(batchrun.run(defined_in("a.py", "a"), rows(1))) == ["a"]
    assert outputs(batchrun.run(defined_in("b.py", "b"), rows(1))) == ["b"]
    with pytest.raises(batchrun.UsageError, match="task has changed"):
        batchrun.run(defined_in("a.py", "edited"), rows(1))


def test_an_edit_of_an_unnamed_job_is_still_that_job(server):
    batchrun.run({"task": server.task()}, rows(2))
    with pytest.raises(batchrun.UsageError, match=r"task\.model"):
        batchrun.run({"task": server.task(model="big")}, rows(2))
    batch = batchrun.run({"task": server.task(prompt="Now {{ text }}")}, rows(3), keep=True)
    assert outputs(batch) == ["re: row 0", "re: row 1", "re: Now row 2"]


def test_an_unnamed_job_that_may_be_an_edit_of_one_that_acted_has_to_say():
    sent = []
    batchrun.run(lambda row: sent.append("mail") or "mail", rows(1), task={"idempotent": False})
    sms = lambda row: sent.append("sms") or "sms"  # noqa: E731
    with pytest.raises(batchrun.UsageError, match="name='lambda'"):
        batchrun.run(sms, rows(1), task={"idempotent": False}, redo=True)
    batchrun.run(sms, rows(1), task={"idempotent": False}, name="sms")
    assert sent == ["mail", "sms"]
