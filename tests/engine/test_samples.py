"""`--sample N` takes the same random rows each time."""

import json

import pytest
from project import rows

import batchrun

TEXTS = [{"team": "ab"[number % 2], "text": f"row {number}"} for number in range(200)]


def drawn(tmp_path, records, size=20, **settings):
    """The texts that a first run would take."""
    seen = []

    def task(row):
        seen.append(row["text"])
        return 1

    state = tmp_path / f"state-{len(list(tmp_path.iterdir()))}"
    batchrun.run(task, records, sample=size, state=state, **settings)
    return seen


def test_a_sample_runs_once_and_is_part_of_larger_ones_and_of_the_whole(project, server):
    project.input(rows(100))
    project.job(server.task())
    forecast = project.run("--sample", 10, "--dry-run")
    assert (forecast["rows"]["total"], forecast["sampled_from"], forecast["calls"]["paid"]) == (10, 100, 10)
    summary = project.run("--sample", 10)
    assert (summary["state"], summary["counts"]["succeeded"]) == ("partial", 10)
    first = set(server.prompts)
    assert first != {f"row {number}" for number in range(10)}
    project.run("--sample", 10)
    assert len(server.calls) == 10
    assert "a sample of 30 of 100: 0 new, 0 changed, 20 unfinished, 10 reused" in (
        project.cli("run", "--sample", 30, "--dry-run").stdout
    )
    project.run("--sample", 30)
    assert len(server.calls) == 30
    assert project.run("--sample", 10**30)["state"] == "complete"
    assert (len(server.calls), len(server.prompts)) == (100, 100)
    assert {story["input"]["text"] for story in project.json("try", "--sample", 10)["items"]} == first
    tried = {story["input"]["text"] for story in project.json("try")["items"]}
    assert len(tried) == 5 and tried < first
    assert [story["key"] for story in project.json("try", "--limit", 7)["items"]] == list("0123456")


@pytest.mark.parametrize("settings", [{}, {"key": "text"}])
def test_a_sample_outlasts_changes_to_the_input(tmp_path, settings):
    first = set(drawn(tmp_path, TEXTS, **settings))
    wider = [row | {"note": f"a longer note, {number}"} for number, row in enumerate(TEXTS[::-1])]
    assert set(drawn(tmp_path, wider[::-1], **settings)) == first
    assert set(drawn(tmp_path, TEXTS[::-1], **settings)) == first
    grown = [{"team": "a", "text": f"new {number}"} for number in range(20)] + TEXTS
    assert {text for text in drawn(tmp_path, grown, **settings) if text.startswith("row")} <= first
    edited = [row | {"text": "edited"} if row["text"] == min(first) else row for row in TEXTS]
    assert len(first & set(drawn(tmp_path, edited, **settings))) == 19


def test_a_prompts_sample_outlasts_a_new_first_column_and_another_format(project, server):
    project.input(TEXTS)
    project.write("job.yaml", json.dumps({"task": server.task()}))
    project.run("in.csv", "--sample", 20)
    numbered = [{"n": number, "TEXT": row["text"]} for number, row in enumerate(TEXTS)]
    project.write("in.jsonl", "\n".join(map(json.dumps, numbered)))
    assert project.run("in.jsonl", "--sample", 20)["replayed"] == 20
    assert len(server.calls) == 20


def test_equal_rows_are_drawn_independently(tmp_path):
    seen = drawn(tmp_path, [{"text": "common"}] * 600 + [{"text": "other"}] * 200, 200)
    assert len(seen) == 200 and 130 <= seen.count("common") <= 170


def test_skipped_rows_take_no_place_in_a_sample(tmp_path):
    seen = drawn(tmp_path, TEXTS, input={"skip_if": "team == 'a'"})
    assert len(seen) == 20 and all(int(text[4:]) % 2 for text in seen)
    with pytest.raises(batchrun.UsageError, match="sample"):
        drawn(tmp_path, TEXTS, 0)
