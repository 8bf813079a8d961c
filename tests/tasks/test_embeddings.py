"""`task.embed`: rows share requests, and each still has an outcome of its own."""

import asyncio
import json
import math
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from embedding_server import EmbeddingServer, embeddings, vector_of
from model_server import error
from project import QUICK, nonzero, read_csv, rows

import batchrun
from batchrun import float_text

# A dollar for a thousand tokens.
PRICE = {"input": 1000}


def run(project, task, records, code=0, **settings):
    project.input(records)
    project.job(task, **{"retry": QUICK, **settings})
    return project.run(code=code)


def results(summary):
    return read_csv(summary["files"]["results"])


def errors(summary):
    """Of the rows with no result. Every other row has to have its own vector."""
    found = results(summary)
    assert all(json.loads(row["output"]) == vector_of(row["text"]) for row in found if row["output"])
    return {row["id"]: row["_error"] for row in found if not row["output"]}


def test_rows_share_requests_and_their_cost(project, embedder):
    records = [*rows(599), {"id": "blank", "text": " "}, {"id": "long", "text": "word " * 99 + "end"}]
    summary = run(project, embedder.task(price=PRICE), records)
    assert errors(summary) == {"blank": "Skip: every value that task.embed reads is blank: text"}
    assert sorted(embedder.sizes) == [88, 256, 256]
    assert summary["tokens"]["input"] == 1298 and summary["cost_usd"] == pytest.approx(1.298)
    with closing(sqlite3.connect(summary["files"]["checkpoint"])) as db:
        totals = db.execute("SELECT sum(input_tokens), sum(cost_usd) FROM results").fetchone()
        assert totals == pytest.approx((1298, 1.298))
        assert db.execute("SELECT key FROM results ORDER BY cost_usd DESC").fetchone() == ("long",)


def test_long_texts_make_smaller_requests(project, embedder):
    run(project, embedder.task(), [{"id": n, "text": f"{n}" + "é" * 60_000} for n in range(5)])
    assert sorted(embedder.sizes) == [1, 2, 2]


def test_a_row_replays_its_vector_whatever_it_was_sent_with(project, embedder):
    run(project, embedder.task(), rows(5))
    changed = [row | {"note": "new"} for row in rows(6)[::-1]]
    changed[2]["text"] = "edited"
    project.input(changed)
    assert project.run("--dry-run")["calls"]["paid"] == 2
    summary = project.run()
    assert not errors(summary) and summary["replayed"] == 4
    assert embedder.requests[1]["input"] == ["row 5", "edited"]
    project.job(embedder.task(embed="{{ text|trim }}"))
    assert "task.embed" in project.cli("run", "job.yaml", code=2).stderr
    assert project.run("--redo")["replayed"] == 6 and len(embedder.requests) == 2


def test_dedupe_sends_a_text_once(project, embedder):
    summary = run(project, embedder.task(dedupe=True), [{"id": n, "text": "ab"[n % 2]} for n in range(20)])
    assert not errors(summary) and embedder.embedded == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "no", "BadRequest"),
        (400, "Invalid 'input[3]': maximum input length is 8192 tokens.", "TooLong"),
        (500, "input (900 tokens) is too large to process. increase the physical batch size", "TooLong"),
        (500, "unsupported value: NaN", "Server"),
    ],
)
def test_one_bad_row_fails_alone(project, embedder, status, message, kind):
    embedder.instead = lambda texts: error(status, message) if "row 41" in texts else None
    summary = run(project, embedder.task(), rows(300), code=1)
    assert errors(summary) == {"41": f"{kind}: HTTP {status}: {message}"}
    assert nonzero(summary["counts"]) == {"succeeded": 299, "failed": 1}
    assert len(embedder.requests) <= 20 and set(embedder.embedded.values()) == {1}


def test_a_row_that_hangs_its_request_times_out_alone(project, embedder):
    embedder.instead = lambda texts: asyncio.sleep(60) if "row 1" in texts else None
    summary = run(project, embedder.task(timeout=0.5), rows(2), code=1, retry={"attempts": 1, **QUICK})
    assert errors(summary)["1"].startswith("Timeout") and ["row 0"] in [r["input"] for r in embedder.requests]


