"""`results.explode`."""

import json

import pandas as pd
import pytest
from project import read_csv, read_json_lines

import batchrun

OUTPUTS = [
    {"topic": "a", "people": [{"name": "Ann", "topic": "own"}, {"name": "=Bo"}]},
    {"topic": "b", "people": []},
    "fails",
]


def run(project, outputs, *arguments, explode="people", text="t", code=0):
    project.code("""
        import json
        def task(row):
            ran(row["id"])
            if row["given"] == '"fails"':
                raise ValueError("no")
            return json.loads(row["given"])
    """)
    project.input([{"id": str(n), "given": json.dumps(each), "text": text} for n, each in enumerate(outputs)])
    project.job(results={"explode": explode} if explode else {})
    return project.run(*arguments, code=code)


def test_every_format_has_a_line_for_each_element_and_loses_no_row(project):
    summary = run(project, OUTPUTS, code=1)
    names = ("id", "topic", "name", "people.topic", "_status", "_element")
    assert [tuple(map(line.get, names)) for line in read_csv(summary["files"]["results"])] == [
        ("0", "a", "Ann", "own", "succeeded", "1"),
        ("0", "a", "'=Bo", "", "succeeded", "2"),
        ("1", "b", "", "", "succeeded", ""),
        ("2", "", "", "", "failed", ""),
    ]
    assert summary["escaped"] == 1
    for name in ("out.jsonl", "out.xlsx", "out.parquet"):
        project.cli("export", "-o", name)
    for frame in (pd.read_excel("out.xlsx"), pd.read_parquet("out.parquet"), batchrun.load().to_pandas()):
        assert list(frame["name"].fillna("")) == ["Ann", "=Bo", "", ""]
    assert [(line["key"], line["element"], line["output"]) for line in read_json_lines("out.jsonl")[1:]] == [
        ("0", 2, {"topic": "a", "name": "=Bo"}),
        ("1", None, {"topic": "b"}),
        ("2", None, None),
    ]


@pytest.mark.parametrize(
    ("output", "explode", "column", "cells"),
    [
        (["x", "y"], "output", "output", ["x", "y"]),
        ({"people": ["x", "y"]}, "people", "people", ["x", "y"]),
        ([{"people": ["x"]}, None, {"people": []}, {"people": ["y"]}], "people", "people", ["x", "y"]),
        ({"people": "x"}, "people", "people", ["x"]),
        (["x"], "people", "output", ['["x"]']),
    ],
)
def test_no_shape_of_output_is_lost(project, output, explode, column, cells):
    summary = run(project, [output], explode=explode)
    assert [line[column] for line in read_csv(summary["files"]["results"])] == cells


def test_setting_it_later_runs_nothing_and_a_long_document_is_written_once(project):
    run(project, OUTPUTS[:1], explode=None, text="x" * 40_000)
    summary = run(project, OUTPUTS[:1], text="x" * 40_000)
    assert [len(line["text"]) for line in read_csv(summary["files"]["results"])] == [40_000, 0]
    assert project.ran() == {"0": 1}


def test_a_sheet_for_review_has_whole_rows_and_its_corrections_are_exploded(project):
    summary = run(project, OUTPUTS[:2])
    assert "export --where" in project.cli("resolve", "--from", summary["files"]["results"], code=2).stderr
    project.cli("export", "--where", "not people", "-o", "review.csv")
    (line,) = read_csv("review.csv")
    project.input([line | {"people": '[{"name": "Cy"}, {"name": "Di"}]'}], "review.csv")
    project.cli("resolve", "--from", "review.csv")
    lines = read_csv(summary["files"]["results"])
    assert [(line["name"], line["_by"]) for line in lines[2:]] == [("Cy", "person"), ("Di", "person")]


def test_a_name_that_the_schema_has_no_list_for_is_refused(project):
    project.job(
        {"command": "true", "output": {"topic": "string", "people": ["string"]}}, results={"explode": "peple"}
    )
    assert "'people'" in project.cli("run", "job.yaml", code=2).stderr
