"""`task.cascade` with `first: local`, through the command."""

import asyncio
import json
import os
import random
import sqlite3

import pytest
from model_server import error
from project import QUICK, nonzero, read_csv
from tickets import OUTPUT, knowing, tickets

import batchrun

ROWS = 1500
# The test server reports 10 input and 2 output tokens, so a call costs a cent.
PRICE = {"input": 1000, "output": 0}
MODEL = "local/dear"
# On one worker, so that scikit-learn is imported only for that one.
pytestmark = pytest.mark.xdist_group("cascade")


@pytest.fixture(autouse=True)
def preload(project):
    project.preload = ("batchrun.feeds.cascade.local_guesser",)


def set_up(project, server, records, cascade=None, task=None, **settings):
    project.input(records)
    server.reply = knowing(records)
    own = {"prompt": "{{ text }}", "model": MODEL, "base_url": server.url, "output": OUTPUT, "price": PRICE}
    if cascade is not False:
        own["cascade"] = {"embeddings": "none", **(cascade or {})}
    project.job(own | (task or {}), retry=QUICK, **{"limits": {"concurrency": 8}, **settings})


def results(summary):
    return read_csv(summary["files"]["results"])


def agreement(rows):
    right = [
        (row["topic"], row["urgent"].lower()) == (row["gold"], row["gold_urgent"].lower()) for row in rows
    ]
    return sum(right) / len(rows)


def guessed(rows):
    return [row for row in rows if row["_by"] == "local"]