def test_the_size_that_a_server_takes_is_learnt(project, embedder):
    embedder.instead = lambda texts: error(413, "batch size > maximum 32") if len(texts) > 32 else None
    records = [{"id": n, "text": f"row {n:04}"} for n in range(2048)]
    summary = run(project, embedder.task(), records, limits={"concurrency": 1})
    assert nonzero(summary["counts"]) == {"succeeded": 2048} and not errors(summary)
    assert sum(size > 32 for size in embedder.sizes) <= 14 and len(embedder.sizes) < 90


@pytest.mark.parametrize("encoding", ["base64", "float"])
def test_a_bad_vector_is_no_result(project, embedder, encoding):
    odd = {"row 0": [1.0, 2.0], "row 1": [1.0, math.nan, 2.0], "row 2": [0.0] * 3, "row 3": []}
    embedder.vector = lambda text: odd.get(text, vector_of(text))
    summary = run(project, embedder.task(params={"encoding_format": encoding}), rows(12), code=1)
    found = errors(summary)
    assert found["0"] == "Invalid: the vector has 2 numbers, but the others have 3"
    assert [message.partition(":")[0] for message in found.values()] == ["Invalid"] * 2 + ["Empty"] * 2
    assert embedder.embedded["row 4"] == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[1:],
        lambda data: data + data[:1],
        lambda data: [entry | {"index": entry["index"] + 1} for entry in data],
        lambda data: [entry | {"embedding": [entry["embedding"]]} for entry in data],
    ],
)
def test_a_reply_that_does_not_match_its_request_is_no_result(project, embedder, spoil):
    embedder.instead = lambda texts: (reply := embeddings(texts)) | {"data": spoil(reply["data"])}
    summary = run(project, embedder.task(), rows(3), code=1)
    assert [message.partition(":")[0] for message in errors(summary).values()] == ["Invalid"] * 3


def test_vectors_with_no_index_are_not_guessed_at(project, embedder):
    def without_indexes(texts):
        return {"data": [{"embedding": entry["embedding"]} for entry in embeddings(texts)["data"]]}

    embedder.instead = without_indexes
    assert not errors(run(project, embedder.task(), rows(3)))


def test_the_dimension_cannot_change_overnight_or_differ_from_the_one_asked_for(project, embedder):
    run(project, embedder.task(), rows(5))
    embedder.vector = lambda text: [1.0, 2.0]
    assert "earlier results have 3" in errors(run(project, embedder.task(), rows(6), code=1))["5"]
    project.input([row | {"note": "new"} for row in rows(6)[::-1]])
    assert list(errors(project.run(code=1))) == ["5"]
    assert nonzero(project.run("--batch", "afresh")["counts"]) == {"succeeded": 6}
    summary = run(project, embedder.task(params={"dimensions": 8}), rows(1), code=1, name="other")
    assert "task.params.dimensions is 8" in errors(summary)["0"]


def test_a_server_that_refuses_base64_is_asked_for_numbers(project, embedder):
    refusal = "encoding_format must be float"
    embedder.instead = lambda _: error(400, refusal) if "encoding_format" in embedder.requests[-1] else None
    assert not errors(run(project, embedder.task(), rows(5))) and embedder.sizes == [5, 5]


@pytest.mark.parametrize("model", ["ollama/m", "m"])
def test_ollama_is_told_not_to_cut_a_text(project, embedder, model):
    embedder.ollama_context = 10
    records = [*rows(3), {"id": "long", "text": "more than ten characters"}]
    found = errors(run(project, embedder.task(model=model, params={"num_ctx": 10}), records, code=1))
    assert list(found) == ["long"] and found["long"].startswith("TooLong")
    assert embedder.requests[0]["options"] == {"num_ctx": 10}


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_meets_a_busy_server_is_not_split(project, embedder, status):
    embedder.instead = lambda texts: error(status) if len(embedder.requests) == 1 else None
    summary = run(project, embedder.task(), rows(100), retry={"wait": 0.2})
    assert not errors(summary) and embedder.sizes[0] == 100
    assert len(embedder.sizes) < 10 and set(embedder.embedded.values()) == {1}


def test_a_usage_limit_pauses_the_job(project, embedder):
    embedder.instead = lambda texts: error(400, "usage limit") if len(embedder.requests) < 3 else None
    rule = {"matches": "usage limit", "then": "pause", "wait": 0.05}
    summary = run(project, embedder.task(), rows(50), errors=[rule])
    assert nonzero(summary["counts"]) == {"succeeded": 50} and len(embedder.sizes) < 10


