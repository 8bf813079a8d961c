"""What batchrun may write over, and CSV results that a spreadsheet or the next job reads."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from project import BATCHRUN, read_csv, read_json_lines, rows
from reading import rows_seen

import batchrun

TEXTS = ["+44 20 7946", "@bob", "- a point", "'=typed", "it's", "-5"]


def copy(row):
    return {"copy": row["text"]}


def test_no_command_overwrites_a_jobs_file_code_input_or_state(project):
    project.write("labels.csv", "label\nlate\n")
    project.write("helper.py", "LABELS = open('labels.csv').read()")
    project.write("fallback", "#!/bin/sh\n")
    project.write("keys", "A=b\n")
    project.code("import helper\ndef task(row): return helper.LABELS")
    project.job(fallback=[{"command": "sh fallback"}])
    project.input(rows(1), "monday.csv")
    project.input(rows(2))
    Path("link.csv").symlink_to("in.csv")
    batch = batchrun.run("job.yaml", "monday.csv")
    batchrun.run("job.yaml")
    state = ["batches/job/lock", "batches/job/checkpoint.db-wal", "batches/.gitignore"]
    state += [batch.files[name] for name in ("results", "failures", "summary")]
    own = ["job.yaml", "tasks.py", "helper.py", "labels.csv", "fallback", "in.csv", "link.csv", "monday.csv"]
    before = {name: Path(name).read_bytes() for name in own}
    for name in (*own, *state):
        with pytest.raises(batchrun.UsageError, match="never overwrites"):
            batchrun.load().export(name)
        with pytest.raises(batchrun.UsageError, match="never overwrites"):
            batchrun.run("job.yaml", log=name)
    for command in (
        "report -o job.yaml",
        "report -o keys",
        "export -o labels.csv",
        "retry -o in.csv",
        "run --env-file keys --log keys",
        "cron job.yaml --schedule @daily --log-file tasks.py",
    ):
        assert "never overwrites" in project.cli(*command.split(), code=2).stderr
    with open("monday.csv") as file:
        arguments = ("run", "-", "--command", "true", "-o", "monday.csv")
        assert "never overwrites" in project.cli(*arguments, code=2, stdin=file).stderr
    assert before == {name: Path(name).read_bytes() for name in own}


def test_results_and_logs_are_written_again_and_never_over_each_other(project):
    project.input(rows(1))
    for _ in range(2):
        batch = batchrun.run(copy, "in.csv", output="out.csv", log="run.log")
        batch.export(batch.files["results"].with_name("mine.csv"))
        batchrun.run(copy, "out.csv")
    with pytest.raises(batchrun.UsageError, match="is the --output"):
        batchrun.run(copy, "in.csv", output="out.csv", log="out.csv")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_the_next_job_reads_the_cells_as_they_were(project, name, exact):
    data = [{"text": text, "@at": "x"} for text in TEXTS]
    batch = batchrun.run(copy, data, output=name, results={"exact": exact})
    assert batch.summary["escaped"] == (0 if exact else 9)
    assert [(row["text"], row["copy"], row["@at"]) for row in rows_seen(name)] == [(t, t, "x") for t in TEXTS]


def test_another_programs_apostrophes_stay(project):
    assert rows_seen(project.write("in.csv", "text\n'=1\n")) == [{"text": "'=1"}]


def test_the_summary_tells_of_escapes_and_exact_leaves_them_out(project):
    project.input([{"text": text} for text in TEXTS])
    run = ("run", "in.csv", "--command", "true")

    def written():
        return [row["text"] for row in read_csv(batchrun.load().files["results"])]

    assert "4 cells got a leading '" in project.cli(*run).stderr
    assert batchrun.load().summary["escaped"] == 4 and written()[1] == "'@bob"
    assert "--exact" in project.cli("export", "-o", "out.csv").stderr
    assert "\n@bob," in project.cli("export", "--exact").stdout
    assert json.loads(project.cli(*run, "--exact", "--json").stdout)["escaped"] == 0 and written() == TEXTS
    batchrun.resume().export("out.csv")
    assert written() == [row["text"] for row in read_csv("out.csv")] == TEXTS


def test_results_keys_that_do_not_exist_are_rejected(project):
    with pytest.raises(batchrun.UsageError, match=r"Unknown key 'results\.into'"):
        batchrun.run(copy, rows(1), results={"into": "out.csv"})


@pytest.mark.parametrize(("last", "has_mark"), [("plain", False), ("Zürich", True)])
def test_a_csv_file_has_the_mark_that_excel_needs_once_it_is_not_ascii(project, last, has_mark):
    texts = [*(letter * 100_000 for letter in "abcdefghijkl"), last, "end"]
    batchrun.run(copy, [{"text": text} for text in texts], output="out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbftext,") == has_mark
    assert [row["copy"] for row in read_csv("out.csv")] == texts


def test_results_can_be_exported_to_a_terminal(project):
    project.input([{"id": "1", "text": "red \x1b[31m"}])
    project.code("def task(row): return 'done'")
    project.job()
    project.run()
    window, terminal = os.openpty()
    with open(window, "rb", buffering=0) as screen, open(terminal, "wb") as stdout:
        subprocess.run([BATCHRUN, "export"], cwd=project.folder, stdout=stdout, check=True)
        shown = screen.readline() + screen.readline()
    assert b"done,succeeded" in shown and b"\x1b" not in shown


@pytest.mark.parametrize(("name", "read"), [("out.csv", read_csv), ("out.jsonl", read_json_lines)])
def test_a_large_file_is_whole_or_not_there(project, name, read):
    """It is written by other threads, and its byte-order mark is needed only near its end."""
    project.code("def task(row): return row['id'].zfill(100_000) + ('é' if row['id'] == '350' else '')")
    project.input(rows(400))
    project.job()
    project.run("-o", name)
    expected = [str(n).zfill(100_000) + ("é" if n == 350 else "") for n in range(400)]
    assert [row["output"] for row in read(name)] == expected
    assert Path(name).read_bytes().startswith(b"\xef\xbb\xbfid," if name == "out.csv" else b"{")

    Path(name).unlink()
    small_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, 10_000_000))  # noqa: E731
    failed = project.cli("export", "-o", name, preexec_fn=small_disk, code=3)
    assert f"{name} cannot be written" in failed.stderr and not list(Path().glob("*out*"))


def test_a_thread_that_outlives_the_main_one_can_write_a_large_file(project):
    project.code("def task(row): return 'x' * 1_000_000")
    project.input(rows(3))
    project.job()
    project.run()
    program = """if True:
        import threading, batchrun
        batch = batchrun.load()
        threading.Thread(target=lambda: threading.main_thread().join() or batch.export("out.jsonl")).start()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(read_json_lines("out.jsonl")) == 3
