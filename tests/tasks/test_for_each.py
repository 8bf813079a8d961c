"""`for_each`, `chunks` and what follows from them for actions, approvals and replays."""

import asyncio
import itertools
import json
import random
import re
from pathlib import Path

import pytest
from model_server import error
from project import QUICK, nonzero, read_csv, read_json_lines
from protocols import use

import batchrun
from batchrun import jsontext
from batchrun.job.chunks import chunks

JOBS = Path(__file__).parents[2] / "jobs"
WORDS = [
    "the",
    "council",
    "met",
    "to",
    "discuss",
    "a",
    "new",
    "bridge",
    "over",
    "river",
    "and",
    "its",
    "cost",
]
SENDS = """
def send(row, ctx):
    ran(ctx.item)
    if ctx.item == "hangs":
        hold()
    return f"sent {ctx.item} {row['text']}"

def was_sent(row, ctx):
    return f"found {ctx.item}"
"""


def sentence(chance):
    return " ".join(chance.choices(WORDS, k=chance.randint(5, 15))).capitalize() + "."


def paragraphs(seed, count):
    chance = random.Random(seed)
    return [" ".join(sentence(chance) for _ in range(chance.randint(1, 4))) for _ in range(count)]


def lists(project, *values, text="hi"):
    project.input([{"id": str(n), "to": json.dumps(value), "text": text} for n, value in enumerate(values)])


def each(project, **step):
    project.job({"steps": [{"name": "each", "for_each": "to", **step}]}, retry=QUICK)


def results(project):
    project.cli("export", "-o", "out.jsonl")
    return read_json_lines(project.folder / "out.jsonl")


@pytest.mark.parametrize("joint", ["\n\n", "\r\n", " "])
def test_chunks_hold_all_the_text_and_end_with_a_sentence(joint):
    text = joint.join(paragraphs(1, 200))
    found = chunks(text, 1000)
    assert " ".join(found).split() == text.split()
    assert all(len(chunk) <= 1000 and chunk.endswith(".") for chunk in found)
    assert len(found) < 1.5 * len(text) / 1000


@pytest.mark.parametrize(
    "text", ["word " * 999, "x" * 5000, "\u5b57\u5b57\u3002" * 999, "a" + " " * 999 + "b"]
)
def test_chunks_of_text_with_few_boundaries(text):
    found = chunks(text, 100)
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(0 < len(chunk) <= 100 for chunk in found)


def test_chunks_end_with_a_paragraph_that_fits_and_with_a_chinese_sentence():
    parts = [" ".join(paragraphs(seed, 9))[:690].strip() for seed in range(20)]
    assert chunks("\n\n".join(parts), 1000) == parts
    assert {chunk[-1] for chunk in chunks("\u5b57\u5b57\u5b57\u3002" * 999, 99)} == {"\u3002"}


def test_chunks_overlap_by_whole_words():
    text = " ".join(f"w{number}." for number in range(999))
    found = [chunk.split() for chunk in chunks(text, 200, overlap=30)]
    assert all(len(" ".join(words)) <= 200 and set(words) <= set(text.split()) for words in found)
    assert all(3 <= len(set(one) & set(following)) <= 7 for one, following in itertools.pairwise(found))


@pytest.mark.parametrize("joint", ["\n\n", " "])
def test_an_edit_changes_few_chunks(joint):
    changed = []
    for seed in range(30):
        parts = paragraphs(seed, 300)
        before = chunks(joint.join(parts), 2000)
        parts[seed] += " " + sentence(random.Random(seed))
        changed.append(len(set(chunks(joint.join(parts), 2000)) - set(before)))
    assert sum(changed) / len(changed) < 2.5