def test_rpm_counts_requests(project, embedder):
    # A request for each row would take ten minutes.
    assert not errors(run(project, embedder.task(), rows(600), limits={"rpm": 120, "max_runtime": 30}))


def test_a_dead_key_stops_the_run_and_fails_no_row(project, embedder):
    embedder.instead = lambda texts: error(401)
    summary = run(project, embedder.task(), rows(600), code=3)
    assert nonzero(summary["counts"]) == {"pending": 600} and max(embedder.sizes) == 256


def test_an_outage_fails_no_row(project, embedder):
    embedder.instead = lambda texts: error(500) if len(embedder.requests) <= 30 else None
    summary = run(project, embedder.task(), rows(600), breaker={"cooldown": 0.01})
    assert nonzero(summary["counts"]) == {"succeeded": 600} and not errors(summary)


@pytest.mark.parametrize("way", ["pool", "fallback"])
def test_another_server_takes_over_from_one_that_is_down(project, embedder, way):
    with closing(EmbeddingServer()) as down:
        down.stop()
        if way == "pool":
            task = {"embed": "{{ text }}", "model": "m"}
            task["endpoints"] = [{"base_url": down.url}, {"base_url": embedder.url}]
            summary = run(project, task, rows(600))
        else:
            summary = run(project, down.task(), rows(600), fallback=[{"base_url": embedder.url}])
    assert not errors(summary) and len(embedder.sizes) < 20


def test_a_budget_holds_from_the_first_request(project, embedder):
    summary = run(project, embedder.task(price=PRICE), rows(300), code=3, limits={"max_cost": 0.3})
    assert summary["stop_reason"] == "max_cost" and 0.25 < summary["cost_usd"] <= 0.3
    assert summary["counts"]["succeeded"] == len(embedder.embedded)


def test_a_kill_repeats_only_the_requests_in_flight(project, embedder):
    embedder.instead = lambda texts: asyncio.sleep(60) if len(embedder.requests) == 3 else None
    project.input(rows(900))
    project.job(embedder.task(), limits={"concurrency": 1})
    project.kill_when(lambda: len(embedder.requests) == 3)
    assert not errors(project.run())
    assert set(embedder.embedded.values()) == {1} and sum(embedder.sizes) == 900 + 256


def test_try_projects_the_cost_but_no_time(project, embedder):
    project.input(rows(1000))
    project.job(embedder.task(price=PRICE))
    printed = project.cli("try", "job.yaml").stdout
    assert "about 2,000 tokens; $2" in printed and "for all" not in printed


def test_via_batch(project, embedder):
    summary = run(project, embedder.task(via="batch", price=PRICE), [*rows(10), {"id": "blank", "text": ""}])
    assert list(errors(summary)) == ["blank"]
    assert (len(embedder.embedded), len(embedder.submitted)) == (3, 7)
    assert summary["cost_usd"] == pytest.approx(0.002 * (3 + 7 / 2))
    project.input([row | {"note": "new"} for row in rows(10)])
    assert project.run()["replayed"] == 10


def test_steps_share_requests_too(project, embedder):
    project.code("def shout(row): return row['text'].upper()")
    steps = [{"name": "plain", "embed": "{{ text }}"}, {"name": "shout", "python": "tasks.py:shout"}]
    steps.append({"name": "vector", "embed": "{{ steps.shout }}"})
    summary = run(project, {"model": "m", "base_url": embedder.url, "steps": steps}, rows(100))
    assert [json.loads(row["output"]) for row in results(summary)] == [
        vector_of(f"ROW {n}") for n in range(100)
    ]
    assert embedder.sizes[0] == 100


def test_each_chunk_of_a_document_gets_a_vector(project, embedder):
    step = {"name": "vectors", "for_each": "text.split()", "embed": "{{ item }}"}
    job = {
        "task": {"model": "m", "base_url": embedder.url, "steps": [step]},
        "results": {"explode": "output"},
    }
    words = [f"w{n}" for n in range(200)]
    frame = batchrun.run(job, [{"text": " ".join(words[:150])}, {"text": " ".join(words[150:])}]).to_pandas()
    assert [vector.tolist() for vector in frame["output"]] == list(map(vector_of, words))
    assert len(embedder.sizes) < 5, embedder.sizes


