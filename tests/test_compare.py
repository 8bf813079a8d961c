"""`compare`, through the command and the library."""

import asyncio
import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from batch_server import BatchServer
from model_server import error
from project import QUICK, rows, wait_until
from protocols import Say, use

import batchrun
from batchrun.review.verdicts import Difference

pytestmark = pytest.mark.usefixtures("project")
# A call of the test server then costs $0.00014.
PRICE, CALL = {"input": 10, "output": 20}, 14e-5
# The rows whose number is a multiple of this are those that a model gets wrong.
WRONG_AT = {"m": 10, "near": 20, "poor": 2}


def team_of(number):
    return "ab"[number % 3 == 0]


def label(call):
    number = int(call.prompt.split()[-1])
    is_wrong = number % WRONG_AT[call.body["model"]] == 0
    return json.dumps({"team": "c" if is_wrong else team_of(number)})


def set_up(project, server, count=100, task=None, **settings):
    project.input([row | {"truth": f" {team_of(int(row['id'])).upper()}"} for row in rows(count)])
    task = server.task(output={"team": ["a", "b", "c"]}, price=PRICE) | (task or {})
    project.job(task, retry=QUICK, **settings)
    server.reply = label


def compare(project, *variants, sample=100, more=("--gold", "truth"), **options):
    words = [word for variant in variants for word in ("--variant", variant)]
    return project.json("compare", "job.yaml", "--sample", sample, *words, *more, **options)["variants"]


def column(variants, name):
    return [variant[name] for variant in variants]


def asked(server):
    return Counter((call.body["model"], call.prompt) for call in server.calls)


def test_accuracy_and_whether_a_difference_may_be_chance(project, server):
    set_up(project, server, input={"ignore": ["truth"]})
    found = compare(project, "task.model=near", "task.model=poor")
    assert column(found, "name") == ["as written", "task.model=near", "task.model=poor"]
    assert column(found, "accuracy") == [0.9, 0.95, 0.5]
    assert column(found, "may_be_chance") == [None, True, False]
    assert (found[1]["better"], found[1]["worse"], found[1]["p_value"]) == (5, 0, 0.0625)
    words = "--variant", "task.model=near", "--variant", "task.model=poor"
    printed = project.cli("compare", *words, "--gold", "Truth").stdout
    assert "2: the difference from 1 may be chance" in printed and "3: worse than 1" in printed
    assert "300 model calls replayed" in printed and "is costed at the task.price of the job's" in printed
    found = compare(project, "task.model=near", "task.model=poor", more=())
    assert (column(found, "agreement"), column(found, "accuracy")) == ([1, 0.95, 0.6], [None] * 3)
    assert len(server.calls) == 300


def test_misleading_figures_get_a_note(project, server, backup):
    set_up(project, server, 5)
    variants = ["task.system=Be brief; say {{ truth }}", f"task.base_url={backup.url}"]
    variants.append("task.cascade={first: local, agreement: 0.95}")
    leak, address, cascade = batchrun.compare("job.yaml", variants=variants, gold="truth").notes
    assert "task.system reads 'truth'" in leak and "another address" in address and not backup.calls
    assert "leaves task.cascade out" in cascade


def test_the_exact_test_has_the_known_values():
    assert Difference(0, 0).p_value == Difference(7, 7).p_value == 1
    assert Difference(16, 6).p_value == Difference(6, 16).p_value == pytest.approx(0.05247879)
    assert 0 < Difference(1100, 900).p_value < 1e-5


def test_no_call_is_paid_for_twice_and_replays_keep_their_cost_and_time(project, server):
    async def slowly(call):
        await asyncio.sleep(0.02)
        return Say(label(call), tokens=(10, 2, 0) if call.body["model"] == "m" else (30, 8, 0))

    set_up(project, server, 40)
    server.reply = slowly
    project.run("--sample", 5)
    first = compare(project, "task.model=near", sample=10)
    assert column(first, "replayed") == [5, 0]
    assert column(first, "spent_usd") == pytest.approx([5 * CALL, 10 * 46e-5])
    again = compare(project, "task.model=near", sample=10)
    assert len(server.calls) == 20 and column(again, "spent_usd") == [0, 0]
    assert column(first, "cost_usd") == column(again, "cost_usd") == pytest.approx([40 * CALL, 40 * 46e-5])
    assert min(column(again, "latency")) >= 0.02
    dearer = compare(project, "task.price.input=24; limits.concurrency=1", "task.model=near", sample=20)
    assert dearer[1]["cost_usd"] == pytest.approx(80 * CALL) and dearer[1]["seconds"] >= 40 * 0.02
    assert project.run()["replayed"] == 15
    assert project.run("--set", "task.model=near", "--redo")["replayed"] == 20
    assert len(asked(server)) == len(server.calls) == 80


