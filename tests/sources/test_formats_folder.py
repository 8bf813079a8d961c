"""A folder or a glob, as one item for each file."""

import hashlib
import os
import shutil

import pytest
from project import read_csv, read_json_lines
from reading import rows_seen

import batchrun


@pytest.fixture
def docs(project):
    names = ("a.txt", "b.md", "sub/c.txt", "sub/deep/d.txt", ".hidden.txt", ".git/e.txt")
    for name in names:
        project.write(f"docs/{name}", f"in {name}")
    return project


def test_a_row_describes_its_file(project):
    project.write("docs/a.txt", "\ufeffZürich\r\n")
    project.write("docs/sub/b.png", b"\x89PNG\0")
    text, image = rows_seen("docs")
    assert (text["path"], text["text"]) == ("docs/a.txt", "Zürich\r\n")
    assert image == {
        "path": "docs/sub/b.png",
        "name": "sub/b.png",
        "stem": "b",
        "size": 5,
        "sha256": hashlib.sha256(b"\x89PNG\0").hexdigest(),
    }
    assert [line["key"] for line in read_json_lines("out.jsonl")] == ["a.txt", "sub/b.png"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("docs/", "a.txt b.md sub/c.txt sub/deep/d.txt"),
        ("docs/*", "a.txt b.md"),
        ("docs/*.txt", "a.txt"),
        ("docs/**/*.txt", "a.txt sub/c.txt sub/deep/d.txt"),
        ("d*/*/[c-e].txt", "docs/sub/c.txt"),
    ],
)
def test_patterns(docs, pattern, names):
    assert [row["name"] for row in rows_seen(pattern)] == names.split()


def test_only_an_edit_runs_a_file_again(docs):
    docs.write("one/jobs/job.yaml", "input: {path: ../docs}\ntask: {command: 'cat {{ path }}'}")
    shutil.move("docs", "one/docs")
    first = docs.json("run", "one/jobs/job.yaml", "--state", "state")
    assert [row["output"] for row in read_csv(first["files"]["results"])][:2] == ["in a.txt", "in b.md"]

    shutil.move("one", "two [2]")
    os.utime("two [2]/docs/a.txt", (1, 1))
    assert (
        docs.json("run", "two [2]/jobs/job.yaml", "--state", "state", "--take-over")["batch"]
        == first["batch"]
    )

    shutil.move("two [2]/docs", "elsewhere")
    docs.write("elsewhere/b.md", b"\xff edit")
    arguments = ("run", "two [2]/jobs/job.yaml", "elsewhere", "--state", "state")
    counts = docs.json(*arguments, "--dry-run")["rows"]
    assert (counts["changed"], counts["reused"], counts["new"]) == (1, 3, 0)


def test_the_state_folder_is_never_an_item(project):
    project.write("-a.txt", "one")
    for _ in range(2):
        summary = project.json("run", ".", "--command", "cat {{ path }}")
    assert [(row["name"], row["output"]) for row in read_csv(summary["files"]["results"])] == [
        ("'-a.txt", "one")
    ]


def test_a_file_that_is_no_text_never_fills_a_template_with_nothing(docs):
    docs.write("docs/b.md", "Zürich".encode("latin-1"))
    summary = docs.json("run", "docs/*", "--command", "echo {{ text }}", code=1)
    assert (summary["job"], [row["_key"] for row in read_csv(summary["files"]["failures"])]) == (
        "docs",
        ["b.md"],
    )


def test_mistakes_get_their_own_messages(docs):
    docs.job({"command": "true"})
    for arguments, message in [
        (["job.yaml", "docs/a.txt", "docs/b.md"], "put the pattern in quotes"),
        (["docs/a.txt", "docs/sub/c.txt"], "put the pattern in quotes"),
        (["job.yaml", "docs/*.pdf"], "No file matches docs/*.pdf"),
        (["job.yaml", "docs", "-o", "docs/out.csv"], "would take it for an item"),
    ]:
        assert message in docs.cli("run", *arguments, code=2).stderr
    batchrun.run(lambda row: 1, "docs/*.txt", output="docs/out.csv")
