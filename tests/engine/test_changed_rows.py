"""An action follows its row's key: no edit to the row, the input's settings or the task repeats it."""

import asyncio
import json
from collections import Counter

import pandas as pd
import pytest
from project import QUICK, nonzero, read_csv, read_json_lines, rows
from protocols import Say, use

import batchrun

pytestmark = pytest.mark.usefixtures("project")


class Mailer:
    """A task that acts, and the idempotency key that each row's actions had."""

    def __init__(self):
        self.sent = []

    def send(self, row, ctx):
        self.sent.append((str(row["id"]), ctx.idempotency_key))
        if row["text"] == "doubtful":
            raise TimeoutError
        return f"sent {row['text']}"

    @property
    def counts(self):
        return Counter(key for key, _ in self.sent)

    def run(self, data, input=None, task=None, **options):
        task = {"python": self.send, "idempotent": False, **(task or {})}
        job = {"name": "job", "task": task, "input": {"key": "id"} if input is None else input}
        return batchrun.run(job, data, retry=QUICK, **options)


@pytest.fixture
def mailer():
    return Mailer()


def results(batch):
    return read_json_lines(batch.files["results"])


def endings(batch):
    return [line["error"]["type"] if line["error"] else line["output"] for line in results(batch)]


def edited(records, *keys, text="edited"):
    return [row | {"text": text} if row["id"] in keys else row for row in records]


def with_column(records, value="x"):
    return [row | {"added": value} for row in records]


def once(count):
    return dict.fromkeys(map(str, range(count)), 1)


def test_a_changed_row_waits_for_a_person_and_says_what_changed(project):
    project.code("def task(row):\n    ran(row['id'])\n    return 'sent ' + row['text']")
    project.job(
        {"idempotent": False}, fallback=[{"value": "spare"}], errors=[{"when": "Exception", "attempts": 3}]
    )
    project.input(rows(30))
    project.run()
    project.input(edited(rows(31), *once(30)))
    summary = project.run(code=1)

    assert (summary["state"], nonzero(summary["counts"])) == ("complete", {"failed": 30, "succeeded": 1})
    failure = read_csv(summary["files"]["failures"])[0]
    assert failure["_error_type"] == "Repeat"
    assert "text: 'row 0' -> 'edited'" in failure["_error"] and "was done on 20" in failure["_error"]
    project.cli("retry", code=1)
    project.cli("retry", "--from", summary["files"]["failures"], code=1)
    project.cli("retry", "--error", "InDoubt", code=1)
    assert project.ran() == once(31)

    project.cli("retry", "--key", "0", "--key", "1", code=1)
    project.cli("resolve", "2", "3", "job", "--skip", code=1)
    assert "26 rows are marked done" in project.cli("resolve", "--error", "Repeat", "--done").stderr
    # What a person has said still holds once every row runs again.
    project.input(with_column(edited(rows(31), *once(30))))
    found = read_csv(project.run()["files"]["results"])
    assert [row["output"] for row in found[:5]] == ["sent edited", "sent edited", "", "", "sent row 4"]
    assert project.ran() == once(31) | {"0": 2, "1": 2}


@pytest.mark.parametrize(
    ("on_change", "ending", "times"),
    [("ask", "Repeat", 1), ("keep", "sent row 0", 1), ("act", "sent edited", 2)],
)
@pytest.mark.parametrize("is_set_afterwards", [False, True])
def test_on_change_says_what_becomes_of_a_changed_row(mailer, on_change, ending, times, is_set_afterwards):
    mailer.run(rows(2))
    if is_set_afterwards:
        mailer.run(edited(rows(2), "0"))
    for records in (edited(rows(2), "0"), with_column(edited(rows(2), "0"))):
        assert endings(mailer.run(records, task={"on_change": on_change})) == [ending, "sent row 1"]
    assert mailer.counts == {"0": times, "1": 1}
    assert len({key for _, key in mailer.sent}) == times + 1


def test_acting_again_as_asked_has_a_new_idempotency_key_each_time(mailer):
    for text in ("a", "b", "c"):
        batchrun.retry(mailer.run([{"id": "0", "text": text}]), error="Repeat")
    assert len(set(mailer.sent)) == 3