def test_long_documents_become_one_row_per_entity_through_a_kill_and_an_edit(project, server):
    documents = {}
    for number in range(30):
        parts = paragraphs(number, 200 if number % 10 == 0 else 12)
        documents[f"{number:02}.txt"] = [f"{part} Ask P{number}x{n}." for n, part in enumerate(parts)]
    documents["29.txt"] = ["Nobody is named here."]
    for name, parts in documents.items():
        project.write(f"docs/{name}", "\n\n".join(parts))

    async def reply(call):
        if len(call.prompt) > 2400:
            return error(400, "This model's maximum context length is 600 tokens")
        if is_held and len(server.calls) > 20:
            await asyncio.Event().wait()
        names = re.findall(r"P\d+x\d+", call.prompt)
        return json.dumps({"people": [{"person": name, "role": "clerk"} for name in names]})

    server.reply, is_held = reply, True
    run = ("run", JOBS / "people.yaml", "docs", "--model", "m", "--base-url", server.url)
    run += ("--state", "state", "--concurrency", 4, "-o", "people.csv")
    project.kill_when(lambda: len(server.calls) == 24, *run)
    in_flight, is_held = {call.prompt for call in server.calls[20:]}, False
    assert nonzero(project.json(*run)["counts"]) == {"succeeded": 30}
    assert {prompt for prompt, count in server.prompts.items() if count > 1} == in_flight
    expected = [
        (name, person)
        for name, parts in documents.items()
        for person in re.findall(r"P\d+x\d+", " ".join(parts)) or [""]
    ]
    assert [(line["name"], line["person"]) for line in read_csv("people.csv")] == expected

    before = len(server.calls)
    documents["00.txt"][3] += " So did P99x99."
    project.write("docs/00.txt", "\n\n".join(documents["00.txt"]))
    assert project.json(*run, "--dry-run")["calls"]["paid"] == 1
    project.json(*run)
    assert len(server.calls) == before + 1
    assert len(read_csv("people.csv")) == len(expected) + 1


def test_elements_run_together_and_each_is_retried_alone(project, server):
    async def reply(call):
        while len(server.calls) < 3:
            await asyncio.sleep(0.001)
        return error(500) if (call.prompt, call.repeat) == ("b", 1) else call.prompt.upper()

    server.reply = reply
    lists(project, ["a", "b", "a"])
    step = {"name": "each", "for_each": "to", "prompt": "{{ item }}"}
    last = {"name": "all", "prompt": "{{ steps.each|join('+') }}"}
    project.job(
        {"model": "m", "base_url": server.url, "steps": [step, last]}, retry=QUICK, limits={"concurrency": 4}
    )
    project.run("--log", "events.jsonl")
    assert results(project)[0]["output"] == "A+B+A"
    assert server.prompts == {"a": 2, "b": 2, "A+B+A": 1}
    (retry,) = (event for event in read_json_lines("events.jsonl") if event["kind"] == "retry")
    assert retry["message"] == "element 2 of 3 ('b'): HTTP 500: it went wrong"


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_element_that_changes_its_row_changes_no_other_s(project, executor):
    project.code("""
        import copy, pickle

        def task(row, ctx):
            ways = [
                lambda: row["TO"], lambda: row.get("to"), lambda: dict(row)["to"], lambda: row.copy()["to"],
                lambda: (row | {})["to"], lambda: list(row.values())[1], lambda: dict(row.items())["to"],
                lambda: row.pop("to"), lambda: row.popitem()[1], lambda: row.setdefault("to"),
                lambda: copy.copy(row)["to"], lambda: copy.deepcopy(row)["to"],
            ]
            found = ways[ctx.item[0] % len(ways)]()
            found[0].append("mine")
            row["id"] += 1
            return [found[0], pickle.loads(pickle.dumps(row))["id"]]
    """)
    project.write("in.jsonl", json.dumps({"id": 1, "to": [[n] for n in range(24)]}))
    each(project, python="tasks.py:task")
    project.run("in.jsonl", "--set", f"executor={executor}", "--concurrency", 1)
    assert results(project)[0]["output"] == [[[0, "mine"], 2]] * 24


def test_in_worker_processes_an_element_crashes_and_is_retried_alone(project):
    project.code("""
        def first(row):
            return row["text"].upper()

        def task(row, ctx):
            ran(ctx.item)
            if ctx.item == "b" and not os.path.exists("fixed"):
                os._exit(1)
            return ctx.step("join", lambda: ctx.item + ctx.steps["first"])
    """)
    project.input([{"id": "0", "to": "['a', 'b']", "text": "hi"}])
    steps = [
        {"name": "first", "python": "tasks.py:first"},
        {"name": "each", "for_each": "to", "python": "tasks.py:task"},
    ]
    project.job({"steps": steps}, executor="process", retry=QUICK, limits={"concurrency": 2})
    project.run(code=1)
    failure = results(project)[0]["error"]
    assert failure["type"] == "Crash" and failure["message"].startswith("element 2 of 2 ('b')")
    project.write("fixed", "")
    project.cli("retry")
    assert results(project)[0]["output"] == ["aHI", "bHI"] and project.ran()["a"] == 1