def test_a_variant_with_several_samples_builds_on_the_jobs_own_calls(project, server):
    set_up(project, server, 5)
    for _ in range(2):
        found = compare(project, "task.samples=5")
        assert column(found, "cost_usd") == pytest.approx([5 * CALL, 15 * CALL])
    assert project.run("--set", "task.samples=5")["replayed"] == len(server.calls) == 15


def test_a_rejected_answer_is_part_of_the_cost_when_replayed(project, server):
    set_up(project, server, 5)
    server.reply = lambda call: "no JSON" if len(call.messages) < 3 else label(call)
    for _ in range(2):
        assert column(compare(project, "task.model=near"), "cost_usd") == pytest.approx([10 * CALL] * 2)
    assert len(server.calls) == 20


def test_the_latest_batch_and_its_alerts_and_table_are_left_alone(project, server):
    settings = {"notify": [{"command": ["sh", "-c", "echo x >> told"], "when": "always"}]}
    set_up(project, server, 5, results={"to": "out.db", "table": "labels"}, **settings)
    compare(project, "task.model=near")
    assert project.json("list") == []
    assert not {"told", "out.db"} & {path.name for path in project.folder.iterdir()}
    sqlite3.connect("out.db").close()
    assert project.run("--set", "task.model=near")["replayed"] == 5

    def state():
        files = [path for path in project.folder.rglob("*") if "checkpoint" not in path.name]
        kept = {path: path.is_file() and path.read_bytes() for path in files if path.name != "lock"}
        return kept, project.json("list"), project.json("status")

    before = state()
    compare(project, "task.model=poor")
    assert state() == before
    assert project.run("--set", "task.model=near")["batch"] == before[2]["batch"]
    assert len(server.calls) == 15


def test_a_second_night_pays_only_for_what_has_changed(project, server):
    set_up(project, server, 20)
    compare(project, "task.model=near")
    project.cli("prune")
    changed = [row | {"truth": "a", "added": "x"} for row in rows(20)]
    changed[3]["text"] = "edited row 3"
    project.input(changed[::-1])
    compare(project, "task.model=near")
    assert [call.prompt for call in server.calls[40:]] == ["edited row 3"] * 2
    project.cli("prune", "--older-than", "0")
    assert column(compare(project, "task.model=near"), "replayed") == [0, 0]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_it_goes_on_after_being_ended(project, server, ending):
    async def hang_at_last(call):
        if len(server.calls) == 16:
            await asyncio.Event().wait()
        return label(call)

    set_up(project, server, 10, limits={"concurrency": 1})
    server.reply = hang_at_last
    process = project.start("compare", "--variant", "task.model=near")
    wait_until(lambda: len(server.calls) == 16)
    process.kill() if ending == "kill" else project.cli("stop", "--now")
    assert process.wait() == (-9 if ending == "kill" else 143)
    assert column(compare(project, "task.model=near"), "replayed") == [10, 5]
    assert len(server.calls) == 21 and not (project.folder / "batches/job/.compare").exists()


def test_one_budget_covers_all_variants_and_tries(project, server):
    set_up(project, server, 10, limits={"max_cost": 15.5 * CALL})
    for _ in range(2):
        found = compare(project, "task.model=near", "task.model=poor", code=3)
        assert column(found, "stop_reason")[1:] == ["max_cost"] * 2 and len(server.calls) == 15
    more = "--set", f"limits.max_cost={30.5 * CALL}"
    assert column(compare(project, "task.model=near", "task.model=poor", more=more), "pending") == [0] * 3
    compare(project, "task.prompt=Next: {{ text }}")
    assert len(server.calls) == 40


