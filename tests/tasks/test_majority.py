"""`task.samples`: the vote, what it costs, and where `_agreement` goes."""

import asyncio
import contextlib
import itertools
import json
import sqlite3
from collections import Counter

import openpyxl
import pyarrow.parquet
import pydantic
import pytest
from model_server import completion, error
from project import QUICK, nonzero, read_csv, read_json_lines
from viewer import Viewer

from batchrun.job.output import output_schema
from batchrun.tasks.samples.comparison import Comparison
from batchrun.tasks.samples.vote import Vote

# A dollar for each call, which has two tokens of output.
PRICE = {"input": 0, "output": 500_000}


def as_spelled(call):
    """A row's text spells the answers that its calls get. After its end, the last one is repeated."""
    letter = call.prompt[min(call.repeat, len(call.prompt)) - 1]
    if letter == "!":
        return error(400)
    if letter == "~":
        return completion("a", "length")
    return letter


@pytest.fixture
def job(project, server):
    server.reply = as_spelled

    def write(*texts, task=None, **settings):
        project.input([{"id": str(number), "text": text} for number, text in enumerate(texts)])
        task = server.task(**{"samples": 5, "output": ["a", "b", "c"], **(task or {})})
        task = {key: value for key, value in task.items() if value is not None}
        project.job(task, **{"retry": QUICK, **settings})

    return write


def results(project, *fields):
    project.cli("export", "-o", "out.jsonl")
    lines = read_json_lines(project.folder / "out.jsonl")
    return [tuple(line[field] for field in fields or ("output", "agreement")) for line in lines]


def chosen(project, expression):
    project.cli("export", "--where", expression, "-o", "review.csv")
    return [row["id"] for row in read_csv(project.folder / "review.csv")]


def ending(answers):
    """The winner of a full count, and whether it is alone at the top. `~` is an unusable answer."""
    if answers.count("~") * 2 > len(answers):
        return None, True
    (winner, most), *others = Counter(answers.replace("~", "")).most_common()
    return winner, all(count < most for _, count in others)


@pytest.mark.parametrize("samples", range(2, 7))
def test_a_vote_has_the_winner_of_a_full_count_and_asks_no_sample_in_vain(samples):
    def count(answers, *, singly):
        vote = Vote(samples, str)
        while vote.needed:
            for answer in answers[vote.asked : vote.asked + (1 if singly else vote.needed)]:
                vote.add_unusable() if answer == "~" else vote.add(answer)
        return vote

    for answers in map("".join, itertools.product("abc~", repeat=samples)):
        vote, (winner, _) = count(answers, singly=False), ending(answers)
        assert vote.asked == count(answers, singly=True).asked
        if winner:
            assert (vote.has_failed, vote.output) == (False, winner)
        # Without its last sample, some run of further answers would have changed the result, or tied.
        before = answers[: vote.asked - 1]
        endings = {ending(before.ljust(samples, rest)) for rest in "abcd~"}
        assert len(endings) > 1 or not endings.pop()[1]


def test_asking_stops_once_the_majority_is_settled(project, server, job):
    job("a", "baaa", "abbaa", "babac", "acba", task={"price": PRICE})
    summary = project.run()
    assert server.prompts == {"a": 3, "baaa": 4, "abbaa": 5, "babac": 5, "acba": 5}
    assert results(project) == [("a", 1), ("a", 0.75), ("a", 0.6), ("b", 0.4), ("a", 0.6)]
    assert (nonzero(summary["counts"]), summary["cost_usd"]) == ({"succeeded": 5}, 22)
    assert set(results(project, "attempts")) == {(1,)}
    assert "dedupe" not in project.cli("status").stdout
    story = project.cli("show", "1").stdout
    assert (story.count("Sample  gave a"), story.count("Sample  gave b")) == (3, 1)
    assert "agreement 0.75" in story


def test_only_the_extra_samples_are_paid_for(project, server, job):
    job("a", "baaa", task={"samples": 1})
    project.run()
    assert "_agreement" not in project.cli("export").stdout
    job("a", "baaa", task={"samples": 3})
    assert "task.samples" in project.cli("run", code=2).stderr
    calls = project.run("--redo", "--dry-run")["calls"]
    assert calls == {"paid": 2, "replayed": 2, "repeats": 0, "open_rows": 2}
    assert project.run("--redo")["replayed"] == 2
    assert (server.prompts, results(project)) == ({"a": 2, "baaa": 3}, [("a", 1), ("a", 0.6667)])
    job("a", "baaa")
    assert project.run("--redo")["replayed"] == 5
    assert (server.prompts, results(project)) == ({"a": 3, "baaa": 4}, [("a", 1), ("a", 0.75)])

    project.input([{"id": "0", "text": "c", "new": ""}, {"id": "1", "text": "baaa", "new": ""}])
    project.run()
    assert (server.prompts, results(project)) == ({"a": 3, "baaa": 4, "c": 3}, [("c", 1), ("a", 0.75)])
    project.cli("retry", "--key", "1")
    assert (server.prompts["baaa"], results(project, "status", "agreement")[1]) == (7, ("succeeded", 1))


