import pytest
from model_server import error
from project import QUICK, nonzero, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def run(server, records, *fallback, task=None, **settings):
    job = {
        "task": server.task(**task or {}),
        "input": {"key": "id"},
        "retry": QUICK,
        "fallback": list(fallback),
    }
    return batchrun.run(job, records, **settings)


def marks(batch):
    return [
        (line["status"], line["fallback"], line["output"]) for line in read_json_lines(batch.files["results"])
    ]


def model(backup):
    return {"name": "backup", "model": "other", "base_url": backup.url}


def test_the_chain_runs_in_order_after_retries_and_never_for_a_success_or_a_bad_request(
    project, server, backup
):
    seen = []

    def guess(row, ctx):
        seen.append((row["text"], ctx.error.type))
        return "guessed" if row["id"] == "2" else ""

    server.reply = lambda call: {"row 0": "fine", "row 4": error(400)}.get(call.prompt, error(500))
    backup.reply = lambda call: "second" if call.prompt == "row 1" else error(400, "no good")
    batch = run(server, rows(5), model(backup), {"python": guess}, {"value": "spare"})

    assert marks(batch) == [
        ("succeeded", None, "fine"),
        ("retried", "backup", "second"),
        ("retried", "guess", "guessed"),
        ("retried", "value", "spare"),
        ("failed", None, None),
    ]
    assert (server.prompts["row 1"], sorted(backup.prompts), batch.summary["fallbacks"]) == (
        3,
        ["row 1", "row 2", "row 3"],
        3,
    )
    assert sorted(seen) == [("row 2", "Server"), ("row 3", "Server")]
    events = project.json("show", "3")["events"]
    assert [(event["step"], event["error_type"]) for event in events[2:]] == [
        ("task", "Server"),
        ("backup", "BadRequest"),
        ("guess", "Empty"),
        ("value", "Server"),
    ]


def test_when_every_fallback_fails_both_errors_are_kept(server, backup):
    server.reply = lambda call: error(500, "first")
    batch = run(server, rows(1), model(backup), task={"check": lambda output: False})
    failure = read_json_lines(batch.files["results"])[0]["error"]
    assert failure == {
        "type": "Server",
        "message": "HTTP 500: first; fallback backup: Invalid: check returned False",
    }


def test_no_fallback_hides_a_bad_key(server, backup):
    server.reply = lambda call: error(401)
    assert run(server, rows(3), model(backup)).stop_reason == "fatal"
    assert not backup.calls


def test_a_backups_dead_key_only_takes_the_backup_out(server, backup):
    server.reply = lambda call: "" if call.prompt.endswith("5") else "ok"
    backup.reply = lambda call: error(401)
    batch = run(server, rows(100), model(backup), {"value": "spare"}, concurrency=1)
    assert (nonzero(batch.counts), len(backup.calls)) == ({"succeeded": 90, "retried": 10}, 1)


@pytest.mark.parametrize("down", ["refusing", "failing"])
def test_in_an_outage_rows_go_straight_to_the_backup(server, backup, down):
    server.reply = lambda call: error(503)
    if down == "refusing":
        server.stop()
    batch = run(server, rows(400), model(backup), concurrency=8)
    assert (batch.state, batch.summary["fallbacks"], len(backup.calls)) == ("complete", 400, 400)
    assert len(server.calls) < 50


def test_retry_fallbacks_keeps_the_old_result_until_there_is_a_better_one(server, backup):
    server.reply = lambda call: "ok" if call.prompt == "row 0" else ""
    batch = run(server, rows(3), model(backup))
    server.reply = lambda call: "better" if call.prompt == "row 1" else error(400)
    server.prompts.clear()
    assert marks(batchrun.retry(batch, fallbacks=True)) == [
        ("succeeded", None, "ok"),
        ("retried", None, "better"),
        ("retried", "backup", "backup: row 2"),
    ]
    assert set(server.prompts) == {"row 1", "row 2"}


def test_cached_and_value_results_are_not_reused_by_later_batches(server):
    chain = {"cached": "7d"}, {"value": "spare"}
    run(server, rows(1), *chain)
    server.reply = lambda call: ""
    changed = [{"id": "0", "text": "edited"}, *rows(1, start=1)]
    assert marks(run(server, changed, *chain)) == [
        ("retried", "cached", "re: row 0"),
        ("retried", "value", "spare"),
    ]
    server.reply = lambda call: "fresh"
    assert run(server, changed, *chain).summary["fallbacks"] == 2
    assert [output for *_, output in marks(run(server, changed[::-1], *chain))] == ["fresh", "fresh"]


def test_a_cached_result_that_is_too_old_is_not_used(server):
    run(server, rows(1))
    server.reply = lambda call: ""
    assert run(server, [{"id": "0", "text": "edited"}], {"cached": "1ms"}).counts["failed"] == 1


def test_ending_on_a_value_counts_as_failing(server):
    server.reply = lambda call: ""
    assert run(server, rows(500), {"value": "spare"}, concurrency=4).stop_reason == "failure_rate"


def test_try_shows_rules_and_fallbacks_firing_and_stores_nothing(project, server):
    project.input(rows(100))
    project.job(
        server.task(), retry=QUICK, errors=[{"when": "Timeout", "attempts": 2}], fallback=[{"value": "spare"}]
    )
    shown = project.cli("try", "--inject", "Timeout=1", "-n", 2).stdout
    assert (shown.count("[rule errors.0]"), shown.count("Output  spare"), len(server.calls)) == (4, 2, 0)
    tried = project.json("try")
    assert (len(tried["items"]), len(server.calls), tried["projected"]["tokens"]) == (5, 5, 1200)
    assert not (project.folder / "batches").exists()
    assert "Did you mean 'Timeout'" in project.cli("try", "--inject", "Timeot=1", code=2).stderr


def test_dry_run_gives_the_policy_and_the_worst_case(project, server, backup):
    project.input(rows(1))
    retry = {"backoff": "fixed", "wait": 2, "jitter": 0}
    project.job(
        server.task(timeout=10), retry=retry, errors=[{"when": 503, "attempts": 5}], fallback=[model(backup)]
    )
    forecast = project.run("--dry-run")
    assert forecast["worst_case"] == {"calls": 10, "seconds": 2 * (5 * 10 + 4 * 2)}
    assert forecast["policy"][0] == {
        "when": "503",
        "rule": "errors.0",
        "action": "5 attempts, 2s apart, then fall back",
    }
    assert "10 calls and 1m56s" in project.cli("run", "--dry-run").stdout
    assert not server.calls and not backup.calls