def test_failed_rows_are_wrong_and_a_variant_that_stops_leaves_the_others(project, server):
    def reply(call):
        model = call.body["model"]
        return error(401) if model == "locked" else "no JSON" if model == "poor" else label(call)

    set_up(project, server, 40)
    server.reply = reply
    found = compare(project, "task.model=locked", "task.model=poor; retry.attempts=1", code=3)
    assert (column(found, "accuracy"), column(found, "failed")) == ([0.9, None, 0], [0, 0, 40])
    assert column(found, "stop_reason") == [None, "fatal", None]
    assert found[2]["errors"][0]["type"] == "Invalid"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "nothing to compare"),
        (("--variant", "task.modle=x"), "--variant 'task.modle=x'"),
        (("--variant", "near"), "sets nothing"),
        (("--variant", "task.prompt={{ txet }}"), "'txet', which is no column"),
        (("--variant", "input.key=text"), "share the job's name and input"),
        (("--variant", "limits.max_cost=9"), "one budget"),
        (("--variant", "task.model=near"), "given twice"),
        (("--variant", "task.tools=[{mcp: [no-such-program]}]"), "no-such-program"),
        (("--variant", "task.model=poor", "--gold", "truht"), "Did you mean 'truth'"),
        (("--variant", "task.model=poor", "--field", "taem"), "Did you mean 'team'"),
        (("--variant", "task.output={x: string, y: string}", "--gold", "truth"), "several fields"),
    ],
)
def test_a_mistake_is_named_before_any_call(project, server, words, said):
    set_up(project, server, 5)
    good = ("--variant", "task.model=near") if words else ()
    assert said in project.cli("compare", *good, *words, code=2).stderr and not server.calls


def test_it_never_acts(project, server):
    project.input(rows(3))
    project.code("""
        def task(row):
            ran("task")
            return 1
        def with_step(row, ctx):
            return ctx.step("pay", ran, "step", idempotent=False)
        def refund(order: str):
            "Pays."
            ran("tool")
    """)
    project.job({"idempotent": False})
    found = compare(project, "task.python=tasks.py:with_step; task.idempotent=true", more=())
    assert column(found, "skipped") == [3, 3]
    project.job(server.task(tools=[{"python": "tasks.py:refund", "idempotent": False}]))
    server.script(use("refund", order="A"), "done")
    assert "comes to an action" in project.cli("compare", "--variant", "task.model=near").stdout
    assert not project.ran()
    assert project.run()["replayed"] == 3 and project.ran() == {"tool": 3}


def agent(row, ctx):
    import urllib.request

    body = json.dumps({"model": ctx.model, "messages": [{"role": "user", "content": row["text"]}]}).encode()
    headers = {"Authorization": f"Bearer {ctx.api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{ctx.base_url}/chat/completions", body, headers)):
        return ctx.ask(f"Again {row['text']}", output={"team": "string"})


def test_the_library_compares_agents_on_rows_that_can_be_read_once(server):
    server.reply = label
    job = {"task": {"python": agent, "model": "m", "base_url": server.url, "price": PRICE}}
    for _ in range(2):
        found = batchrun.compare(job, iter(rows(8)), variants=[{"task": {"model": "poor"}}], sample=4)
        assert column(found.variants, "cost_usd") == pytest.approx([16 * CALL] * 2)
    assert (found.sample, found.rows, found.field, len(server.calls)) == (4, 8, "team", 16)
    assert batchrun.run(job, rows(8), task={"model": "poor"}).summary["replayed"] == 8


def test_equal_requests_stay_apart_and_dedupe_is_projected_from_the_whole_input(project, server):
    project.write("in.csv", "text\n" + "".join(f"row {number % 50}\n" for number in range(200)))
    project.write("job.yaml", json.dumps({"input": {"path": "in.csv"}, "task": server.task(price=PRICE)}))
    found = compare(project, "task.dedupe=true", sample=30, more=())
    assert column(found, "cost_usd") == pytest.approx([200 * CALL, 50 * CALL]) and len(server.calls) == 30
    assert project.run()["replayed"] == 30 and len(server.calls) == 200


def test_a_batch_apis_replies_are_projected_at_the_price_of_each_way(project):
    with closing(BatchServer()) as provider:
        project.input(rows(10))
        project.job(provider.task(via="batch", price=PRICE))
        project.run()
        found = compare(project, "task.via=live", "task.model=other", more=())
        assert column(found, "cost_usd") == pytest.approx([5 * CALL, 10 * CALL, 5 * CALL])
        assert column(found, "replayed") == [10, 10, 0]


def test_vectors_are_stored_for_the_real_run(project, embedder):
    project.input(rows(10))
    project.job({"embed": "{{ text }}", "model": "m", "base_url": embedder.url, "price": {"input": 100}})
    for _ in range(2):
        found = compare(project, "task.model=other", more=())
        assert column(found, "cost_usd") == pytest.approx([0.002] * 2)
    assert project.run()["replayed"] == 10 and embedder.embedded.total() == 20