def test_the_idempotency_key_of_any_task_follows_the_key():
    def run(records, **task):
        return endings(batchrun.run(lambda row, ctx: ctx.idempotency_key, records, key="id", task=task))

    first = run(rows(2))
    assert run(with_column(edited(rows(2), "0"))) == first and len(set(first)) == 2
    assert run(edited(rows(1), "0", text="again"), on_change="act") != first[:1]


@pytest.mark.parametrize("first", [{"key": "id"}, {}])
def test_no_change_of_columns_settings_or_format_repeats_an_action(project, mailer, first):
    records = [
        row | {"at": "monday", "amount": "1.50", "paid": "TRUE", "day": "2027-01-02"} for row in rows(3)
    ]
    project.input(records)
    mailer.run("in.csv", first)
    typed = pd.read_csv("in.csv", parse_dates=["day"]).astype({"id": float})
    changes = [
        (with_column(records), first),
        (records[::-1], first | {"ignore": ["at"]}),
        ([row | {"at": "tuesday"} for row in records], {"key": "id", "ignore": ["at"]}),
        (typed, {"key": "id", "ignore": ["at"]}),
        ([{"ID": row["id"], "Text": row["text"]} for row in records], {"key": "text"}),
        (rows(3), {}),
    ]
    for data, settings in changes:
        assert nonzero(mailer.run(data, settings).counts) == {"succeeded": 3}
    assert mailer.counts == once(3)


def test_a_renamed_key_column_is_the_same_key():
    sent = []

    def run(records, key):
        return batchrun.run(
            lambda row: sent.append(1) or "sent", records, key=key, task={"idempotent": False}
        )

    run(rows(2), "id")
    assert endings(run([{"ticket": "0", "text": "edited"}, {"ticket": "1", "text": "row 1"}], "ticket")) == [
        "Repeat",
        "sent",
    ]
    assert sent == [1, 1]


def test_rows_that_differ_only_in_an_ignored_key_each_act():
    sent = []

    def run(*keys):
        records = [{"id": key, "text": "same"} for key in keys]
        settings = {"input": {"key": "id", "ignore": ["id"]}, "task": {"idempotent": False}}
        return endings(batchrun.run(lambda row, ctx: sent.append(ctx.key) or ctx.key, records, **settings))

    assert (run("a"), run("b"), run("b", "a"), sent) == (["a"], ["b"], ["b", "a"], ["a", "b"])


def test_with_no_key_an_input_that_lost_and_gained_rows_is_refused(mailer):
    mailer.run(rows(3), {})
    mailer.run(rows(4), {})
    mailer.run(with_column(rows(3, start=1)), {})
    with pytest.raises(batchrun.UsageError, match=r"(?s)input\.key.*on_change: act"):
        mailer.run(edited(rows(4), "2"), {})
    assert mailer.counts == once(4)
    # The key that it asks for tells the edit from the new row, even in the input that first has it.
    assert endings(mailer.run(edited(rows(5), "2")))[2:] == ["Repeat", "sent row 3", "sent row 4"]
    mailer.run(edited(rows(5), "1"), {}, {"on_change": "act"})
    assert mailer.counts == once(5) | {"1": 2}


def test_a_job_that_never_acts_needs_no_key():
    batchrun.run(len, rows(3))
    assert batchrun.run(len, edited(rows(3), "1")).summary["reused"] == 2


def test_a_doubt_stays_with_its_key_through_any_edit(project, mailer):
    doubtful = [{"id": "0", "text": "doubtful"}]
    mailer.run(doubtful)
    for records, task in [
        (rows(1), {}),
        (with_column(rows(1)), {"on_change": "act"}),
        (with_column(rows(1), "y"), {"idempotent": True}),
    ]:
        assert endings(mailer.run(records, task=task)) == ["InDoubt"]
    project.cli("prune", "--keep", 1)
    assert endings(batchrun.retry(mailer.run(rows(1)), error="InDoubt")) == ["sent row 0"]
    assert mailer.sent == [mailer.sent[0]] * 2
    # The first batch's doubt has been answered, and is not asked again.
    assert endings(mailer.run(doubtful)) == ["Repeat"]


def test_confirm_is_asked_about_the_row_as_it_was(mailer):
    asked = []
    mailer.run([{"id": "0", "text": "doubtful"}])
    confirm = lambda row, ctx: asked.append((row["text"], ctx.idempotency_key)) or True  # noqa: E731
    assert endings(mailer.run(rows(1), task={"confirm": confirm})) == ["Repeat"]
    assert asked == [("doubtful", mailer.sent[0][1])]


