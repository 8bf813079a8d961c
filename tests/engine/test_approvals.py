"""Actions that wait for a person's approval."""

import io
import json

import pytest
from model_server import error
from project import QUICK, nonzero, read_csv, read_json_lines, wait_until
from protocols import use

import batchrun
from batchrun import UsageError
from batchrun.checkpoint.folder import JobFolder
from batchrun.events import STATUSES, Status
from batchrun.job.approve import ApproveIf
from batchrun.job.row import Row
from batchrun.review.progress import Bar

CODE = """
def pay(row):
    if os.path.exists("broken"):
        raise batchrun.TransientError("the bank is closed")
    ran(f"pay:{row['id']}:{row['amount']}")
    return "paid"

def by_cheque(row):
    ran(f"cheque:{row['id']}")
    return "posted"

def refund(order: str, amount: float = 500):
    ran(f"refund:{order}:{amount:g}")
    return "refunded"

def draft(row):
    ran("draft")
    return {"total": row["amount"]}

def is_paid(row):
    return os.path.exists("ran.log")

def stuck_once(row):
    if not os.path.exists("stuck"):
        open("stuck", "w").close()
        hold()
    return pay(row)

def slow(row):
    if row["id"] == "slow":
        hold()
    return pay(row)
"""
PAY = {"python": "tasks.py:pay", "approve": "amount > 100"}
REFUND = {"python": "tasks.py:refund", "idempotent": False, "approve": "amount > 100"}


@pytest.fixture(autouse=True)
def code(project):
    project.code(CODE)


def amounts(*values, **more):
    return [{"id": "abcdefgh"[n], "amount": str(value), **more} for n, value in enumerate(values)]


def run(task, data, **settings):
    return batchrun.run({"name": "job", "task": task, "retry": QUICK}, data, key="id", **settings)


def results(batch):
    return {result["key"]: result for result in read_json_lines(batch.files["results"])}


def questions(batch):
    failed = read_csv(batch.files["failures"])
    return {row["_key"]: row["_error"] for row in failed if row["_error_type"] == "NeedsApproval"}


def test_a_task_waits_and_every_view_says_for_what(project):
    project.input(amounts(20, 250, 900, "1,200", 101))
    project.job(PAY, stop={"max_failures": 1})
    said = project.cli("run", code=1).stderr
    assert "4 waiting for approval" in said and "batchrun approve KEY job" in said
    assert project.ran() == {"pay:a:20": 1}

    asked = 'it would call pay({"id":"b","amount":"250"})'
    waiting = questions(batchrun.load())
    assert waiting["b"] == asked and "'1,200' is no number" in waiting["d"]
    assert all(message in project.cli("failures").stdout for message in waiting.values())
    assert (
        "pay({&#34;id&#34;:&#34;c&#34;"
        in project.folder.joinpath(project.cli("report").stdout.strip()).read_text()
    )

    assert "'a' has a result" in project.cli("approve", "b", "a", code=2).stderr
    said = project.cli("approve", "b", "job").stderr
    assert asked in said and "batchrun resume job" in said
    assert project.json("deny", "c", "d", "--reason", "too much")["state"] == "partial"
    assert project.ran().total() == 1

    done = batchrun.resume()
    assert nonzero(done.counts) == {"succeeded": 2, "skipped": 2, "failed": 1}
    assert project.ran() == {"pay:a:20": 1, "pay:b:250": 1}
    shown = project.cli("show", "c").stdout
    assert "asks for approval: it would call" in shown and "denied by a person: too much" in shown


def test_no_retry_or_rule_lets_it_through_and_try_never_acts(project):
    task = PAY | {"approve": True}
    more = {
        "fallback": [{"python": "tasks.py:by_cheque"}],
        "errors": [{"when": "Exception", "then": "fallback"}],
    }
    batch = run(task, amounts(*range(5)), **more)
    for choice in ({}, {"key": "a"}, {"error": "NeedsApproval"}, {"where": "true"}):
        assert len(questions(batchrun.retry(batch, **choice))) == 5
    assert "use the fallback by_cheque" in questions(batch)["a"]
    project.input(amounts(1))
    project.job(task | {"idempotent": True})
    assert "needs approval, so not run; it would call pay(" in project.cli("try").stdout
    assert not project.ran()

    project.write("broken", "")
    batchrun.approve("a", batch)
    batchrun.resume(batch)
    assert project.ran() == {"cheque:a": 1}


