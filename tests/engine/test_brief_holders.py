"""A run waits for a command that holds the job's lock for a moment."""

import functools
import os
import time
from types import SimpleNamespace

import pytest
from project import rows, wait_until

import batchrun
from batchrun.checkpoint import folder


@pytest.fixture
def let_resolve_end(project):
    """`resolve` has the job's lock, and cannot go on until this is called."""
    project.code("def task(row):\n    ran(row['id'])\n    return 'ok'")
    project.input(rows(5))
    project.job(notify=["touch", "alerted"])
    project.run("--limit", "1")
    job = folder.JobFolder(project.folder / "batches/job")
    # It takes in the oldest message first, and this one is a pipe.
    message = job.path / "inbox/0.json"
    message.parent.mkdir(exist_ok=True)
    os.mkfifo(message)
    project.start("resolve", "4", "--output", '"mine"')
    wait_until(job.is_locked)
    no_rulings = '{"type": "resolution", "batch": "none", "rulings": []}'
    return functools.cache(lambda: message.write_text(no_rulings))


def test_a_run_waits_for_resolve(project, let_resolve_end, monkeypatch):
    def sleep(seconds):
        let_resolve_end()
        time.sleep(seconds)

    monkeypatch.setattr(folder, "time", SimpleNamespace(**vars(time) | {"sleep": sleep}))
    assert batchrun.run("job.yaml").state == "complete"
    assert sorted(project.ran()) == list("0123")


def test_a_run_that_has_waited_in_vain_alerts(project, let_resolve_end, monkeypatch):
    monkeypatch.setattr(folder, "BRIEF_HOLD", 0)
    with pytest.raises(batchrun.JobLocked, match="still held by `resolve`"):
        batchrun.run("job.yaml")
    assert (project.folder / "alerted").exists()
