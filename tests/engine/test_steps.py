"""`steps:` and `ctx.step`."""

import threading
from collections import Counter

import pandas as pd
import pytest
from model_server import error
from project import QUICK, nonzero, read_csv, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def run(*steps, task=None, data=None, **settings):
    job = {"task": {"steps": list(steps), **(task or {})}, "retry": QUICK, **settings}
    return batchrun.run(job, data or rows(1), key="id")


def first(batch):
    return read_json_lines(batch.files["results"])[0]


def down(row):
    raise ConnectionResetError("down")


def test_each_kind_of_step_sees_those_before_it(server):
    batch = run(
        {"name": "notes", "python": lambda row: {"words": tuple(row["text"].split())}},
        {"name": "loud", "command": ["echo", "{{ steps.notes.words[0] }}!"]},
        {"name": "reply", "prompt": "{{ steps.loud }} {{ id }}"},
        {"name": "file", "python": lambda row, ctx: ctx.steps},
        task={"model": "m", "base_url": server.url},
    )
    assert first(batch)["output"] == {"notes": {"words": ["row", "0"]}, "loud": "row!", "reply": "re: row! 0"}
    assert nonzero(batch.counts) == {"succeeded": 1}


def test_a_step_has_its_own_policy_and_retry_goes_on_from_it(server):
    calls = []
    server.reply = lambda call: error(500)
    reply = {"name": "reply", **server.task(), "retry": {"attempts": 2}}
    batch = run({"name": "notes", "python": lambda row: calls.append(1) or "n"}, reply)
    (failed,) = read_csv(batch.files["failures"])
    assert (failed["_step"], failed["_error_type"], len(server.calls)) == ("reply", "Server", 2)
    server.reply = lambda call: "ok"
    assert (first(batchrun.retry(batch))["output"], calls, len(server.calls)) == ("ok", [1], 3)


def test_a_steps_fallback_lets_the_rest_go_on_and_can_be_redone():
    calls, is_up = Counter(), threading.Event()

    def step(name):
        def function(row, ctx):
            calls[name] += 1
            return down(row) if name == "b" and not is_up.is_set() else [name, *ctx.steps.values()]

        return {"name": name, "python": function}

    batch = run(step("a"), step("b") | {"fallback": [{"value": "spare"}]}, step("c"))
    assert (first(batch)["output"], first(batch)["fallback"]) == (["c", ["a"], "spare"], "b/value")
    is_up.set()
    again = first(batchrun.retry(batch, fallbacks=True))
    assert (again["output"][2], again["fallback"], calls) == (["b", ["a"]], None, {"a": 1, "b": 4, "c": 2})


def test_a_failed_optional_step_gives_null_and_is_named():
    batch = run(
        {"name": "notes", "python": lambda row: 1 / 0, "optional": True},
        {"name": "reply", "python": lambda row, ctx: ctx.steps},
    )
    assert [first(batch)[name] for name in ("status", "output", "fallback")] == [
        "retried",
        {"notes": None},
        "notes",
    ]


def test_the_jobs_fallback_replaces_the_whole_chain_and_passes_the_last_steps_checks():
    steps = [{"name": "a", "python": down}, {"name": "b", "python": lambda row: 1, "output": "integer"}]
    spares = [
        {"name": "wordy", "python": lambda row: "one"},
        {"name": "plain", "python": lambda row, ctx: len(ctx.error.step)},
    ]
    result = first(run(*steps, fallback=spares))
    assert (result["output"], result["fallback"]) == (1, "plain")


def test_the_tasks_output_has_the_last_model_asked_again(server):
    server.reply = lambda call: "many" if call.repeat == 1 else '{"n": 3}'
    batch = run({"name": "count", **server.task()}, task={"output": {"n": "integer"}})
    assert (list(batch.to_pandas()["n"]), nonzero(batch.counts)) == ([3], {"retried": 1})


def test_a_cached_step_comes_from_an_earlier_batch():
    def rate(row):
        return down(row) if row["text"] == "later" else 1.1

    steps = (
        {"name": "rate", "python": rate, "fallback": [{"cached": "1d"}]},
        {"name": "sum", "python": lambda row, ctx: ctx.steps["rate"]},
    )
    run(*steps)
    result = first(run(*steps, data=[{"id": "0", "text": "later"}]))
    assert (result["output"], result["fallback"]) == (1.1, "rate/cached")


def test_a_changed_task_keeps_only_the_steps_that_acted(project):
    project.input(rows(1))
    code = "def draft(row): ran('draft'); return time.time()\ndef send(row): ran('send'); return 'sent'\n"
    project.code(code + "def log(row): raise ValueError")
    steps = [
        {"name": name, "python": f"tasks.py:{name}", "idempotent": name != "send"}
        for name in ("draft", "send", "log")
    ]
    project.job({"steps": steps})
    project.run(code=1)
    project.code(code + "def log(row, ctx): return ctx.steps['send']")
    assert read_csv(project.json("retry")["files"]["results"])[0]["output"] == "sent"
    assert project.ran() == {"draft": 2, "send": 1}


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (
            [{"name": "a", "command": "echo {{ steps.b }}"}, {"name": "b", "command": "true"}],
            "no earlier step",
        ),
        ([{"name": "a", "command": "echo {{ txt }}"}], "Did you mean 'text'"),
        ([{"command": "true"}], "steps.0.name"),
        ([{"name": "a", "command": "true"}] * 2, "is taken"),
        ([{"name": "a", "command": "true", "optional": True}], "cannot be optional"),
        ([{"name": "a", "prompt": "hi"}], "steps.0.model is missing"),
    ],
)
def test_a_bad_step_is_named(steps, said):
    with pytest.raises(batchrun.UsageError, match=said):
        run(*steps)