def test_parquet_and_pandas_have_vectors(project, embedder):
    records = [{"text": "a", "scores": [0.5]}, {"text": "", "scores": [1.5]}]
    batch = batchrun.run({"task": embedder.task()}, records, output="out.parquet")
    assert pq.read_table("out.parquet")["output"].to_pylist() == [vector_of("a"), None]
    assert str(pq.read_schema("out.parquet").field("output").type.value_type) == "float"
    frame = batch.to_pandas()
    assert frame["output"][0].tolist() == vector_of("a") and frame["scores"][0] == [0.5]


@pytest.mark.parametrize("other", [[0.5, "a.b"], [0.5, True], [[0.5]], [0.5, 2**60 + 1], 0.5])
def test_parquet_takes_only_a_list_of_fractions_for_a_vector(project, other):
    outputs = [[0.5, 1.5], other]
    batchrun.run(lambda row: row["value"], [{"value": each} for each in outputs], output="out.parquet")
    assert list(map(json.loads, pq.read_table("out.parquet")["output"].to_pylist())) == outputs


def test_vectors_go_into_a_table(project, embedder):
    def table():
        with closing(sqlite3.connect("out.db")) as db:
            return {
                str(key): json.loads(output) for key, output in db.execute("SELECT id, output FROM vectors")
            }

    def expected():
        return {str(row["id"]): vector_of(row["text"]) for row in records}

    records, to = rows(5), {"to": "out.db", "table": "vectors"}
    assert run(project, embedder.task(), records, results=to)["table"]["written"] == 5
    assert table() == expected()
    records[2]["text"] = "edited"
    assert run(project, embedder.task(), records, results=to)["table"]["written"] == 1
    assert table() == expected()


def test_a_vector_is_stored_once(project, embedder):
    numbers = np.random.default_rng(0).normal(size=1536).astype("<f4") / 39
    embedder.vector = lambda text: numbers.tolist()
    summary = run(project, embedder.task(), rows(200))
    assert Path(summary["files"]["checkpoint"]).stat().st_size < 7 * 1536 * 200
    with closing(sqlite3.connect(summary["files"]["checkpoint"])) as db:
        (output,) = db.execute("SELECT DISTINCT output FROM results").fetchone()
    assert output == numbers.tobytes()
    assert "...] (1,536 numbers" in project.cli("show", "0").stdout
    assert all((np.array(json.loads(row["output"]), "<f4") == numbers).all() for row in results(summary))


def test_every_command_reads_a_stored_vector_as_json(project, embedder):
    # Its first byte is "{", as that of a JSON object is.
    first = np.frombuffer(b"{\0\x80?", "<f4").item()
    embedder.vector = lambda text: [first, len(text)]

    def is_vector_of(text, output):
        return np.array(output, "<f4").tolist() == [first, len(text)]

    before = run(project, embedder.task(), [{"id": "a", "text": "x"}, {"id": "gone", "text": "xx"}])
    run(project, embedder.task(), [{"id": "a", "text": "xxx"}, {"id": "new", "text": "xxxx"}])
    assert is_vector_of("xxx", project.json("show", "a")["output"])
    assert is_vector_of("xxx", project.json("try", "job.yaml", "-n", "1")["items"][0]["output"])
    lines = project.cli("export", "--format", "jsonl").stdout.splitlines()
    assert is_vector_of("xxxx", json.loads(lines[1])["output"])
    changes = {each["key"]: each for each in project.json("diff", before["batch"], "job.yaml")["rows"]}
    assert is_vector_of("x", changes["a"]["before"]["output"])
    assert is_vector_of("xxx", changes["a"]["after"]["output"])
    assert is_vector_of("xx", changes["gone"]["before"]["output"])
    assert is_vector_of("xxxx", changes["new"]["after"]["output"])
    project.cli("report", "-o", "report.html")

    project.cli("export", "--where", "id == 'a'", "-o", "review.csv")
    assert is_vector_of("xxx", json.loads(read_csv("review.csv")[0]["output"]))
    for wrong in ('"text"', "[1.5]", "[1.5, 2, 3]", '[1.5, "2"]'):
        assert "a list of 2 numbers" in project.cli("resolve", "a", "--output", wrong, code=2).stderr
    project.cli("resolve", "a", "--output", "[1.5, 2]")
    assert is_vector_of("xxx", project.json("show", "a")["replaced"])
    project.cli("export", "-o", "mixed.parquet")
    assert pq.read_table("mixed.parquet")["output"].to_pylist() == [[1.5, 2], [first, 4]]
    assert str(pq.read_schema("mixed.parquet").field("output").type.value_type) == "float"
    project.cli("resolve", "a", "--undo")
    assert is_vector_of("xxx", project.json("show", "a")["output"])

    embedder.vector = lambda text: [0, 0]
    summary = run(project, embedder.task(), [{"id": "a", "text": "edited"}], fallback=[{"cached": "1d"}])
    assert is_vector_of("xxx", json.loads(results(summary)[0]["output"]))


