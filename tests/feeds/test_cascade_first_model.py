"""`task.cascade.first: provider/model`: a cheaper model guesses, and its logprobs say how sure it is."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

import pytest
from model_server import error
from project import QUICK, read_csv, rows
from protocols import Say, sure
from viewer import Viewer

ROWS = 150
TOPICS = ["billing", "shipping"]
# A call of the test server has 12 tokens, and so costs $0.012 and $0.0012.
DEAR, CHEAP = {"input": 1000, "output": 1000}, {"input": 100, "output": 100}
FIRST = {"model": "small", "price": CHEAP}
SHORT_PATIENCE = {"give_up": 0.2, "cooldown": 0.05}


def number(call):
    return int(call.prompt.split()[1])


def truth(row):
    return {"topic": TOPICS[row % 2]}


def small_model(call):
    """It is wrong about every fifth row, and unsure of just those."""
    row = number(call)
    return sure(truth(row + 1), 0.55) if row % 5 == 0 else sure(truth(row), 0.99)


def set_up(project, server, small=small_model, first=FIRST, count=ROWS, task=None, **settings):
    server.reply = lambda call: json.dumps(truth(number(call))) if call.body["model"] == "m" else small(call)
    cascade = {"first": first, "agreement": 0.85}
    task = server.task(output={"topic": TOPICS}, price=DEAR, cascade=cascade, **task or {})
    project.input(rows(count))
    project.job(task, **{"retry": QUICK, **settings})


def asked(server, model):
    """How often it was asked about each row."""
    return Counter(number(call) for call in server.calls if call.body["model"] == model)


def guessed(summary):
    return {int(row["id"]): row for row in read_csv(summary["files"]["results"]) if row["_by"] == "small"}


@pytest.mark.parametrize("changes", [{}, {"protocol": "responses"}, {"model": "ollama/small"}])
def test_sure_guesses_spare_the_jobs_model(project, server, changes):
    first = FIRST | {"base_url": server.url} | changes
    set_up(project, server, first=first, task={"stream": True})
    summary = project.run()

    results, dear = read_csv(summary["files"]["results"]), asked(server, "m")
    assert asked(server, "small") == Counter(range(ROWS)) and set(dear.values()) == {1}
    assert len(dear) < 0.7 * ROWS and summary["cascade"]["calls_saved"] == ROWS - len(dear)
    assert {int(row["id"]) for row in results if row["_by"] != first["model"]} == set(dear)
    assert sum(row["topic"] == truth(int(row["id"]))["topic"] for row in results) >= 0.85 * ROWS
    assert summary["counts"]["succeeded"] == ROWS
    assert summary["tokens"]["input"] == 10 * (ROWS + len(dear))
    assert summary["cost_usd"] == pytest.approx(0.0012 * ROWS + 0.012 * len(dear))
    assert {call.wants_logprobs for call in server.calls if call.body["model"] == "m"} == {False}


def test_a_few_new_rows_are_not_guessed_on_the_allowance_of_the_old_ones(project, server):
    set_up(project, server, lambda call: sure(truth(number(call) + 1), 0.9), count=400)
    project.run()
    server.calls.clear()
    project.input(rows(405))
    project.run()
    assert (asked(server, "m"), asked(server, "small")) == (Counter(range(400, 405)), {})


def test_a_rolling_input_goes_on_saving(project, server):
    set_up(project, server, count=400)
    project.run()
    project.input(rows(600)[200:])
    summary = project.run()
    assert summary["cascade"]["agreement_at_least"] >= 0.85
    assert sum(row >= 400 for row in guessed(summary)) > 100
    assert set(asked(server, "small").values()) == set(asked(server, "m").values()) == {1}


def test_rows_that_an_audit_turned_down_get_no_second_one(project, server):
    set_up(
        project, server, lambda call: sure(truth(number(call) + 1), 0.9), count=400, limits={"max_cost": 3}
    )
    first = guessed(project.run(code=3))
    assert first and guessed(project.run("--set", "limits.max_cost=10")) == first


def test_rows_that_the_cheaper_model_refuses_do_not_stop_a_resumed_run(project, server):
    def small(call):
        return error(400) if number(call) % 8 == 7 else small_model(call)

    set_up(project, server, small, limits={"max_cost": 0.1})
    assert project.run(code=3)["stop_reason"] == "max_cost"
    assert project.run("--set", "limits.max_cost=10")["counts"]["succeeded"] == ROWS


def test_its_failures_are_not_the_rows(project, server):
    troubles = {21: "nonsense", 22: Say("{", is_cut=True), 23: json.dumps(truth(23))}

    def small(call):
        if number(call) in (31, 32) and asked(server, "small")[number(call)] == 1:
            return error(429 if number(call) == 31 else 500)
        if number(call) in (24, 33):
            return error(400 if number(call) == 24 else 500)
        return troubles.get(number(call)) or small_model(call)

    set_up(
        project,
        server,
        small,
        errors=[{"when": "Invalid", "attempts": 5, "then": "stop"}],
        fallback=[{"model": "spare"}],
        stop={"max_failures": 1},
    )
    summary = project.run()

    assert asked(server, "small") == Counter([*range(ROWS), 31, 32, 33, 33])
    assert {21, 22, 23, 24, 33} <= set(asked(server, "m")) and not asked(server, "spare")
    assert summary["counts"]["succeeded"] == ROWS
    results = read_csv(summary["files"]["results"])
    assert {row["_attempts"] for row in results if row["_by"] != "small"} == {"1"}


def test_a_kill_repeats_only_calls_in_flight(project, server):
    calls, held = itertools.count(), []

    async def small(call):
        if 60 <= next(calls) < 64:
            held.append(number(call))
            await asyncio.Event().wait()
        return "nonsense" if number(call) == 20 else small_model(call)

    set_up(project, server, small, limits={"concurrency": 4})
    project.kill_when(lambda: len(held) == 4)
    summary = project.run()

    assert asked(server, "small") == Counter([*range(ROWS), *held])
    assert summary["counts"]["succeeded"] == ROWS and guessed(summary)


def test_a_budget_stops_the_guessing_and_a_larger_one_goes_on(project, server):
    set_up(project, server, limits={"max_cost": 0.05})
    stopped = project.run(code=3)
    assert stopped["stop_reason"] == "max_cost" and stopped["counts"]["pending"] == ROWS
    assert 0.045 < stopped["cost_usd"] == pytest.approx(0.0012 * len(server.calls))
    assert stopped["cost_usd"] <= 0.05

    assert guessed(project.run("--set", "limits.max_cost=10"))
    assert asked(server, "small") == Counter(range(ROWS))


def test_a_later_batch_pays_only_for_new_questions(project, server):
    set_up(project, server)
    project.run()
    server.calls.clear()

    # A new column and an edited row.
    edited = [row | {"note": "new"} for row in rows(ROWS)]
    edited[7]["text"] = "row 7 again"
    project.input(edited)
    assert guessed(project.run())
    assert asked(server, "small") == {7: 1}
    server.calls.clear()

    # The cascade's settings are no part of the task, and the prompt is.
    project.run("--set", "task.cascade.first.params.temperature=0")
    assert not server.calls
    project.run("--redo", "--set", "task.prompt={{ text }} please")
    assert asked(server, "small") == Counter(range(ROWS))


def test_five_rows_go_straight_to_the_jobs_model(project, server):
    set_up(project, server, count=5)
    assert project.run()["counts"]["succeeded"] == 5
    assert asked(server, "m") == Counter(range(5)) and not asked(server, "small")


def test_try_and_a_dry_run_leave_it_out(project, server):
    set_up(project, server)
    project.cli("run", "job.yaml", "--dry-run")
    project.cli("try", "job.yaml")
    assert asked(server, "m") and not asked(server, "small")


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (lambda call: json.dumps(truth(0)), "first: local"),
        (lambda call: error(403, "You are not allowed to request logprobs from this model"), "first: local"),
        (lambda call: error(400, "Bad request"), "first: local"),
        (lambda call: error(401, "Incorrect API key"), "Check the API key"),
        (lambda call: error(404, "No such model"), "Check its name"),
    ],
)
def test_a_model_that_cannot_guess_stops_the_run_at_once(project, server, reply, advice):
    set_up(project, server, reply)
    stopped = project.run(code=3)
    assert "task.cascade.first (small)" in stopped["stop_message"] and advice in stopped["stop_message"]
    assert stopped["counts"]["pending"] == ROWS and 1 <= len(server.calls) <= 8


def test_rows_are_asked_again_once_the_server_gives_logprobs(project, server):
    set_up(project, server, lambda call: json.dumps(truth(0)))
    project.run(code=3)
    server.calls.clear()
    set_up(project, server)
    assert guessed(project.run()) and asked(server, "small") == Counter(range(ROWS))


def test_an_outage_stops_the_run(project, server):
    set_up(project, server, lambda call: error(503), breaker=SHORT_PATIENCE)
    stopped = project.run(code=3)
    assert stopped["stop_reason"] == "outage" and "task.cascade.first (small)" in stopped["stop_message"]
    assert stopped["counts"]["pending"] == ROWS


def test_a_model_with_no_usable_answers_is_given_up(project, server):
    set_up(project, server, lambda call: "nonsense", first="small")
    done = project.cli("run", "job.yaml")
    assert asked(server, "m") == Counter(range(ROWS)) and 100 <= asked(server, "small").total() < 110
    said = " ".join((done.stdout + done.stderr).split())
    assert "gave no usable answer" in said and "Give it task.cascade.first.price" in said


def test_it_inherits_the_key_unless_it_has_an_address_of_its_own(project, server, backup, monkeypatch):
    monkeypatch.setenv("JOB_KEY", "key-of-the-job")
    backup.reply = lambda call: error(401)
    set_up(project, server, lambda call: error(401), first="small", task={"api_key_env": "JOB_KEY"})
    project.run(code=3)
    project.run("--set", f"task.cascade.first={{model: small, base_url: '{backup.url}'}}", code=3)
    assert {call.headers["Authorization"] for call in server.calls} == {"Bearer key-of-the-job"}
    assert {call.headers.get("Authorization") for call in backup.calls} == {None}


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"model": "anthropic/small", "api_key_env": "UNSET_KEY"}, "has no logprobs"),
        ({"model": "small", "api_key_env": "UNSET_KEY"}, "UNSET_KEY"),
        ({"model": "small", "prices": CHEAP}, "task.cascade.first.prices"),
        ({"price": CHEAP}, "task.cascade.first.model is missing"),
        ("small", "task.cascade.first.price"),
        ("m", "the job's own model"),
    ],
)
def test_mistakes_are_found_before_any_call(project, server, first, message):
    set_up(project, server, first=first, limits={"max_cost": 1})
    assert message in project.cli("run", "job.yaml", code=2).stderr
    assert not server.calls


def test_the_report_has_both_the_score_and_the_agreement_by_class(project, server):
    set_up(project, server)
    project.input([row | {"gold": truth(number)["topic"]} for number, row in enumerate(rows(ROWS))])
    project.run()
    project.cli("report", "--gold", "gold", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    assert 'id="score"' in page and "Agreement by class" in page and "<td>shipping</td>" in page


def test_with_dedupe_equal_rows_get_one_answer_and_count_as_one_call_saved(project, server):
    different = 100
    set_up(project, server, task={"dedupe": True})
    project.input([row | {"text": f"row {number % different}"} for number, row in enumerate(rows(200))])
    summary = project.run()

    dear, guesses = asked(server, "m"), guessed(summary)
    assert guesses and not {row % different for row in guesses} & set(dear)
    assert summary["cascade"]["calls_saved"] == different - dear.total() == len(guesses) / 2


def test_a_dry_run_counts_the_guesses_that_would_be_done_again(project, server):
    def calls_to_pay_for(*arguments):
        return json.loads(project.cli("run", "job.yaml", "--dry-run", "--json", *arguments).stdout)["calls"][
            "paid"
        ]

    set_up(project, server)
    guesses = len(guessed(project.run()))
    assert calls_to_pay_for() == 0
    assert calls_to_pay_for("--set", "task.cascade.agreement=0.999") == guesses > 0
    project.job(server.task(output={"topic": TOPICS}))
    assert calls_to_pay_for() == guesses


@pytest.mark.parametrize("types", [["null", "boolean"], ["boolean", "null"], ["boolean"]])
def test_a_boolean_may_be_written_as_a_list_of_types(project, server, types):
    output = {"type": "object", "properties": {"urgent": {"type": types}}}
    server.reply = lambda call: '{"urgent": true}'
    project.input(rows(5))
    project.job(server.task(output=output, cascade={"first": "small"}))
    assert project.run()["counts"]["succeeded"] == 5


def test_lists_of_rows_mark_the_guesses(project, server):
    set_up(project, server)
    summary = project.run()
    guesses, badge = guessed(summary), 'class="badge guessed"'
    project.cli("report", "-o", "report.html")
    assert (project.folder / "report.html").read_text().count(badge) == len(guesses) > 0
    with contextlib.closing(Viewer(project.folder)) as page:
        listed = page.get(f"/jobs/{summary['job']}/{summary['batch']}/rows", until="guessed")
    assert listed.source.count(badge) == len(guesses.keys() & map(int, listed.keys))