OWN_STEPS = """
def fetch(n):
    ran(f"fetch{n}")
    return (n, {1: None})

async def send(text):
    ran("send")
    if os.path.exists("hang-send"):
        hold()

def plain(row, ctx):
    found = [ctx.step("fetch", fetch, n) for n in (1, 1, 2)]
    ctx.step("send", send, "hi", idempotent=False)
    ran("end")
    hold()
    return found

async def coroutine(row, ctx):
    found = await asyncio.gather(*(ctx.step("fetch", fetch, n) for n in (1, 1, 2)))
    await ctx.step("send", send, "hi", idempotent=False)
    ran("end")
    await asyncio.to_thread(hold)
    return found
"""


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("function", ["plain", "coroutine"])
def test_a_functions_own_steps_are_replayed_after_a_kill(project, function, executor):
    project.input(rows(1))
    project.code(OWN_STEPS)
    project.job({"python": f"tasks.py:{function}"}, executor=executor)
    project.kill_when(lambda: "end" in project.ran())
    project.write("go", "")
    assert (
        read_csv(project.run()["files"]["results"])[0]["output"]
        == '[[1,{"1":null}],[1,{"1":null}],[2,{"1":null}]]'
    )
    assert project.ran() == {"fetch1": 2, "fetch2": 1, "send": 1, "end": 2}


def test_a_functions_own_action_is_in_doubt_after_a_kill(project):
    project.input(rows(1))
    project.code(OWN_STEPS)
    project.job({"python": "tasks.py:plain"})
    project.write("hang-send", "")
    project.kill_when(lambda: "send" in project.ran())
    project.write("go", "")
    (failed,) = read_csv(project.run(code=1)["files"]["failures"])
    assert (failed["_error_type"], failed["_step"], project.ran()["send"]) == ("InDoubt", "send", 1)


@pytest.mark.parametrize("tries", [1, 3])
def test_swallowing_the_error_does_not_hide_or_repeat_a_doubtful_action(tries):
    calls = []

    def pay():
        calls.append(1)
        raise TimeoutError

    def task(row, ctx):
        for _ in range(tries):
            try:
                return ctx.step("pay", pay, idempotent=False)
            except Exception:
                continue
        return "fine"

    assert (first(batchrun.run(task, rows(1)))["error"]["type"], calls) == ("InDoubt", [1])


def test_a_retry_replays_finished_steps_but_never_a_rejected_output():
    calls, answers = Counter(), ["good", ""]

    def task(row, ctx):
        ctx.step("fetch", calls.update, ["fetch"])
        if ctx.attempt == 1:
            raise ConnectionResetError
        return ctx.step("answer", answers.pop)

    batch = batchrun.run(task, rows(1), retry=QUICK)
    assert first(batch)["error"]["type"] == "Empty"
    assert (first(batchrun.retry(batch))["output"], calls) == ("good", {"fetch": 1})


def test_dry_run_shows_each_steps_own_policy(project):
    project.input(rows(1))
    send = {"name": "send", "command": "true", "idempotent": False}
    project.job(
        {"steps": [{"name": "fetch", "command": "true", "optional": True, "retry": {"attempts": 5}}, send]}
    )
    said = project.cli("run", "--dry-run").stdout
    assert all(text in said for text in ("fetch: optional", "5 attempts", "send: never repeated", "8 calls"))


def test_a_step_is_known_by_what_its_arguments_hold_and_an_action_only_for_certain():
    def task(row, ctx):
        size = ctx.step("size", len, {1, ctx.attempt}) + ctx.step(
            "rows", len, pd.DataFrame({"a": [1] * ctx.attempt})
        )
        if ctx.attempt == 1:
            raise ConnectionResetError
        return size

    assert first(batchrun.run(task, rows(1), retry=QUICK))["output"] == 4
    sent = []
    batch = batchrun.run(lambda row, ctx: ctx.step("mail", sent.append, object(), idempotent=False), rows(1))
    assert ("could act twice" in batch.summary["stop_message"], sent) == (True, [])


def test_an_action_that_rested_on_a_fallback_says_so_for_good():
    is_down = [True]
    notes = {
        "name": "notes",
        "python": lambda row: down(row) if is_down else "real",
        "fallback": [{"value": "generic"}],
    }
    batch = run(
        notes, {"name": "send", "python": lambda row, ctx: f"sent {ctx.steps['notes']}", "idempotent": False}
    )
    is_down.clear()
    for _ in range(2):
        result = first(batchrun.retry(batch, fallbacks=True))
        assert (result["output"], result["fallback"]) == ("sent generic", "notes/value")