def test_a_failure_that_a_person_made_good_is_not_acted_on_later():
    tries = []

    def send(row):
        tries.append(1)
        raise batchrun.PermanentError("no")

    def run(records):
        return batchrun.run(send, records, key="id", task={"idempotent": False})

    batchrun.resolve("0", run(rows(1)), done=True, output="by hand")
    assert (endings(run(with_column(rows(1)))), tries) == (["by hand"], [1])


def test_an_action_is_known_again_as_a_step_and_under_a_new_name(mailer):
    mailer.run(rows(2))
    for name in ("mail", "notify"):
        step = {"name": name, "python": mailer.send, "idempotent": False}
        batch = batchrun.run({"name": "job", "task": {"steps": [step]}}, rows(2), key="id", redo=True)
        assert endings(batch) == ["sent row 0", "sent row 1"]
    assert mailer.counts == once(2)


def test_a_persons_word_covers_only_the_action_that_they_were_asked_about():
    done = []
    steps = [
        {"name": "mail", "python": lambda row: done.append("mail") or 1, "idempotent": False},
        {"name": "pay", "python": lambda row: done.append("pay") or 1, "idempotent": False},
    ]
    for records in (rows(1), edited(rows(1), "0")):
        batch = batchrun.run({"task": {"steps": steps}}, records, key="id")
    (failure,) = read_csv(batchrun.retry(batch, key="0").files["failures"])
    assert (failure["_error_type"], failure["_step"], done) == ("Repeat", "pay", ["mail", "pay", "mail"])


def test_a_changed_attachment_is_a_changed_row(project, server):
    task = server.task(attachments=["scan.png"], idempotent=False)
    for content in (b"\x89PNG one", b"\x89PNG two"):
        project.write("scan.png", content)
        batch = batchrun.run({"task": task}, rows(1), key="id")
    assert ("an attachment" in results(batch)[0]["error"]["message"], len(server.calls)) == (True, 1)


class Shop:
    def __init__(self, server):
        self.server, self.refunds = server, []

    def refund(self, amount: int, ctx):
        self.refunds.append((ctx.key, amount, ctx.idempotency_key))
        return f"refunded {amount}"

    def run(self, records, *amounts, task=None, **options):
        """The model asks for these refunds, whatever it is told."""
        self.server.script(*(use("refund", amount=amount) for amount in amounts), "done")
        task = self.server.task(tools=[{"python": self.refund, "idempotent": False}], **(task or {}))
        return batchrun.run({"name": "job", "task": task}, records, key="id", **options)

    @property
    def amounts(self):
        return [amount for _, amount, _ in self.refunds]


@pytest.fixture
def shop(server):
    return Shop(server)


def test_three_nights_of_edited_tickets_refund_none_twice(shop):
    tickets = [row | {"status": "open"} for row in rows(5)]
    shop.run(tickets, 10)
    tickets = edited(tickets, "1", "2", text="typo fixed")
    shop.run(tickets, 10)
    batch = shop.run([*(row | {"status": "closed"} for row in tickets), *rows(1, start=5)], 10)
    assert nonzero(batch.counts) == {"succeeded": 6}
    assert Counter(key for key, *_ in shop.refunds) == once(6)


@pytest.mark.parametrize(
    ("on_change", "amount", "ending", "amounts"),
    [
        ("ask", 10, "done", [10]),
        ("ask", 20, "Repeat", [10]),
        ("keep", 20, "done", [10]),
        ("act", 10, "done", [10, 10]),
        ("act", 20, "done", [10, 20]),
    ],
)
def test_on_change_for_an_agents_tool(shop, on_change, amount, ending, amounts):
    shop.run(rows(1), 10)
    batch = shop.run(edited(rows(1), "0"), amount, task={"on_change": on_change})
    assert (endings(batch), shop.amounts) == ([ending], amounts)
    assert len({key for *_, key in shop.refunds}) == len(amounts)
    last = shop.server.calls[-1]
    assert ("made already" in last.prompt) == (on_change != "act")
    assert ('Not done again: refund({"amount":10})' in str(last.results)) == (on_change == "keep")