def test_a_row_is_not_parsed_again_for_each_element(project, server, monkeypatch):
    parsed, loads = [], jsontext.loads
    monkeypatch.setattr(jsontext, "loads", lambda text: parsed.append(len(text)) or loads(text))
    project.code("def task(row, ctx): return row['id']")
    steps = [{"name": "a", "python": "tasks.py:task"}, {"name": "b", **server.task(prompt="{{ item }}")}]
    project.job({"steps": [step | {"for_each": "to"} for step in steps]})
    for night in ("first", "second"):
        lists(project, list(range(50)), text=night * 20_000)
        assert batchrun.run("job.yaml").summary["counts"]["succeeded"] == 1
    assert sum(length > 100_000 for length in parsed) < 20


def test_a_failure_names_its_element_and_a_retry_does_only_that(project):
    project.code("""
        def task(row, ctx):
            ran(ctx.item["n"])
            if ctx.item["n"] == 2 and not os.path.exists("fixed"):
                raise ValueError("no")
            return ctx.item["n"]
    """)
    lists(project, [{"n": 1}, {"n": 2}, {"n": 3}], [])
    each(project, python="tasks.py:task")
    project.run(code=1)
    assert results(project)[0]["error"]["message"] == """element 2 of 3 ('{"n":2}'): no"""
    project.write("fixed", "")
    project.cli("retry")
    assert [line["output"] for line in results(project)] == [[1, 2, 3], []]
    assert project.ran() == {"1": 1, "2": 2, "3": 1}


@pytest.mark.parametrize(
    ("policy", "instead", "name"),
    [({"fallback": [{"value": "?"}]}, "?", "each/value"), ({"optional": True}, None, "each")],
)
def test_a_fallback_stands_in_for_one_element(project, policy, instead, name):
    lists(project, ["a", "bad", "c"])
    step = {
        "name": "each",
        "for_each": "to",
        "command": ["sh", "-c", "test {{ item }} != bad || exit 75; echo {{ item }}"],
    }
    last = {"name": "all", "command": ["echo", "{{ steps.each }}"], "output": {"type": "array"}}
    project.job({"steps": [step | policy, last]}, retry=QUICK)
    project.run()
    (line,) = results(project)
    assert (line["output"], line["fallback"], line["status"]) == (["a", instead, "c"], name, "retried")


def test_each_element_has_a_conversation_of_its_own(project, server):
    project.code("def look(ctx) -> str:\n    return ctx.item.upper()")
    server.reply = lambda call: f"got {call.results[0]}" if call.results else use("look")
    lists(project, ["a", "b"])
    each(project, **server.task(prompt="same", tools=[{"python": "tasks.py:look", "idempotent": True}]))
    project.run()
    assert results(project)[0]["output"] == ["got A", "got B"]


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("text", "which is no list"),
        ("range(100000)", "over 10,000 elements"),
        ("text|chunks(text|length - 2)", "smaller overlap"),
        ("\"['a' 'b']\"", "which is no list"),
    ],
)
def test_what_gives_no_usable_list_is_a_bad_row(project, expression, said):
    lists(project, [])
    each(project, for_each=expression, command="true")
    project.run(code=1)
    failure = results(project)[0]["error"]
    assert failure["type"] == "BadRow" and said in failure["message"]


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({"for_each": "tto"}, "which is no column"),
        ({"for_each": "steps.each"}, "no earlier step"),
        ({"for_each": "{{ to }}"}, "needs no braces"),
        ({"for_each": "text|chunks"}, "was given nothing"),
        ({"for_each": "text|chunks(100, overlap=200)"}, "was given 100 and 200"),
    ],
)
def test_a_mistake_in_for_each_stops_the_job(project, step, said):
    lists(project, [])
    each(project, command="true", **step)
    assert said in project.cli("run", "job.yaml", code=2).stderr


