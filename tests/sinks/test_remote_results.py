import fsspec
import pytest
from file_server import Store
from project import rows

import batchrun
from batchrun.errors import UsageError

TARGET = "memory://bucket/out/results.csv"


@pytest.fixture
def store(project, monkeypatch):
    project.input(rows(2))
    project.code("def task(row): ran(row['id']); return row['text'].upper()")
    project.job()
    fsspec.register_implementation("memory", Store, clobber=True)
    monkeypatch.setattr(Store, "uploads_left", None)
    files = Store()
    yield files
    if files.exists("/bucket"):
        files.rm("/bucket", recursive=True)


def test_results_go_to_a_url_and_resume_keeps_them_up_to_date(store):
    batch = batchrun.run("job.yaml", output=TARGET, limit=1)
    assert batch.summary["files"]["output"] == TARGET and b"ROW 1" not in store.cat(TARGET)
    batch = batchrun.resume()
    assert store.cat("/bucket/out/*") == {"/bucket/out/results.csv": batch.files["results"].read_bytes()}


def test_results_to_and_export_take_a_url(project, store, monkeypatch):
    monkeypatch.setenv("OUT", "memory://bucket/a.jsonl")
    batch = batchrun.run("job.yaml", results={"to": "${OUT}"})
    batch.export("memory://bucket/b.jsonl")
    assert store.cat("/bucket/a.jsonl") == store.cat("/bucket/b.jsonl") != b""
    batch.export(f"file://{project.folder}/c.jsonl")
    assert (project.folder / "c.jsonl").read_bytes() == store.cat("/bucket/a.jsonl")


def test_an_upload_that_breaks_off_leaves_the_earlier_results_and_the_next_run_makes_up_for_it(
    project, store
):
    store.pipe(TARGET, b"earlier")
    Store.uploads_left = 1
    assert batchrun.run("job.yaml", output=TARGET).stop_reason == "write_failed"
    assert store.cat("/bucket/out/*") == {"/bucket/out/results.csv": b"earlier"}
    Store.uploads_left = None
    assert batchrun.run("job.yaml", output=TARGET).state == "complete"
    assert b"ROW 1" in store.cat(TARGET) and project.ran() == {"0": 1, "1": 1}


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (TARGET, "cannot be written: the connection was reset"),
        ("memory://bucket/out.txt", "its name must end in"),
        ("http://127.0.0.1:9/out.csv", "HTTP is for input only"),
    ],
)
def test_a_target_that_cannot_be_written_is_found_before_any_call(project, store, target, problem):
    Store.uploads_left = 0
    with pytest.raises(UsageError, match=problem):
        batchrun.run("job.yaml", output=target)
    assert not project.ran()


def test_results_never_replace_or_join_a_remote_input(project, store):
    store.pipe({"/bucket/in.csv": (project.folder / "in.csv").read_bytes(), "/bucket/docs/a.txt": b"a"})
    batch = batchrun.run("job.yaml", "memory://bucket/in.csv")
    with pytest.raises(UsageError, match="is the input"):
        batch.export("memory://bucket/in.csv")
    with pytest.raises(UsageError, match="among the input's files"):
        batchrun.run("job.yaml", "memory://bucket/docs", output="memory://bucket/docs/out.csv")
    project.code("def task(row): return row['text']")
    batch = batchrun.run(
        "job.yaml", "memory://bucket/docs/*.txt", output="memory://bucket/docs/out.csv", key="name", keep=True
    )
    assert batch.counts["succeeded"] == 1