def test_after_a_persons_word_the_agent_goes_on_from_the_call_that_was_held(project, shop):
    shop.run(rows(1), 10)
    batch = shop.run(edited(rows(1), "0"), 10, 20)
    message = results(batch)[0]["error"]["message"]
    assert 'refund({"amount":10}) was done' in message and 'now refund({"amount":20})' in message
    assert "without a person's word" in project.cli("show", "0").stdout
    calls = len(shop.server.calls)
    assert endings(batchrun.retry(batch, key="0")) == ["done"]
    assert (shop.amounts, len(shop.server.calls)) == ([10, 20], calls + 1)


def test_a_new_conversation_about_the_same_row_cannot_refund_it_in_other_words(shop):
    shop.run(rows(1), 10)
    assert (endings(shop.run(rows(1), 11, redo=True)), shop.amounts) == (["Repeat"], [10])


def test_one_conversation_may_take_several_actions_but_each_only_once(shop):
    shop.run(rows(1), 10, 20, 10)
    assert shop.amounts == [10, 20]
    assert shop.server.calls[-1].results[2].startswith("Not done again")
    shop.server.script(Say(calls=[("refund", {"amount": 5})] * 2), "done", "done")
    task = shop.server.task(tools=[{"python": shop.refund, "idempotent": False}])
    batchrun.run({"name": "other", "task": task}, rows(1))
    assert shop.amounts == [10, 20, 5]


def test_two_agent_steps_may_each_use_one_tool(server, shop):
    server.reply = lambda call: "done" if call.results else use("refund", amount=int(call.prompt[0]))
    tools = [{"python": shop.refund, "idempotent": False}]
    steps = [
        {"name": name, **server.task(prompt=f"{n} {{{{ text }}}}", tools=tools)}
        for n, name in enumerate("ab")
    ]
    assert (endings(batchrun.run({"task": {"steps": steps}}, rows(1))), shop.amounts) == (["done"], [0, 1])


def test_a_functions_own_action_with_other_arguments_is_a_repeat_even_if_it_is_caught():
    sent = []

    def task(row, ctx):
        try:
            ctx.step("mail", sent.append, row["text"], idempotent=False)
        except Exception:
            return "could not"
        return "sent"

    def run(records):
        return endings(batchrun.run(task, records, key="id"))

    assert run([row | {"status": "open"} for row in rows(2)]) == ["sent", "sent"]
    assert run([row | {"status": "shut"} for row in edited(rows(2), "1")]) == ["sent", "Repeat"]
    assert sorted(sent) == ["row 0", "row 1"]


def test_a_retried_function_cannot_act_again_in_other_words():
    sent = []

    def task(row, ctx):
        ctx.step("mail", sent.append, f"draft {ctx.attempt}", idempotent=False)
        raise ConnectionResetError

    assert (endings(batchrun.run(task, rows(1), retry=QUICK)), sent) == (["Repeat"], ["draft 1"])