def test_most_rows_of_a_sorted_input_are_guessed_and_the_summary_adds_up(project, server):
    set_up(project, server, tickets(ROWS))
    summary = project.run()
    rows, calls = results(summary), len(server.calls)
    assert nonzero(summary["counts"]) == {"succeeded": ROWS}
    assert calls < 0.45 * ROWS and max(server.prompts.values()) == 1
    assert {row["text"] for row in rows if row["_by"] == MODEL} == set(server.prompts)
    assert len(guessed(rows)) == ROWS - calls == summary["cascade"]["calls_saved"]
    assert 0.95 <= summary["cascade"]["agreement_at_least"] <= agreement(rows) < 1
    assert summary["cascade"]["saved_usd"] == pytest.approx(0.01 * (ROWS - calls))
    assert summary["cost_usd"] == pytest.approx(0.01 * calls)

    again = project.cli("run", "job.yaml").stderr
    assert len(server.calls) == calls
    assert f"{ROWS - calls:,} calls saved" in again and "95% confidence" in again
    exported = project.cli("export", "--format", "jsonl", "--where", "_by == 'local'").stdout.splitlines()
    assert [json.loads(line)["by"] for line in exported] == ["local"] * (ROWS - calls)

    project.cli("report", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    assert "Agreement by class" in page and all(topic in page for topic in OUTPUT["topic"])

    wrong = next(row for row in guessed(rows) if row["topic"] != row["gold"])
    assert "local" in project.cli("show", wrong["id"]).stdout
    redone = next(
        row for row in results(project.json("retry", "--key", wrong["id"])) if row["id"] == wrong["id"]
    )
    assert (redone["topic"], redone["_by"], redone["_status"]) == (wrong["gold"], MODEL, "succeeded")
    assert len(server.calls) == calls + 1


def test_later_nights_pay_for_little_and_leave_unchanged_rows_alone(project, server):
    first = tickets(ROWS)
    set_up(project, server, first)
    before = {row["id"]: row for row in results(project.run())}
    first_night = len(server.calls)

    first[0]["text"] += " edited"
    set_up(project, server, first)
    server.prompts.clear()
    project.run()
    assert list(server.prompts) == [first[0]["text"]]

    new = tickets(ROWS, start=ROWS)
    set_up(project, server, first + new)
    server.prompts.clear()
    summary = project.run()
    rows = results(summary)
    assert set(server.prompts) <= {ticket["text"] for ticket in new}
    assert 0 < len(server.prompts) < first_night
    assert rows[1:ROWS] == [before[ticket["id"]] for ticket in first[1:]]
    assert 0.95 <= summary["cascade"]["agreement_at_least"] <= agreement(rows)

    set_up(project, server, [ticket | {"note": "new column"} for ticket in first + new])
    answered = {row["text"] for row in rows if row["_by"] == MODEL}
    server.prompts.clear()
    rows = results(project.run())
    assert not answered & set(server.prompts) and len(server.prompts) < first_night
    assert answered < {row["text"] for row in rows if row["_by"] == MODEL}
    assert agreement(rows) >= 0.95


def test_what_was_learnt_is_not_trusted_when_the_model_answers_otherwise(project, server):
    set_up(project, server, tickets(600))
    project.run()
    swapped = {"billing": "delivery", "delivery": "account", "account": "billing"}
    set_up(
        project, server, [ticket | {"gold": swapped[ticket["gold"]]} for ticket in tickets(600, start=600)]
    )
    assert agreement(results(project.run())) >= 0.95


def test_guesses_are_done_again_when_their_audit_no_longer_proves_enough(project, server):
    records = tickets(ROWS, unclear=0.2)
    set_up(project, server, records)
    rows = results(project.run())
    wrong = {row["id"] for row in guessed(rows) if row["topic"] != row["gold"]}
    assert len(wrong) > 5

    set_up(project, server, [ticket for ticket in records if ticket["id"] in wrong])
    assert agreement(results(project.run())) >= 0.95

    set_up(project, server, records, {"agreement": 0.995})
    summary = project.run()
    assert 0.995 <= summary["cascade"]["agreement_at_least"] <= agreement(results(summary))

    set_up(project, server, records, False)
    summary = project.run()
    assert summary["cascade"] is None and agreement(results(summary)) == 1
    assert len(server.calls) == len(server.prompts) == ROWS


def test_an_edited_task_learns_afresh(project, server):
    records = tickets(600)
    set_up(project, server, records)
    project.run()
    set_up(
        project, server, [ticket | {"gold": "account"} for ticket in records], task={"system": "Be brief."}
    )
    project.input(records)
    assert "task.system" in project.cli("run", "job.yaml", code=2).stderr
    rows = results(project.run("--redo"))
    assert {row["topic"] for row in rows} == {"account"} and len(guessed(rows)) > 300


def audits(project):
    with sqlite3.connect(f"file:{project.folder}/batches/job/checkpoint.db?mode=ro", uri=True) as db:
        return db.execute("SELECT id, most_wrong FROM audits").fetchall()


def test_kills_repeat_only_calls_in_flight_and_never_redraw_the_audit(project, server):
    records = tickets(ROWS)
    set_up(project, server, records)
    knows, held = knowing(records), []

    def holding_from(is_time):
        async def reply(call):
            if held or is_time():
                held.append(call.prompt)
                await asyncio.Event().wait()
            return knows(call)

        held.clear()
        server.reply = reply

    holding_from(lambda: len(server.calls) > 100)
    project.kill_when(lambda: len(held) >= 8)
    repeated = set(held)
    holding_from(lambda: audits(project))
    project.kill_when(lambda: held)
    repeated |= set(held)
    assert audits(project) == [(1, None)]
    assert "local" not in project.cli("export").stdout.replace(MODEL, "")

    server.reply = knows
    rows = results(project.run())
    assert [audit_id for audit_id, _ in audits(project)] == [1]
    assert len(server.calls) - len(server.prompts) <= 16
    assert repeated <= {row["text"] for row in rows if row["_by"] == MODEL}
    assert agreement(rows) >= 0.95 and len(guessed(rows)) > ROWS / 2


def test_a_budget_holds_and_no_guess_is_written_without_its_audit(project, server):
    set_up(project, server, tickets(ROWS))
    summary = project.run("--set", "limits.max_cost=2", code=3)
    assert summary["stop_reason"] == "max_cost" and len(server.calls) <= 200
    assert summary["counts"]["succeeded"] == len(server.calls) and not guessed(results(summary))
    summary = project.json("resume", "--set", "limits.max_cost=100")
    assert summary["state"] == "complete" and max(server.prompts.values()) == 1
    assert agreement(results(summary)) >= 0.95


def test_answers_that_cannot_be_learnt_come_from_the_model(project, server):
    chance = random.Random(1)
    records = [ticket | {"gold": chance.choice(OUTPUT["topic"])} for ticket in tickets(400)]
    set_up(project, server, records)
    assert agreement(results(project.run())) >= 0.95
    assert 360 < len(server.calls) == len(server.prompts)


@pytest.mark.parametrize(("count", "target"), [(5, 0.95), (400, 1)])
def test_where_no_audit_could_pass_the_model_does_every_row(project, server, count, target):
    set_up(project, server, tickets(count), {"agreement": target, "embeddings": "no/such-folder-is-read"})
    summary = project.run()
    assert [row["_by"] for row in results(summary)] == [MODEL] * count
    assert (summary["cascade"]["calls_saved"], summary["cascade"]["agreement_at_least"]) == (0, 1)


def test_rows_that_the_model_fails_on_count_against_the_guesses(project, server):
    records = tickets(ROWS, unclear=0)
    set_up(project, server, records, stop={"failure_rate": 1})
    refused = {ticket["text"] for ticket in random.Random(2).sample(records, ROWS // 5)}
    knows = knowing(records)
    server.reply = lambda call: error(400) if call.prompt in refused else knows(call)
    rows = results(project.run(code=1))
    assert sum(row["text"] in refused for row in guessed(rows)) <= 0.05 * ROWS
    server.reply = knows
    assert nonzero(project.json("retry")["counts"]).keys() == {"succeeded", "retried"}


def test_a_guess_meets_check_and_a_blank_row_is_still_skipped(project, server):
    records = tickets(600, unclear=0)
    for ticket in records[::50]:
        ticket["text"] = ""
    set_up(project, server, records, task={"check": "tasks.py:check"}, stop={"failure_rate": 1})
    project.code("""
        def check(output, row):
            assert not row["id"].endswith("77")
    """)
    rows = results(project.run(code=1))
    assert len(guessed(rows)) > 200
    assert {row["_status"] for row in rows if not row["text"]} == {"skipped"}
    assert {row["_status"] for row in rows if row["id"].endswith("77") and row["text"]} == {"failed"}


def test_a_sample_is_the_models_own_work_and_the_full_run_builds_on_it(project, server):
    set_up(project, server, tickets(600))
    assert not guessed(results(project.run("--sample", "150")))
    assert len(server.calls) == 150
    assert len(guessed(results(project.run()))) > 150 and max(server.prompts.values()) == 1


def test_the_library_guesses_an_output_that_is_one_choice(project, server):
    records = tickets(600, unclear=0)
    topics = {ticket["text"]: ticket["gold"] for ticket in records}
    server.reply = lambda call: topics[call.prompt]
    task = {"prompt": "{{ text }}", "model": MODEL, "base_url": server.url, "output": OUTPUT["topic"]}
    frame = batchrun.run({"task": task | {"cascade": {"embeddings": "none"}}}, records).to_pandas()
    assert (frame["_by"] == "local").sum() == 600 - len(server.calls) > 300
    assert (frame["output"] == frame["gold"]).mean() >= 0.95


@pytest.fixture
def embedding_folder(project):
    """A model whose vector for a word is that word's row of a table. Synonyms have the same one."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    import numpy as np
    from tokenizers import Tokenizer, models, pre_tokenizers

    chance = random.Random(3)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(600)]
    (project.folder / "model/onnx").mkdir(parents=True)
    vocabulary = {word: number for number, word in enumerate(["?", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(project.folder / "model/tokenizer.json")
    table = np.eye(3, dtype="float32")[[0, *(number % 3 for number in range(len(words)))]]
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node("Gather", ["table", "input_ids"], ["vectors"])],
        "lookup",
        [make.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["rows", "tokens"])],
        [make.make_tensor_value_info("vectors", onnx.TensorProto.FLOAT, ["rows", "tokens", 3])],
        [onnx.numpy_helper.from_array(table, "table")],
    )
    model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)])
    onnx.save(model, project.folder / "model/onnx/model.onnx")
    return words


def test_an_embedding_model_links_texts_that_share_no_word(project, server, embedding_folder):
    records = [
        {"id": word, "text": " ".join([word] * (1 + number % 4)), "gold": OUTPUT["topic"][number % 3]}
        | {"gold_urgent": False}
        for number, word in enumerate(embedding_folder)
    ]
    set_up(project, server, records, {"embeddings": "model"})
    rows = results(project.run())
    assert len(guessed(rows)) > 350 and agreement(rows) == 1


def test_without_the_usual_embedding_model_it_says_so_and_a_named_one_stops_the_run(project, server):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(project.folder / "hub")}
    set_up(project, server, tickets(400), {"embeddings": "no-such-folder"})
    stopped = project.run(code=3, env=offline)
    assert "task.cascade.embeddings: no-such-folder" in stopped["stop_message"] and not server.calls
    done = project.cli("run", "job.yaml", "--set", "task.cascade.embeddings=null", env=offline)
    assert "words alone" in done.stderr and len(server.calls) < 400


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ({"output": {"topic": ["a", "b"], "why": "string"}}, "task.output.why"),
        ({"output": {"tags": [["a", "b"]]}}, "task.output.tags"),
        ({"cascade": {"agreement": 95}}, "task.cascade.agreement is 95"),
        ({"cascade": {"agrement": 0.9}}, "agreement"),
        ({"cascade": "local"}, "task.cascade"),
        ({"samples": 3}, "samples"),
        ({"via": "batch"}, "via: batch"),
        ({"attachments": ["{{ text }}"]}, "attachments"),
        ({"reflect": True}, "reflect"),
    ],
)
def test_a_task_that_cannot_be_guessed_is_refused(project, server, task, named):
    set_up(project, server, tickets(5), task=task)
    assert named in project.cli("run", "job.yaml", code=2).stderr and not server.calls