def test_a_row_that_cannot_be_described_reaches_no_fallback(project):
    batch = run(
        {"command": ["echo", "{{ 1 // (amount|int) }}"], "approve": True},
        amounts(0),
        fallback=[{"python": "tasks.py:by_cheque"}],
        errors=[{"when": "BadRow", "then": "fallback"}],
    )
    assert batch.summary["errors"][0]["type"] == "BadRow" and not project.ran()


def test_a_verdict_outlasts_a_new_column_and_a_new_batch_but_not_an_edit(project):
    batch = run(PAY, amounts(200, 300, 400, 500))
    batchrun.approve(["a", "b"], batch)
    batchrun.deny("c", batch)
    later = run(PAY, amounts(200, 333, 400, 500, 5, note="new"))
    assert project.ran() == {"pay:a:200": 1, "pay:e:5": 1}
    assert list(questions(later)) == ["b", "d"] and results(later)["c"]["status"] == "skipped"
    with pytest.raises(UsageError, match="asked about in another batch"):
        batchrun.approve("d", batch)

    # Without `approve`, what waits goes ahead and what was denied stays undone.
    run({"python": "tasks.py:pay", "idempotent": False}, amounts(200, 333, 400, 500, 5, note="new"))
    last = run({"python": "tasks.py:pay", "idempotent": False}, amounts(200, 333, 400, 500, 5, other="new"))
    assert project.ran().total() == 4 and results(last)["c"]["status"] == "skipped"


def test_an_edited_task_asks_again_only_if_it_would_do_something_else(project):
    def task(word, **more):
        return {"command": ["sh", "-c", f"echo {word}$0 >> ran.log", "{{ id }}"], "approve": True, **more}

    batchrun.approve(batch=run(task("old"), amounts(1)), all=True)
    batch = run(task("new"), amounts(1))
    assert "echo new" in questions(batch)["a"]
    batchrun.approve(batch=batch, all=True)
    run(task("new", timeout=5, approve="amount > 0"), amounts(1), redo=True)
    assert project.ran() == {"newa": 1}

    batchrun.approve(batch=run(PAY, amounts(200), name="other"), all=True)
    project.code(CODE.replace('"paid"', '"paid twice"'))
    assert questions(run(PAY, amounts(200), name="other"))


def test_an_approval_holds_until_the_action_has_happened_and_no_longer(project):
    project.write("broken", "")
    batch = batchrun.approve("a", run(PAY, amounts(200)))
    assert batchrun.resume(batch).summary["errors"][0]["type"] == "Transient"
    (project.folder / "broken").unlink()
    batchrun.retry(batch)
    batchrun.retry(batch, key="a")
    assert project.ran() == {"pay:a:200": 1}

    edited = run(PAY, amounts(300))
    assert edited.summary["errors"][0]["type"] == "Repeat"
    assert "300" in questions(batchrun.retry(edited, key="a"))["a"]
    batchrun.resume(batchrun.approve("a", edited))
    assert project.ran() == {"pay:a:200": 1, "pay:a:300": 1}


def test_an_approval_outlasts_a_kill_that_came_before_the_action(project):
    project.input(amounts(200))
    project.job(PAY | {"python": "tasks.py:stuck_once", "confirm": "tasks.py:is_paid"})
    batchrun.approve("a", batchrun.run("job.yaml"))
    project.kill_when((project.folder / "stuck").exists)
    assert batchrun.run("job.yaml").counts["failed"] == 0 and project.ran() == {"pay:a:200": 1}