@pytest.mark.parametrize(("dedupe", "calls"), [(True, 4), (False, 10)])
def test_dedupe_shares_samples_between_rows_and_never_within_one(project, server, job, dedupe, calls):
    job("baaa", "baaa", "baaa", task={"dedupe": dedupe})
    project.run()
    assert len(server.calls) == calls
    assert results(project).count(("a", 0.75)) == (3 if dedupe else 1)


def test_a_kill_repeats_only_the_call_in_flight(project, server, job):
    job("baaaa")
    server.reply = lambda call: asyncio.sleep(100) if call.repeat == 4 else as_spelled(call)
    project.kill_when(lambda: len(server.calls) == 4)
    project.run()
    assert (len(server.calls), results(project, "status", "agreement")) == (5, [("succeeded", 0.75)])


def test_each_sample_is_judged_and_an_unusable_one_is_a_lost_vote(project, server, job):
    project.code("def check(output): return output != 'c'")
    job("xa", "ca", "~a", "~", "a!a", "", task={"check": "tasks.py:check"}, limits={"concurrency": 1})
    project.run(code=1)
    assert server.prompts == {"xa": 4, "ca": 4, "~a": 4, "~": 3, "a!a": 3}
    assert results(project, "status", "agreement") == [
        *[("retried", 1)] * 2,
        ("retried", 0.75),
        *[("failed", None)] * 2,
        ("skipped", None),
    ]
    assert [found["type"] for (found,) in results(project, "error")[3:5]] == ["Truncated", "BadRequest"]
    assert results(project, "attempts")[:4] == [(2,), (2,), (2,), (3,)]
    assert chosen(project, "_agreement < 0.8") == ["2"]
    assert chosen(project, "_agreement < 0.8 or _agreement is none") == ["2", "3", "4", "5"]

    server.prompts.clear()
    server.reply = lambda call: "a"
    project.cli("retry")
    assert server.prompts == {"~": 3, "a!a": 1}


def test_a_fallback_answers_once_and_has_no_agreement(project, server, job):
    job("~", "baaa", fallback=[{"model": "spare"}])
    server.reply = lambda call: "c" if call.body["model"] == "spare" else as_spelled(call)
    project.run()
    assert results(project, "output", "fallback", "agreement") == [("c", "spare", None), ("a", None, 0.75)]
    assert server.prompts["~"] == 4
    assert chosen(project, "_agreement < 0.8") == ["1"]
    assert chosen(project, "_agreement < 0.8 or _fallback") == ["0", "1"]


def test_in_an_outage_rows_take_the_fallback_and_blank_ones_are_skipped(project, server, job):
    project.code("def guess(row): return 'c'")
    job(*"a" * 30, "", fallback=[{"python": "tasks.py:guess"}], limits={"concurrency": 2})
    server.reply = lambda call: error(503)
    assert nonzero(project.run()["counts"]) == {"retried": 30, "skipped": 1}
    assert set(results(project, "fallback", "agreement")[:30]) == {("guess", None)}


def test_budgets_count_every_sample(project, server, job):
    job("abab", task={"price": PRICE, "max_item_cost": 2})
    project.run(code=1)
    assert (len(server.calls), results(project, "error")[0][0]["type"]) == (2, "Limit")
    job("c", "b", task={"price": PRICE}, limits={"max_cost": 4})
    assert project.run(code=3)["stop_reason"] == "max_cost"
    assert len(server.calls) == 2 + 4
    project.run("--set", "limits.max_cost=6")
    assert (len(server.calls), results(project)) == (2 + 6, [("c", 1), ("b", 1)])


def test_a_reason_beside_a_label_does_not_split_the_vote(project, server, job):
    job("baaa", task={"output": {"reason": "string", "label": ["a", "b"]}}, limits={"concurrency": 1})
    server.reply = lambda call: json.dumps({"reason": f"call {call.repeat}", "label": as_spelled(call)})
    project.run()
    assert results(project) == [({"reason": "call 2", "label": "a"}, 0.75)]
    project.run("--redo", "--set", "task.vote_on=[reason]")
    assert (len(server.calls), results(project)) == (5, [({"reason": "call 1", "label": "b"}, 0.2)])


class Topic(pydantic.BaseModel):
    why: str
    urgent: bool | None
    parts: list[Topic] = []