def test_check_and_a_later_step_get_a_vector_as_a_list(project, embedder):
    project.code("def is_short(output, row): return output[0] < 3")
    records = [{"id": 1, "text": "ab"}, {"id": 2, "text": "abcd"}]
    assert list(errors(run(project, embedder.task(check="tasks.py:is_short"), records, code=1))) == ["2"]

    def two_steps(second):
        steps = [{"name": "first", "embed": "{{ text }}"}, {"name": "second", "embed": second}]
        return {"model": "m", "base_url": embedder.url, "steps": steps}

    run(project, two_steps("{{ steps.first[0] }}"), records[:1], name="steps")
    assert embedder.requests[-1]["input"] == ["2.0"]
    project.job(two_steps("{{ steps.first|first }}"), name="steps")
    assert project.run("--redo", "--dry-run")["calls"]["paid"] == 0


def test_a_reply_outlives_the_pruned_output_that_held_it(project, embedder):
    run(project, embedder.task(), rows(5))
    project.job(embedder.task(embed="{{ text|trim }}"))
    assert project.run("--redo")["replayed"] == 5
    project.cli("prune", "job.yaml", "--keep", "1")
    summary = run(project, embedder.task(embed="{{ text|trim }}"), [row | {"note": "new"} for row in rows(5)])
    assert not errors(summary) and summary["replayed"] == 5 and len(embedder.requests) == 1


def test_a_reply_does_not_change_with_the_output_that_held_it(project, embedder):
    old, renamed = [{"id": "old", "text": "a"}], [{"id": "renamed", "text": "a"}]
    run(project, embedder.task(), old)
    assert run(project, embedder.task(), renamed)["replayed"] == 1
    embedder.vector = lambda text: [1.0, 2.0, 3.0]
    run(project, embedder.task(), old)
    (redone,) = results(project.json("retry", "job.yaml", "--key", "old"))
    assert json.loads(redone["output"]) == [1, 2, 3]
    summary = run(project, embedder.task(), [renamed[0] | {"note": "new"}])
    assert not errors(summary) and summary["replayed"] == 1


def test_every_32_bit_float_is_written_so_that_it_reads_back():
    numbers = np.random.default_rng(0).integers(0, 2**32, 50_000, "u4").view("<f4")
    # The float below a power of two is nearer to it than the one above.
    powers = (2.0 ** np.arange(-149, 128)).astype("<f4")
    largest = np.finfo("<f4").max
    groups = numbers[np.isfinite(numbers)], powers, np.nextafter(-powers, 0), np.array([largest, 0], "<f4")
    vectors = [group.tobytes() for group in groups]
    assert [np.array(json.loads(text), "<f4").tobytes() for text in float_text.as_json(vectors)] == vectors


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ({"system": "x"}, {}, "task.system cannot go with `embed`"),
        ({"output": {"a": "string"}}, {}, "task.output cannot go with `embed`"),
        ({"prompt": "x"}, {}, "it has prompt and embed"),
        ({"embed": "{{ txet }}"}, {}, "task.embed"),
        ({"model": "anthropic/m"}, {}, "no embedding models"),
        ({"params": {"dimensions": "big"}}, {}, "task.params.dimensions"),
        ({}, {"fallback": [{"model": "other"}]}, "cannot be compared"),
    ],
)
def test_mistakes_are_refused_before_any_call(project, embedder, task, settings, message):
    project.input(rows(1))
    project.job(embedder.task(**task), **settings)
    assert message in project.cli("run", "job.yaml", code=2).stderr and not embedder.requests