def test_an_approval_does_not_cover_other_files_in_the_workspace(project):
    def script(text):
        return ["sh", "-c", text]

    steps = [
        {"name": "write", "command": script(f"cp {project.folder}/draft letter")},
        {"name": "send", "command": script(f"cat letter >> {project.folder}/ran.log"), "approve": True},
    ]
    project.write("draft", "first")
    batchrun.approve("a", run({"steps": steps, "workspace": "empty"}, amounts(1)))
    project.write("draft", "second")
    batch = run({"steps": steps, "workspace": "empty"}, amounts(1, note="new"), keep=True)
    assert questions(batch) and not project.ran()
    batchrun.resume(batchrun.approve("a", batch))
    assert project.ran() == {"second": 1}


def test_an_unused_approval_is_void_once_another_version_of_the_row_has_acted(project):
    batchrun.approve("a", run(PAY, amounts(200)))
    run(PAY, amounts(50))
    assert run(PAY, amounts(200)).summary["errors"][0]["type"] == "Repeat"
    assert project.ran() == {"pay:a:50": 1}


def test_a_person_may_change_their_mind_or_resolve_the_row(project):
    batch = run(PAY, amounts(200, 300, 400, 500))
    batchrun.approve("a", batch)
    batchrun.deny(["a", "b"], batch)
    batchrun.resolve("c", batch, done=True, output="by hand")
    batchrun.resolve("d", batch, done=False)
    later = run(PAY, amounts(200, 300, 400, 500, note="new"))
    assert nonzero(later.counts) == {"succeeded": 1, "skipped": 3} and not project.ran()
    assert list(questions(batchrun.retry(later, key="b"))) == ["b"]
    batchrun.resume(batchrun.approve("b", later))
    assert project.ran() == {"pay:b:300": 1}


def test_an_answer_that_is_taken_back_leaves_the_question_as_it_was(project):
    batch = run(PAY, amounts(200, 300))
    batchrun.resolve("a", batch, output="a slip")
    batch = batchrun.resolve("a", run(PAY, amounts(200, 300)), undo=True)
    assert list(questions(run(PAY, amounts(200, 300)))) == ["a", "b"]
    batchrun.resume(batchrun.approve("a", batch))
    assert project.ran() == {"pay:a:200": 1}


def test_an_approved_action_that_is_then_done_by_hand_is_not_done_again(project):
    batchrun.resolve("a", batchrun.approve("a", run(PAY, amounts(200))), done=True)
    assert nonzero(run(PAY, amounts(200), redo=True).counts) == {"succeeded": 1}
    assert not project.ran()


def refunding(call):
    """It asks for the row's amount, and for less if that is denied."""
    order, amount = call.prompt.split()[:2]
    if not call.results:
        return use("refund", order=order, **({} if amount == "default" else {"amount": amount}))
    if len(call.results) == 1 and "at most 150" in call.results[0]:
        return use("refund", order=order, amount=150)
    return call.results[-1]


def test_an_agent_goes_on_from_its_tool_with_no_model_call_repeated(project, server, backup):
    server.reply = refunding
    task = server.task(prompt="{{ id }} {{ amount }}", tools=[REFUND], max_tool_errors=0)
    more = {"fallback": [{"model": "other", "base_url": backup.url}]}
    batch = run(task, amounts(20, 200, 300, "default"), **more)
    assert questions(batch)["b"] == 'it would call refund({"order":"b","amount":"200"})'
    assert list(questions(batch)) == ["b", "c", "d"]

    batchrun.approve("b", batch)
    batchrun.deny("c", batch, reason="at most 150")
    batchrun.deny("d", batch)
    batch = run(task, amounts(20, 200, 300, "default", note="new"), **more)
    assert questions(batch) == {"c": 'it would call refund({"order":"c","amount":150})'}
    assert batch.summary["new_failures"] == 1
    batch = batchrun.resume(batchrun.approve("c", batch))

    assert nonzero(batch.counts) == {"succeeded": 4}
    assert json.loads(results(batch)["d"]["output"])["error_type"] == "Denied"
    assert project.ran() == {"refund:a:20": 1, "refund:b:200": 1, "refund:c:150": 1}
    assert server.prompts == {"a 20": 2, "b 200": 2, "c 300": 3, "d default": 2} and not backup.calls