@pytest.mark.parametrize(
    ("output", "one", "same", "other"),
    [
        (None, "New  York.", "new york", "York"),
        (["A", "a"], "A", "A", "a"),
        ({"a": "boolean", "p": "number"}, {"a": True, "p": 0.9}, {"a": True, "p": 1}, {"a": False, "p": 0.9}),
        ({"a": "boolean", "n": "integer"}, {"a": True, "n": 1}, {"n": 1, "a": True}, {"a": True, "n": 2}),
        (
            {"n": "number", "why": "string"},
            {"n": 1, "why": "x"},
            {"n": 1.0, "why": "y"},
            {"n": 2, "why": "x"},
        ),
        ({"tags": [["a", "b"]]}, {"tags": ["a", "b"]}, {"tags": ["b", "a"]}, {"tags": ["a"]}),
        (["number"], [1, 2], [1, 2.0], [2, 1]),
        ({"n": "integer", "q": ["string"]}, {"n": 1, "q": []}, {"n": 1, "q": ["x"]}, {"n": 2, "q": []}),
        (
            [{"n": "integer", "why": "string"}],
            [{"n": 1, "why": "x"}],
            [{"n": 1, "why": "y"}],
            [{"n": 2, "why": "x"}],
        ),
        (Topic, {"why": "x", "urgent": None}, {"why": "y", "urgent": None}, {"why": "x", "urgent": False}),
    ],
)
def test_what_counts_as_the_same_answer(output, one, same, other):
    answer_in = Comparison(output and output_schema(output, "output"), ()).answer_in
    assert answer_in(one) == answer_in(same) != answer_in(other)


def test_agreement_is_in_every_kind_of_result(project, job):
    job("a", "baaa", "!", results={"to": "out.db", "table": "labels"})
    project.run(code=1)

    def in_table():
        with contextlib.closing(sqlite3.connect(project.folder / "out.db")) as db:
            return [value for (value,) in db.execute("SELECT _agreement FROM labels ORDER BY id")]

    project.cli("export", "-o", "out.parquet")
    in_parquet = pyarrow.parquet.read_table(project.folder / "out.parquet")["_agreement"].to_pylist()
    assert in_table() == in_parquet == [1, 0.75, None]
    with contextlib.closing(Viewer(project.folder)) as page:
        assert "baaa a 0.75" in page.get("/jobs/job/latest/rows").text
        assert "agreement 0.75" in page.get("/jobs/job/latest/rows/2").text

    project.cli("export", "--where", "_agreement < 0.8", "-o", "review.xlsx")
    book = openpyxl.load_workbook(project.folder / "review.xlsx")
    cells = {name.value: cell for name, cell in zip(*book.active.rows, strict=True)}
    assert cells["_agreement"].value == 0.75
    cells["output"].value = "c"
    book.save(project.folder / "review.xlsx")
    project.cli("resolve", "--from", "review.xlsx", code=1)
    assert (chosen(project, "_agreement < 0.8"), in_table()) == ([], [1, None, None])


def test_results_that_are_kept_keep_their_agreement(project, job):
    job("baaa")
    project.run()
    job("baaa", "c", task={"samples": 1})
    project.run("--keep")
    assert results(project) == [("a", 0.75), ("c", None)]


def test_try_prices_the_samples_of_a_conversation(project, server):
    turns = [[{"role": "user", "content": text}] for text in "abc"]
    project.input([{"id": str(number), "chat": json.dumps(chat)} for number, chat in enumerate(turns)])
    task = {"messages": "chat", "model": "m", "base_url": server.url, "samples": 5, "price": PRICE}
    project.write("job.yaml", json.dumps({"input": {"path": "in.csv"}, "task": task}))
    assert "$9" in project.cli("try", "--limit", "1").stdout
    assert len(server.calls) == 3


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"params": {"temperature": 0}}, "task.params.temperature is 0"),
        ({"params": {"seed": 0}}, "task.params.seed is fixed"),
        ({"output": {"why": "string", "city": "string"}}, "task.vote_on"),
    ],
)
def test_a_vote_that_would_say_little_is_pointed_out(project, job, task, said):
    job("a", task=task)
    assert said in " ".join(project.run("--dry-run")["notes"])


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"samples": 0}, "1 or more"),
        ({"samples": 101}, "from 1 to 100"),
        ({"via": "batch"}, "cannot go with `via: batch`"),
        ({"reflect": True}, "cannot go with `reflect`"),
        ({"idempotent": False}, "cannot go with `idempotent: false`"),
        ({"prompt": None, "python": "tasks.py:task"}, "only for a single prompt"),
        ({"prompt": None, "steps": [{"name": "one", "prompt": "x"}]}, "only for a single prompt"),
        (
            {"prompt": None, "samples": 1, "steps": [{"name": "one", "prompt": "x", "samples": 3}]},
            "task.steps.0.samples: only a task that is a single prompt",
        ),
        ({"output": {"label": "string"}, "vote_on": ["lable"]}, "'label'"),
    ],
)
def test_what_cannot_be_sampled_is_refused(project, job, task, said):
    job("a", task=task)
    assert said in project.cli("run", code=2).stderr
