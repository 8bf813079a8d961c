import os

import pytest
from project import read_json_lines, rows


@pytest.fixture
def job(project):
    project.input(rows(2))
    project.code("def task(row): return row['text'].upper()")
    return project


def test_variables_name_the_input_and_the_results_file(job):
    job.job(input={"path": "${DAY}.csv"}, results={"to": "out/${DAY}.jsonl"})
    assert "DAY is not set, and input.path needs it" in job.cli("run", "job.yaml", code=2).stderr
    job.run(env={**os.environ, "DAY": "in"})
    assert [line["output"] for line in read_json_lines(job.folder / "out/in.jsonl")] == ["ROW 0", "ROW 1"]


def test_the_output_option_takes_the_place_of_a_results_file(job):
    job.job(results={"to": "a.csv"})
    job.run("-o", "b.csv")
    assert {path.name for path in job.folder.glob("?.csv")} == {"b.csv"}


@pytest.mark.parametrize("url", ["postgres://me:hunter2@127.0.0.1/a", "mysql://127.0.0.1/a?password=hunter2"])
def test_a_password_that_is_written_out_is_refused_and_not_shown(job, url):
    job.job(results={"to": url})
    said = job.cli("run", "job.yaml", code=2).stderr
    assert "results.to holds a password" in said and "hunter2" not in said