@pytest.mark.parametrize("idempotent", [True, False])
def test_each_call_of_a_turn_is_asked_about_in_turn(project, server, idempotent):
    both = use("refund", order="x", amount=200)
    both.calls.extend(use("refund", order="y", amount=300).calls)
    server.script(both, "done")
    batch = run(server.task(prompt="{{ id }}", tools=[REFUND | {"idempotent": idempotent}]), amounts(1))
    for count, order in enumerate("xy"):
        assert f'"{order}"' in questions(batch)["a"] and project.ran().total() == count
        batch = batchrun.resume(batchrun.approve("a", batch))
    assert project.ran() == {"refund:x:200": 1, "refund:y:300": 1} and len(server.calls) == 2


def test_a_fallback_that_acts_in_place_of_an_agent_needs_approval_too(project, server, backup):
    server.reply = lambda call: error(400, "maximum context length")
    backup.reply = refunding
    task = server.task(prompt="{{ id }} {{ amount }}", tools=[REFUND])
    own_tools = {
        "model": "m",
        "base_url": backup.url,
        "tools": [{"python": "tasks.py:refund", "idempotent": False}],
    }
    assert "refund(" in questions(run(task, amounts(500), fallback=[own_tools]))["a"]
    batch = run(
        task, amounts(500), name="other", fallback=[{"python": "tasks.py:by_cheque", "idempotent": False}]
    )
    assert "by_cheque(" in questions(batch)["a"] and not project.ran()
    batchrun.resume(batchrun.approve("a", batch))
    assert project.ran() == {"cheque:a": 1}


@pytest.mark.parametrize(("optional", "denied"), [(False, "skipped"), (True, "retried")])
def test_a_step_is_asked_about_with_the_steps_before_it(project, server, optional, denied):
    steps = [
        {"name": "draft", "python": "tasks.py:draft"},
        {"name": "pay", "python": "tasks.py:pay", "approve": "steps.draft.total > 100", "optional": optional},
        {"name": "tell", **server.task(prompt="{{ id }}"), "approve": "id == 'b'"},
    ]
    batch = run({"steps": steps}, amounts(5, 200, 300))
    assert questions(batch)["b"].endswith('after the steps {"draft":{"total":"200"}}')
    batchrun.deny("c", batchrun.approve("b", batch))
    assert questions(batchrun.resume(batch)) == {"b": 'it would send "b"'} and "b" not in server.prompts
    batch = batchrun.resume(batchrun.approve("b", batch))
    assert [result["status"] for result in results(batch).values()] == ["succeeded", "succeeded", denied]
    assert project.ran() == {"draft": 3, "pay:a:5": 1, "pay:b:200": 1}


def test_a_function_that_names_a_model_is_asked_about_once(project, server):
    def ask(row, ctx):
        return ctx.ask("one") + ctx.ask("two")

    batch = run({"python": ask, "model": "m", "base_url": server.url, "approve": True}, amounts(1))
    assert questions(batch) and not server.calls
    assert results(batchrun.resume(batchrun.approve("a", batch)))["a"]["output"] == "re: onere: two"


def test_a_long_action_is_shown_in_full(project):
    batch = run(PAY, [{"id": "a", "letter": "x" * 9000, "amount": "999"}])
    assert questions(batch)["a"].endswith('x","amount":"999"})')


def test_a_run_takes_verdicts_in_and_goes_on_with_their_rows_first(project):
    queued = [{"id": f"q{n}", "amount": "1"} for n in range(20)]
    project.input([*amounts(200, 300, 400), {"id": "slow", "amount": "1"}, *queued])
    project.job(PAY | {"python": "tasks.py:slow"}, limits={"concurrency": 1})
    running = project.start()
    wait_until(
        lambda: (project.folder / "batches/job/latest").exists() and batchrun.load().counts["failed"] == 3
    )
    assert project.json("approve", "a", "c")["state"] == "running"
    batchrun.deny(["b", "c"])
    project.write("go", "")
    summary = json.loads(running.communicate()[0])
    assert nonzero(summary["counts"]) == {"succeeded": 22, "skipped": 2} and summary["state"] == "complete"
    assert list(project.ran()).index("pay:a:200") <= 2 and set(project.ran().values()) == {1}


