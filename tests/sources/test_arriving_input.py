"""An input that is still being written, and a night with no rows."""

import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pandas as pd
import pytest
from project import nonzero, read_csv, rows, wait_until
from reading import echo, rows_seen

import batchrun
from batchrun.sources import writers

needs_leases = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of an open file")


def held_open(path):
    """Another process, which appends what it is sent."""
    with path.open("a") as file:
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)


@needs_leases
@pytest.mark.parametrize(("data", "name"), [("in.csv", "in.csv"), ("docs", "docs/a.txt")])
def test_a_run_waits_until_the_writer_closes_the_file(project, caplog, monkeypatch, data, name):
    monkeypatch.setattr(writers, "QUIET", 0)
    with held_open(project.write(name, "text\nfirst\n")) as writer:
        (run := threading.Thread(target=batchrun.run, args=(echo, data))).start()
        wait_until(lambda: "Waiting for" in caplog.text or not run.is_alive())
        writer.stdin.write(b"last\n")
    run.join()
    assert "last" in list(batchrun.load().to_pandas()["text"])[-1]


def test_a_command_waits_for_a_writer_that_closes_the_file_within_a_row(project):
    path = project.write("in.csv", "id,text\n1,fir")
    # The job's code is loaded just before the input is read, however slow the machine is.
    project.code("os.utime('in.csv')\ndef task(row): return row['text']")
    project.job()
    process = project.start()
    assert "Waiting for" in process.stderr.readline()
    with path.open("a") as file:
        file.write("st\n2,last\n")
    assert process.wait() == 0
    assert list(batchrun.load().to_pandas()["output"]) == ["first", "last"]


@needs_leases
def test_a_writer_that_never_closes_the_file_is_not_waited_for_without_end(project, monkeypatch, caplog):
    monkeypatch.setattr(writers, "QUIET", 0)
    with tempfile.NamedTemporaryFile("w", suffix=".csv", dir=".") as own:
        print("text\na", file=own, flush=True)
        assert rows_seen(own.name) == [{"text": "a"}] and not caplog.text
    path = project.write("in.csv", "text\na")
    with held_open(path):
        monkeypatch.setattr(writers, "PATIENCE", 0)
        with pytest.raises(batchrun.UsageError, match="still being written"):
            rows_seen(path)
        monkeypatch.setattr(writers, "IDLE", 0)
        with pytest.raises(batchrun.UsageError, match="ends within a row"):
            rows_seen(path)
        path.write_text("text\nab\n")
        assert rows_seen(path) == [{"text": "ab"}] and "read as it stands" in caplog.text


@needs_leases
def test_a_finished_file_is_read_at_once(project, caplog):
    assert rows_seen(project.write("in.csv", "text\na")) == [{"text": "a"}]
    assert not caplog.text


def test_a_folder_leaves_out_scratch_files_unless_a_pattern_asks_for_them(project):
    for name in ("a.txt", "b.txt.part", "c.TMP", "d.tmp", "~$e.docx", "f.crdownload", "a.txt~", "Thumbs.db"):
        project.write(f"docs/{name}", "x")
    assert [row["name"] for row in rows_seen("docs")] == ["a.txt"]
    assert [row["name"] for row in rows_seen("docs/*.tmp")] == ["d.tmp"]


@pytest.mark.parametrize(
    ("data", "name", "content"),
    [
        ("in.csv", "in.csv", "id,text\n"),
        ("in.csv", "in.csv", "Ticket export\n\nid,text\n"),
        ("in.json", "in.json", "[ ]"),
        ("in.json", "in.json", '{"version": 2, "examples": []}'),
        ("in.json", "in.json", '{"id":{},"text":{}}'),
        ("docs", "docs/a.part", "x"),
        ("docs/*.txt", "docs/.keep", ""),
    ],
)
def test_no_rows_are_a_complete_batch(project, data, name, content):
    project.write(name, content)
    batch = batchrun.run({"task": {"command": "touch ran {{ text }}"}}, data)
    assert (batch.state, batch.counts["total"], len(batch.to_pandas())) == ("complete", 0, 0)
    assert "no rows" in batch.notes[-1] and not Path("ran").exists()
    for format in ("csv", "jsonl", "xlsx", "parquet"):
        batch.export(f"out.{format}")
    assert read_csv("out.csv") == []


def test_an_empty_frame_comes_back_with_its_columns(project):
    frame = pd.DataFrame({"n": [1]})[:0]
    pd.testing.assert_frame_equal(batchrun.run(echo, frame).to_pandas()[["n"]], frame)


def test_a_quiet_night_works_in_every_command_and_changes_nothing_for_the_next(project):
    project.code("def task(row):\n    ran(row['id'])\n    return 'ok'")
    project.job()
    project.input(rows(3))
    first = batchrun.run("job.yaml")
    project.write("in.csv", "id,text\n")
    assert project.json("run", "--dry-run")["rows"]["total"] == 0
    assert project.run()["state"] == "complete"
    for command in ("status", "list", "report", "export", "diff", "try"):
        project.cli(command)
    assert batchrun.retry().state == batchrun.resume().state == "complete"
    assert project.json("prune", "--keep", "1")[0]["removed"] == []

    project.input(rows(4))
    assert batchrun.run("job.yaml").summary["reused"] == 3 and project.ran() == dict.fromkeys("0123", 1)
    diff = project.json("diff")
    assert (diff["before"], nonzero(diff["counts"])) == (first.id, {"added": 1})


def test_a_quiet_night_does_not_hide_what_the_last_input_had(project):
    job = {"name": "send", "task": {"command": "echo {{ text }}", "idempotent": False}}
    batchrun.run(job, rows(2), limit=1)
    batchrun.run(job, [])
    # Row 0 has acted and is gone, but row 1 was there before, so it cannot be an edit of row 0.
    assert nonzero(batchrun.run(job, rows(1, start=1)).counts) == {"succeeded": 1}


def test_an_exports_error_message_is_no_quiet_night(project):
    def run(content, code=0):
        project.write("in.csv", content)
        return project.cli("run", "in.csv", "--command", "echo ok", code=code).stderr

    denied = "ERROR 1045 (28000): Access denied for user 'x'@'localhost'"
    said = run(denied + "\n", code=2)
    assert "in.csv has no rows" in said and denied in said and "Check that the export worked" in said
    run("Customer review text\n")
    run("What should we change?\nNothing\n")
    assert "latest batch's columns ('What should we change?')" in run("Timeout, sorry\n", code=2)
    run("what should we change?\n")
    run("id,What should we change?\n")