def test_for_each_on_the_task_itself_is_shown_its_place(project):
    lists(project, [])
    project.job({"command": "true", "for_each": "to"})
    assert "only a step can" in project.cli("run", "job.yaml", code=2).stderr


def test_an_action_happens_once_for_each_element_whatever_changes(project):
    project.code(SENDS)
    lists(project, ["a", "b", "a"])
    each(project, python="tasks.py:send", idempotent=False)
    project.run()
    project.cli("retry", "--key", "0")
    assert project.ran() == {"a": 2, "b": 1}
    lists(project, ["c", "b", "a"], text="bye")
    project.run(code=1)
    assert results(project)[0]["error"]["type"] == "Repeat"
    assert project.ran() == {"a": 2, "b": 1}
    project.cli("retry", "--key", "0")
    assert project.ran() == {"a": 3, "b": 2, "c": 1}


def test_with_keep_only_a_new_element_acts(project):
    project.code(SENDS)
    each(project, python="tasks.py:send", idempotent=False)
    for to, text in ((["a", "b"], "hi"), (["c", "b", "a"], "bye")):
        lists(project, to, text=text)
        project.run("--set", "task.on_change=keep")
    assert results(project)[0]["output"] == ["sent c bye", "sent b hi", "sent a hi"]


def test_a_step_that_is_marked_as_an_action_later_has_acted(project):
    project.code(SENDS)
    lists(project, ["a", "b"])
    each(project, python="tasks.py:send")
    project.run()
    each(project, python="tasks.py:send", idempotent=False)
    project.cli("retry", "--key", "0")
    assert project.ran() == {"a": 1, "b": 1}


def test_a_kill_leaves_one_element_in_doubt(project):
    project.code(SENDS)
    lists(project, ["a", "hangs", "c"])
    each(project, python="tasks.py:send", idempotent=False)
    project.kill_when(lambda: project.ran()["hangs"])
    project.run(code=1)
    assert "the step each for 'hangs' was cut off" in results(project)[0]["error"]["message"]
    each(project, python="tasks.py:send", idempotent=False, confirm="tasks.py:was_sent")
    project.cli("retry", "--key", "0")
    assert results(project)[0]["output"] == ["sent a hi", "found hangs", "sent c hi"]
    assert project.ran() == {"a": 1, "hangs": 1, "c": 1}


def test_a_function_s_own_action_is_for_its_element(project):
    project.code("""
        def task(row, ctx):
            return ctx.step("send", lambda: ran(ctx.item) or ctx.item, idempotent=False)
    """)
    lists(project, list("abcdefghijkl"))
    each(project, python="tasks.py:task")
    project.run("--concurrency", 2)
    project.cli("retry", "--key", "0")
    assert results(project)[0]["output"] == list("abcdefghijkl")
    assert project.ran() == dict.fromkeys("abcdefghijkl", 1)


def test_each_element_is_approved_or_denied_alone(project):
    project.code(SENDS)
    lists(project, [5, 500, 600, 7])
    each(project, python="tasks.py:send", approve="item > 100")
    project.run(code=1)
    assert results(project)[0]["error"]["message"].startswith("element 2 of 4 ('500'): it would call")
    project.cli("deny", "0")
    project.run(code=1)
    assert project.ran() == {"5": 1}
    project.cli("approve", "0")
    project.run()
    assert results(project)[0]["output"] == ["sent 5 hi", None, "sent 600 hi", "sent 7 hi"]
    assert project.ran() == {"5": 1, "600": 1, "7": 1}


def test_an_element_that_fails_does_not_hold_up_those_that_wait_for_its_slot(project, server):
    lists(project, ["bad", "good"])
    server.reply = lambda call: error(400) if call.prompt == "bad" else "fine"
    step = {"name": "each", "for_each": "to", **server.task(prompt="{{ item }}")}
    project.job({"steps": [step]}, limits={"concurrency": 1})
    assert nonzero(project.run(code=1)["counts"]) == {"failed": 1}
