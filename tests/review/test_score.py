"""`batchrun score`, and `Batch.score`."""

import json

import pytest
from project import rows

import batchrun
from batchrun.review import score_batch

TASK = """
def task(row):
    if row["text"] == "fail":
        raise ValueError("no reply")
    if row["text"] == "skip":
        raise batchrun.Skip("not ours")
    return {"team": row["text"], "sure": True}
"""
TEAMS = {"team": ["billing", "shipping", "other"], "sure": "boolean"}
# What the task does, and the gold value.
NIGHT = [
    *[("billing", "billing"), ("billing", " BILLING"), ("billing", "Billing")],
    *[("billing", "shipping"), ("billing", "Shipping"), ("shipping", "shipping")],
    *[("other", "billing"), ("fail", "shipping"), ("skip", "billing"), ("other", " "), ("other", "other")],
]


def write_input(project, pairs):
    project.input([{"id": f"T{n}", "text": text, "Team": gold} for n, (text, gold) in enumerate(pairs)])


@pytest.fixture
def night(project):
    write_input(project, NIGHT)
    project.code(TASK)
    project.job({"output": TEAMS}, input={"ignore": ["team"]}, limits={"concurrency": 1})
    return project


def test_a_partial_batch_is_scored_as_it_stands(night):
    night.run("--limit", 10, code=1)
    found = night.json("score", "--gold", "team")
    assert found == batchrun.load("job").score("team")
    assert (found["gold"], found["field"], found["rows"], found["failed"]) == ("Team", "team", 8, 1)
    assert found["left_out"] == {"blank": 1, "pending": 1, "skipped": 1, "by_person": 0}
    assert (found["accuracy"], found["interval"]) == (0.5, pytest.approx([0.2152, 0.7848], abs=1e-4))
    assert [
        [one[name] for name in ("name", "support", "precision", "recall", "f1")] for one in found["classes"]
    ] == [
        ["shipping", 4, 1, 1 / 4, 2 / 5],
        ["billing", 4, 3 / 5, 3 / 4, 2 / 3],
        ["other", 0, 0, None, 0],
    ]
    assert found["macro_f1"] == pytest.approx((2 / 5 + 2 / 3) / 2)
    assert found["confusions"] == [
        {"gold": "shipping", "answer": "billing", "count": 2},
        {"gold": "billing", "answer": "other", "count": 1},
    ]
    printed = " ".join(night.cli("score", "--gold", "team").stdout.split())
    assert "Accuracy 50.0% (95% interval: 21.5% to 78.5%)" in printed
    assert "1, counted as wrong. Keys: T7 Left out 1 with blank gold, 1 pending, 1 skipped" in printed
    assert "2 shipping billing T3, T4" in printed


def test_corrected_gold_counts_and_a_persons_answer_does_not(night):
    first = batchrun.run("job.yaml", limit=10)
    for key in ("T3", "T7", "T10"):
        batchrun.resolve(key, output={"team": "shipping", "sure": True})
    found = first.score("team")
    assert (found["right"], found["rows"], found["failed"], found["left_out"]["by_person"]) == (4, 8, 1, 1)
    assert "A person has answered 2 rows" in found["warnings"][0]

    write_input(night, [*NIGHT[:6], ("other", "other"), ("other", "sales")])
    found = batchrun.run("job.yaml").score("team")
    assert (found["right"], found["rows"], first.score("team")["right"]) == (5, 8, 4)
    assert "The gold value of 1 row matches no choice in task.output: 'sales'." in found["warnings"]


def test_bad_requests_name_the_next_step(night):
    night.run("--limit", 1)
    assert "Did you mean 'Team'?" in night.json("score", "--gold", "teams", code=2)["error"]
    assert "with --field: team, sure" in night.cli("score", "--gold", "text", code=2).stderr
    assert "Did you mean 'sure'?" in night.cli("score", "--gold", "id", "--field", "sur", code=2).stderr
    assert "--field needs --gold" in night.cli("report", "--field", "team", code=2).stderr
    write_input(night, [("billing", ""), ("other", "other")])
    unscored = batchrun.run("job.yaml", batch="fresh", limit=1)
    with pytest.raises(batchrun.UsageError, match=r"1 with blank gold, 1 pending\. `batchrun resume`"):
        unscored.score("team")


def test_typed_and_missing_gold_in_json_lines(project):
    lines = [{"n": 1, "Gold": "YES"}, {"n": 2, "gold": 0}, {"n": 3, "gold": False}, {"n": 4}, {"gold": None}]
    project.write("in.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines) + "{broken\n[1]\n")
    found = batchrun.run(lambda row: row.get("n", 0) % 2 == 1, "in.jsonl").score("gold")
    assert (found["field"], found["right"], found["rows"], found["left_out"]["blank"]) == (None, 2, 3, 4)
    assert found["confusions"] == [{"gold": "false", "answer": "true", "count": 1}]


def test_a_batch_with_no_result_scores_zero(project):
    found = batchrun.run(lambda row: 1 / 0, rows(3)).score("text", field="label")
    assert (found["accuracy"], found["failed"], found["confusions"]) == (0, 3, [])


def test_free_text_is_scored_without_keeping_its_values(project, monkeypatch):
    monkeypatch.setattr(score_batch, "MOST_PAIRS", 5)

    def answer(row):
        if int(row["id"]) % 4 == 0:
            raise ValueError("no reply")
        return row["text"] if int(row["id"]) % 4 == 1 else f"not {row['text']}"

    found = batchrun.run(answer, rows(12)).score("text")
    assert (found["right"], found["failed"], found["rows"], found["classes"]) == (3, 3, 12, [])
    assert "too many different values" in found["warnings"][0]


@pytest.mark.parametrize(
    ("task", "reader"),
    [
        ({"command": "echo {{ text }}"}, None),
        ({"command": ["echo", "{{ Gold }}"]}, "task.command"),
        ({"prompt": "{{ text }}: which gold?"}, None),
        ({"prompt": "{{ row }}"}, "task.prompt"),
        ({"prompt": "{{ text }}", "system": {"file": "system.txt"}}, "task.system"),
        ({"steps": [{"name": "a", "prompt": "{{ row['gold'] }}"}]}, "task.steps.0.prompt"),
    ],
)
def test_a_task_that_reads_the_gold_column_is_named(project, server, task, reader):
    project.input([{"id": "1", "text": "a", "gold": "a"}])
    project.write("system.txt", "It is {{ gold }}.")
    model = {name: server.task()[name] for name in ("model", "base_url")}
    project.job(task if "command" in task else task | model)
    warnings = batchrun.run("job.yaml").score("gold")["warnings"]
    assert [warning.partition(" reads 'gold'")[0] for warning in warnings] == ([reader] if reader else [])
