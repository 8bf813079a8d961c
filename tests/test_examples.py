"""Every job in jobs/ runs."""

import json
import os
import sys
from pathlib import Path

import pytest
from project import nonzero
from protocols import use

import batchrun

JOBS = Path(__file__).parents[1] / "jobs"
TICKETS = {"succeeded": 11, "skipped": 1}
EXPECTED = {
    "orders": {"succeeded": 243, "retried": 30, "failed": 16, "skipped": 11},
    "barcodes": {"succeeded": 289, "failed": 11},
    # One ticket names an order that does not exist, so its optional step fails.
    "replies": {"succeeded": 10, "retried": 1, "skipped": 1},
    "people": {"succeeded": 3},
    "refunds": {"succeeded": 10, "failed": 1, "skipped": 1},
    **dict.fromkeys(
        ("triage", "support", "framework", "script_agent", "pool", "overnight", "vectors"), TICKETS
    ),
}
LIMITED_ONCE = """#!/bin/sh
mkdir "$0.limited" 2>/dev/null && echo "Usage limit reached. Try again in 50ms" && exit 1
echo Hello.
"""
# It needs a repository, and is run in workspaces/test_workspaces.py.
RUN_ELSEWHERE = {"docstrings"}


def reply(call):
    asked = json.dumps(call.body)
    if '"refund"' in asked and "charged twice" in call.prompt and len(call.results) < 2:
        return [use("find_order", order_id="A-1004"), use("refund", order_id="A-1004", reason="twice")][
            len(call.results)
        ]
    answers = [
        {"reply": "Done.", "needs_a_person": False},
        {"team": "other", "urgent": False},
        {"mood": "calm"},
        {"people": []},
    ]
    return next((json.dumps(answer) for answer in answers if list(answer)[-1] in asked), "Hello.")


@pytest.mark.parametrize("job", sorted({path.stem for path in JOBS.glob("*.yaml")} - RUN_ELSEWHERE))
def test_an_example_runs(project, server, backup, embedder, monkeypatch, job):
    server.reply = reply
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    model = (
        ("--model", "m", "--base-url", server.url)
        if job in ("triage", "support", "framework", "script_agent", "replies", "refunds", "people")
        else ()
    )
    if job == "vectors":
        model = ("--base-url", embedder.url)
    if job == "pool":
        model = ("--model", "m", "--set", f"task.endpoints.0.base_url={server.url}")
        model += ("--set", f"task.endpoints.1.base_url={backup.url}")
    if job == "overnight":
        project.write("bin/claude", LIMITED_ONCE).chmod(0o755)
        monkeypatch.setenv("PATH", str(project.folder / "bin"), prepend=os.pathsep)
    summary = project.json(
        "run", JOBS / f"{job}.yaml", *model, "--state", "state", code=int("failed" in EXPECTED[job])
    )
    assert nonzero(summary["counts"]) == EXPECTED[job]
    assert (project.folder / "refunds.csv").exists() == (job == "support")
    if job == "refunds":
        approved = batchrun.approve("T-101", state="state")
        assert nonzero(batchrun.resume(approved).counts) == TICKETS
        assert "A-1004" in (project.folder / "refunds.csv").read_text()