def test_the_progress_bar_makes_room_for_rows_that_a_verdict_adds():
    screen = io.StringIO()
    Bar(screen, 5).status(Status(dict.fromkeys(STATUSES, 0), 6, None, None, to_do=7, in_flight=[]))
    assert "6/7" in screen.getvalue()


def test_a_verdict_that_nobody_has_taken_in_is_kept_for_the_next_run(project, monkeypatch):
    monkeypatch.setattr("batchrun.handover.HANDOVER_TIME", 0)
    batch = run(PAY, amounts(200))
    with JobFolder(batch.files["checkpoint"].parent).locked():
        assert "The job is busy" in batchrun.approve("a", batch).notes[-1]
    (message,) = project.folder.glob("batches/job/inbox/*")
    content = message.read_bytes()
    batchrun.resume(batch)
    assert project.ran() == {"pay:a:200": 1} and not message.exists()

    # As after a kill between the commit and the deletion.
    later = batchrun.retry(run(PAY, amounts(900)), key="a")
    message.write_bytes(content)
    assert questions(batchrun.resume(later)) and project.ran().total() == 1


@pytest.mark.parametrize(
    ("task", "said"),
    [
        (PAY | {"approve": "amont > 100"}, "Did you mean 'amount'"),
        (PAY | {"approve": "amont|default(0) > 100"}, "Did you mean 'amount'"),
        (PAY | {"approve": "amount >"}, "task.approve is not valid"),
        (PAY | {"approve": "amount|flot > 1"}, "flot"),
        (PAY | {"approve": "{{ amount > 1 }}"}, "needs no braces"),
        (PAY | {"approve": 100}, "true, false or an expression"),
        ({"steps": [PAY | {"name": "pay", "approve": "steps.drft"}]}, "no earlier step"),
        ({"steps": [PAY | {"name": "pay"}], "approve": True}, "belongs on each step"),
        ({"tools": [REFUND], "approve": True}, "belongs on each tool"),
        ({"tools": [REFUND | {"approve": "amont > 1"}]}, "no argument of refund. Did you mean 'amount'"),
        ({"tools": [REFUND | {"approve": "row.order"}]}, "'order', which is no column"),
        ({"via": "batch", "approve": True}, "needs live calls"),
    ],
)
def test_a_bad_approve_is_refused_before_any_call(project, server, task, said):
    if not task.keys() & {"python", "steps"}:
        task = server.task(prompt="{{ id }}", **task)
    with pytest.raises(UsageError, match=said):
        run(task, amounts(500))
    assert not (server.calls or project.ran())


@pytest.mark.parametrize(
    ("expression", "value", "holds"),
    [
        ("x > 100", "99", False),
        ("x > 100", "1000.5", True),
        ("x > '100'", "99", False),
        ("x == 5", "5.0", True),
        ("x in [1, 2]", "2", True),
        ("x == '007'", "7", False),
        ("x > '2026-01-01'", "2026-03-01", True),
        ("not x", "FALSE", True),
        ("x == false", "no", True),
        ("x.total >= 5", {"total": "5"}, True),
        ("x|float(0) > 100", "", False),
        *(
            (test, value, None)
            for test in ("x > 100", "x|float > 100", "x|int > 100")
            for value in ("", "$500", "nan", None, float("nan"))
        ),
        ("x.totl == 5", {"total": 5}, None),
        ("x.totl", {"total": 5}, None),
        ("x", None, None),
    ],
)
def test_an_expression_reads_text_for_what_it_says_or_raises(expression, value, holds):
    condition = ApproveIf(expression, "approve")
    if holds is None:
        with pytest.raises(Exception, match=r"no number|not supported|totl|null"):
            condition.holds(Row(x=value), None, None)
    else:
        assert condition.holds(Row(x=value), None, None) is holds