def test_a_retried_function_finishes_the_actions_that_it_began_side_by_side():
    sent = []

    async def task(row, ctx):
        async def send(name):
            if (name, ctx.attempt) == ("b", 1):
                raise batchrun.TransientError
            sent.append(name)

        steps = (ctx.step("mail", send, name, idempotent=False) for name in "abc")
        for outcome in filter(None, await asyncio.gather(*steps, return_exceptions=True)):
            raise outcome
        return "sent"

    assert (endings(batchrun.run(task, rows(1), retry=QUICK)), sorted(sent)) == (["sent"], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("confirm", "ending", "calls"),
    [
        (lambda to: False, ["paid"], 2),
        (lambda to: True, [True], 1),
        (lambda to: f"paid {to}", ["paid me"], 1),
        (lambda to: None, "InDoubt", 1),
        (lambda to: 1 / 0, "InDoubt", 1),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_functions_own_action_takes_a_confirm(confirm, ending, calls, is_async):
    paid = []

    def pay(to):
        paid.append(to)
        if len(paid) == 1:
            raise TimeoutError
        return "paid"

    def plain(row, ctx):
        return [ctx.step("pay", pay, to="me", idempotent=False, confirm=confirm)]

    async def coroutine(row, ctx):
        return [await ctx.step("pay", pay, to="me", idempotent=False, confirm=confirm)]

    batch = batchrun.run(
        coroutine if is_async else plain, rows(1), retry=QUICK, fallback=[{"value": "spare"}]
    )
    assert (endings(batch), len(paid)) == ([ending], calls)


OWN_ACTION = """
def pay(key, happens):
    if os.path.exists("hang"):
        ran(f"pay{key}" if happens else "began")
        hold()
    ran(f"pay{key}")

def was_paid(key, happens):
    return f"pay{key}" in open("ran.log").read().split()

def task(row, ctx):
    ctx.step("pay", pay, row["id"], row["id"] == "0", idempotent=False, confirm=was_paid)
    return "paid"
"""


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_functions_own_confirm_settles_a_kill(project, executor):
    project.input(rows(2))
    project.code(OWN_ACTION)
    project.job(executor=executor)
    project.write("hang", "")
    project.kill_when(lambda: project.ran().total() == 2)
    (project.folder / "hang").unlink()
    project.input(with_column(rows(2)))
    assert nonzero(project.run()["counts"]) == {"succeeded": 2}
    assert project.ran() == {"pay0": 1, "began": 1, "pay1": 1}


@pytest.mark.parametrize(
    ("words", "said"),
    [((), "Name the rows"), (("--error", "Repeat"), "has failed as Repeat"), (("0", "7"), "'7' is not in")],
)
def test_a_verdict_on_no_row_or_the_wrong_one_changes_nothing(project, words, said):
    batchrun.run(lambda row: 1 / 0, rows(1), key="id")
    assert said in project.cli("resolve", *words, "--done", code=2).stderr
    assert json.loads(project.cli("status", "--json").stdout)["counts"]["failed"] == 1


def test_keys_that_are_only_equal_as_numbers_are_different_rows(mailer):
    mailer.run([{"id": "1.1", "text": "a"}, {"id": "007", "text": "same"}])
    later = [{"id": "1.10", "text": "b"}, {"id": "7", "text": "same"}]
    # With all else the same, a spreadsheet may have rewritten the key, so a person is asked.
    batch = mailer.run(later)
    assert endings(batch) == ["sent b", "Repeat"]
    batchrun.retry(batch, key="7")
    everything = with_column([*later, {"id": "1.1", "text": "c"}, {"id": "007", "text": "same"}])
    assert endings(mailer.run(everything)) == ["sent b", "sent same", "Repeat", "sent same"]
    assert mailer.counts == dict.fromkeys(["1.1", "1.10", "007", "7"], 1)


def test_another_key_column_repeats_nothing():
    sent = []

    def run(key, *records):
        job = {"task": {"python": lambda row: sent.append(1) or "sent", "idempotent": False}}
        return endings(batchrun.run(job, records, key=key))

    run("id", {"id": "1", "mail": "a@x"}, {"id": "2", "mail": "b@x"})
    assert run("mail", {"id": "1", "mail": "a@x"}, {"id": "2", "mail": "c@x"}) == ["sent", "Repeat"]
    with pytest.raises(batchrun.UsageError, match="'ref' is new"):
        run("ref", {"ref": "T-1", "id": "1"}, {"ref": "T-2", "id": "2"})
    assert sent == [1, 1]


def test_with_no_key_a_renamed_column_does_not_make_strangers_alike():
    sent = []

    def run(column, *people):
        records = [{column: name, "plan": "pro"} for name in people]
        return batchrun.run(lambda row: sent.append(1) or "sent", records, task={"idempotent": False})

    run("email", "ann", "bob")
    with pytest.raises(batchrun.UsageError, match=r"input\.key"):
        run("e_mail", "cat", "dan")
    assert (run("e_mail", "bob", "ann").counts["succeeded"], sent) == (2, [1, 1])


def test_json_rows_of_many_shapes_are_known_again_with_a_new_field(mailer):
    records = [
        row | {f"field {n}": n for n in range(4) if number >> n & 1} for number, row in enumerate(rows(16))
    ]
    mailer.run(records, {})
    assert (mailer.run(with_column(records), {}).counts["succeeded"], mailer.counts) == (16, once(16))


def test_a_persons_word_is_good_for_one_action():
    sent = []

    def task(row, ctx):
        ctx.step("mail", sent.append, ctx.attempt, idempotent=False)
        raise ConnectionResetError

    batch = batchrun.retry(batchrun.run(task, rows(1), retry=QUICK), error="Repeat")
    assert (endings(batch), len(sent)) == (["Repeat"], 2)


def test_an_action_that_once_failed_is_no_way_round_a_later_one():
    refunds = []

    def refund(amount):
        refunds.append(amount)
        if len(refunds) == 1:
            raise batchrun.PermanentError

    def run(text):
        task = lambda row, ctx: [ctx.step("refund", refund, row["text"], idempotent=False)]  # noqa: E731
        return batchrun.run(task, [{"id": "0", "text": text}], key="id")

    run("10")
    run("20")
    assert (endings(batchrun.retry(run("10"))), refunds) == (["Repeat"], ["10", "20"])


@pytest.mark.parametrize(
    ("settings", "broken"),
    [
        ({"key": "id"}, {"id": "", "text": "1"}),
        ({"key": "id"}, {"id": "0", "text": "1"}),
        ({}, {"id": "1", "text": "one"}),
    ],
)
def test_a_fix_that_is_later_made_in_the_input_too_acts_once(project, settings, broken):
    project.code("def task(row):\n    n = int(row['text'])\n    ran(row['id'])\n    return n")
    project.write(
        "job.yaml", json.dumps({"input": settings, "task": {"python": "tasks.py:task", "idempotent": False}})
    )
    first, fixed = {"id": "0", "text": "0"}, {"id": "1", "text": "1"}
    batch = batchrun.run("job.yaml", [first, broken])
    project.input([row | fixed for row in read_csv(batch.files["failures"])], "fixed.csv")
    batchrun.retry(batch, edited="fixed.csv")
    for records in (with_column([first, broken]), with_column([first, broken], "x")[::-1], [first, fixed]):
        assert sorted(endings(batchrun.run("job.yaml", records))) == [0, 1]
    assert project.ran() == once(2)


def test_an_action_that_takes_anothers_place_is_not_done_unasked():
    done = []

    def pay(row):
        return done.append("pay") or "paid"

    def settle_up(row):
        return done.append("settle up") or "paid"

    def run(task):
        return endings(batchrun.run({"name": "job", "task": task}, rows(1), key="id", redo=True))

    def as_step(name, function):
        return {"name": name, "python": function, "idempotent": False}

    run({"python": pay, "idempotent": False})
    assert run({"steps": [as_step("new", settle_up)]}) == ["Repeat"]
    assert run({"python": lambda row, ctx: ctx.step("new", settle_up, 1, idempotent=False)}) == ["Repeat"]
    # One edit at a time, it is followed.
    assert (
        run({"python": settle_up, "idempotent": False})
        == run({"steps": [as_step("new", settle_up)]})
        == ["paid"]
    )
    assert done == ["pay"]
    run({"steps": [as_step("new", settle_up), as_step("more", lambda row: done.append("more") or 1)]})
    assert done == ["pay", "more"]


def test_rows_that_were_done_before_the_task_was_marked_have_acted(mailer):
    mailer.run(rows(2), task={"idempotent": True})
    assert endings(mailer.run(with_column(edited(rows(2), "1")))) == ["sent row 0", "Repeat"]
    assert mailer.counts == once(2)


def test_leaving_an_agents_repeat_at_that_keeps_its_result_and_tells_the_model_the_truth(shop):
    shop.run(rows(1), 20)
    assert endings(batchrun.resolve("0", shop.run(edited(rows(1), "0"), 25), done=True)) == ["done"]
    shop.run(with_column(edited(rows(1), "0")), 25)
    assert shop.server.calls[-1].results[0].endswith("has already been done, and returned: refunded 20")
    assert shop.amounts == [20]


def test_settling_a_steps_doubt_says_how_to_run_the_steps_after_it(mailer):
    steps = [
        {"name": "pay", "python": mailer.send, "idempotent": False},
        {"name": "mail", "python": lambda row: "mailed"},
    ]
    batch = batchrun.run({"task": {"steps": steps}}, [{"id": "0", "text": "doubtful"}], key="id")
    assert "batchrun retry --key 0" in batchrun.resolve("0", batch, done=True).notes[1]
    assert (endings(batchrun.retry(batch, key="0")), mailer.counts) == (["mailed"], once(1))


def test_steps_that_are_marked_late_are_followed_through_a_new_column_with_no_key():
    done = []
    functions = {"a": lambda row: done.append("a") or 1, "b": lambda row: done.append("b") or 1}

    def run(records, idempotent):
        steps = [{"name": name, "python": code, "idempotent": idempotent} for name, code in functions.items()]
        return batchrun.run({"name": "job", "task": {"steps": steps}}, records)

    run(rows(1), True)
    run(rows(1), False)
    assert (run(with_column(rows(2)), False).counts["succeeded"], sorted(done)) == (2, ["a", "a", "b", "b"])
