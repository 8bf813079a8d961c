"""Each bad night gives exactly one alert, and a quiet night none."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from hook_server import HookServer
from project import BATCHRUN, rows, wait_until

import batchrun
from batchrun.alerts import watch
from batchrun.errors import JobLocked, UsageError

NOTIFY = [{"url": "${SLACK_URL}"}, {"url": "${PING_URL}", "when": "success"}]
TASK = """
    def task(row):
        ran(row["id"])
        if row["text"] == "hang":
            hold()
        if row["text"] == "skip":
            raise batchrun.Skip("no order number")
        if row["text"] == "fatal":
            raise batchrun.FatalError("the till is shut")
        if row["text"].startswith("bad"):
            raise batchrun.PermanentError(row["text"])
        return "ok"
"""


@pytest.fixture
def hook(project, monkeypatch):
    monkeypatch.setattr(watch, "has_terminal", lambda: False)  # also under `pytest -s`
    with closing(HookServer()) as made:
        monkeypatch.setenv("SLACK_URL", f"{made.url}/slack")
        monkeypatch.setenv("PING_URL", f"{made.url}/ping")
        project.code(TASK)
        project.job(notify=NOTIFY)
        yield made


def saying(text, count=5, start=0):
    return [row | {"text": text} for row in rows(count, start)]


def night(project, records=None, **options):
    if records:
        project.input(records)
    try:
        return batchrun.run("job.yaml", **options)
    except UsageError as error:
        return error


def alert(hook, path="slack"):
    """The text of the only one. The night is no success."""
    (message,) = hook.take(path)
    assert hook.take("ping") == []
    return message["text"]


def is_quiet(hook):
    return (hook.take(), len(hook.take("ping"))) == ([], 1)


def stored_bytes(project):
    return b"".join(path.read_bytes() for path in (project.folder / "batches").rglob("*") if path.is_file())


def test_a_week_of_nights(project, hook):
    night(project, rows(5))
    assert is_quiet(hook)

    Path("in.csv").unlink()
    night(project)
    assert "could not start. There is no input file" in alert(hook)
    status = project.cli("status").stdout
    assert status.index("the last run could not start") < status.index("is complete")

    project.write("in.csv", "id,text\n")
    assert night(project).news == ["The input has no rows. Check what writes it."]
    assert "no rows" in alert(hook)
    assert project.json("status")["failed_start"] is None

    night(project, saying("skip"))
    assert "skipped, as in: no order number" in alert(hook)

    bad = [*rows(5), {"id": "x", "text": "bad"}]
    night(project, bad)
    assert f"Next: batchrun failures job --state {project.folder}/batches" in alert(hook)
    night(project, [*bad, *rows(1, 5)])
    assert is_quiet(hook)

    night(project, [*bad, *saying("skip", start=10)])
    assert "Every new row was skipped" in alert(hook)

    night(project, saying("fatal", 1))
    assert "stopped early. Fatal: the till is shut" in alert(hook)

    night(project, rows(5))
    assert is_quiet(hook)
    project.code("def task(row): return 'changed'")
    night(project)
    assert "--redo" in alert(hook)
    assert hook.url.encode() not in stored_bytes(project)


def test_rows_that_skip_if_turns_away_every_night_are_not_new(project, hook):
    project.job(notify=NOTIFY, input={"skip_if": "text == 'old'"})
    night(project, [*saying("old", 6, start=10), *rows(2)])
    assert is_quiet(hook)
    night(project, [*saying("old", 6, start=10), *rows(1)])
    assert is_quiet(hook)


def test_a_missing_key_on_the_first_night_is_in_the_json_the_alert_and_the_status(project, hook):
    project.input(rows(5))
    project.job({"prompt": "{{ text }}", "model": "openai/m"}, notify=NOTIFY)
    printed = project.run(code=2)
    (message,) = hook.take()
    assert "OPENAI_API_KEY" in printed["error"] and printed["error"] in message.pop("text")
    assert printed == message == {"state": "error", "error": printed["error"]}
    assert project.json("status")["failed_start"]["error"] == printed["error"]


def test_trouble_that_goes_on_is_told_once_a_day_and_again_after_it_has_passed(project, hook, monkeypatch):
    for trouble in (lambda: night(project, data="gone.csv"), lambda: night(project, saying("fatal", 1))):
        trouble()
        assert alert(hook)
        trouble()
        assert (hook.take(), hook.take("ping")) == ([], [])
        night(project, rows(5))
        assert is_quiet(hook)
        trouble()
        assert alert(hook)
        with monkeypatch.context() as tomorrow:
            tomorrow.setattr(time, "time", lambda now=time.time: now() + 86400)
            trouble()
        assert alert(hook)


def test_a_jump_in_fallbacks_is_news_and_their_usual_share_is_not(project, hook):
    project.job(
        notify=NOTIFY,
        errors=[{"when": "Permanent", "then": "fallback"}],
        fallback=[{"python": "spare.py:task"}],
    )
    project.write("spare.py", "def task(row): return 'spare'")

    def with_fallbacks(number, count, total):
        night(project, [*saying("bad", count, 1000 * number), *rows(total - count, 1000 * number + count)])

    with_fallbacks(1, 1, 5)
    assert is_quiet(hook)
    with_fallbacks(2, 30, 60)
    assert "30 of 60 new results came from a fallback" in alert(hook)
    with_fallbacks(3, 32, 60)
    assert is_quiet(hook)
    with_fallbacks(4, 20, 20)
    assert "retry job --fallbacks" in alert(hook)
    with_fallbacks(5, 5, 5)
    assert (hook.take(), hook.take("ping")) == ([], [])  # The same trouble, on the same day.


def test_a_stop_with_no_failed_row_does_not_point_to_the_failures(project, hook):
    project.job(notify=NOTIFY, errors=[{"when": "Permanent", "then": "fallback"}], fallback=[{"value": "x"}])
    assert night(project, saying("bad", 200)).state == "stopped"
    assert "Next: batchrun status job" in alert(hook)


def test_rows_that_wait_for_a_person_are_told_of_once(project, hook):
    project.job({"idempotent": False, "approve": "text == 'big'"}, notify=NOTIFY)
    waiting = saying("big", 1, start=9)
    night(project, [*rows(4), *waiting])
    assert "Waiting for a person: 1 row (NeedsApproval)" in (text := alert(hook))
    assert "1 row newly in need of a person." in text
    night(project, [*rows(5), *waiting])
    assert is_quiet(hook)


@pytest.mark.parametrize("line", ["notify: [{url: ADDRESS}] x: y", "notify: {url: ADDRESS, url: ADDRESS}"])
def test_a_secret_on_a_broken_line_is_not_stored(project, line):
    project.write("job.yaml", line.replace("ADDRESS", "'http://127.0.0.1:1/s3cret'"))
    assert "not valid YAML at line 1" in project.cli("run", "job.yaml", code=2).stderr
    assert b"not valid YAML" in stored_bytes(project) and b"s3cret" not in stored_bytes(project)


def test_a_broken_job_file_still_alerts(project, hook):
    project.job(notify=NOTIFY, name="triage")
    night(project, rows(5))
    assert is_quiet(hook)
    for broken, said in [("{task: [", "not valid YAML"), ("notfy: x", "Unknown key"), (None, "no job file")]:
        project.write("job.yaml", broken) if broken else Path("job.yaml").unlink()
        project.cli("run", "job.yaml", code=2) if not broken else night(project)
        assert said in (text := alert(hook)) and text.startswith("triage on ")
    assert "could not start" in project.cli("status", "job.yaml", code=2).stdout

    # An address that is written out is never stored, but its own lines can still be read.
    project.write("new.yaml", f"task: {{hook: {hook.url}/slack: [\nnotify:\n  - url: {hook.url}/slack\n")
    with pytest.raises(UsageError):
        batchrun.run("new.yaml")
    assert "not valid YAML" in alert(hook)
    assert hook.url.encode() not in stored_bytes(project)


def test_a_persons_mistakes_page_nobody(project, hook):
    night(project, rows(5))
    assert is_quiet(hook)
    assert "--bogus" in project.run("--bogus", code=2)["error"]
    assert isinstance(night(project, concurrency="many"), UsageError)
    for mistake in (lambda: batchrun.retry(key="nobody"), lambda: batchrun.run("jbo.yaml")):
        with pytest.raises(UsageError):
            mistake()
    ours, terminal = pty.openpty()
    assert subprocess.run([BATCHRUN, "run", "job.yaml", "tickest.csv"], stderr=terminal).returncode == 2
    os.close(ours), os.close(terminal)
    assert "tickest.csv" in project.json("status")["failed_start"]["error"]
    assert (hook.take(), hook.take("ping")) == ([], [])
    assert [path.name for path in Path("batches").glob("*/")] == ["job"]

    project.cli("run", "--env-file", "gone.env", code=2)
    assert "gone.env" in alert(hook)


def test_signals_deaths_and_overlaps(project, hook):
    project.input(saying("hang", 1))

    def hanging():
        before = project.ran().total()
        process = project.start()
        wait_until(lambda: project.ran().total() > before)
        return process

    def end(process, *numbers):
        for number in numbers:
            process.send_signal(number)
            assert number == signal.SIGKILL or number != numbers[0] or "Stopping" in _until_stop(process)
        process.wait()

    process = hanging()
    for hours, alerts in [(1, 0), (7, 1), (None, 0)]:
        if hours:
            os.utime("batches/job/lock", (0, time.time() - hours * 3600))
        with pytest.raises(JobLocked):
            night(project)
        assert len(hook.take()) == alerts
        assert bool(project.cli("run", "--quiet", code=75).stderr) == (hours != 1)
    end(process, signal.SIGTERM, signal.SIGINT)
    assert "ended by SIGTERM" in alert(hook)

    end(hanging(), signal.SIGINT, signal.SIGTERM)
    end(hanging(), signal.SIGKILL)
    end(hanging(), signal.SIGKILL)
    assert (hook.take(), hook.take("ping")) == ([], [])
    end(hanging(), signal.SIGKILL)
    assert "2 runs in a row" in alert(hook)

    night(project, rows(5))
    (message,) = hook.take()
    assert "died" in message["text"] and len(hook.take("ping")) == 1
    night(project)
    assert is_quiet(hook)


def _until_stop(process):
    return next(line for line in process.stderr if "Stopping" in line)


def test_what_was_not_delivered_is_sent_next_time_once_and_only_there(project, hook, capsys):
    project.job(notify=[*NOTIFY, {"url": f"{hook.url}/other"}, {"url": f"{hook.url}/all", "when": "always"}])
    hook.statuses = {"slack": 503, "ping": 302}
    night(project, saying("bad", 1))
    assert "notify.0: ${SLACK_URL} answered with HTTP 503" in capsys.readouterr().err
    assert len(hook.take("other")) == 1
    assert "HTTP 302" in night(project, rows(5)).notes[-1]
    assert "1 alert could not be delivered" in project.cli("status").stdout

    hook.statuses = {}
    night(project)
    (late,) = hook.take()
    assert late["text"].startswith("Delayed from ") and late["new_failures"] == 1
    assert len(hook.take("ping")) == 1
    night(project)
    assert is_quiet(hook) and hook.take("other") == [] and len(hook.take("all")) == 4
    assert hook.url.encode() not in stored_bytes(project)


def test_status_forgets_what_an_address_has_missed_once_it_is_replaced(project, hook):
    hook.statuses = {"typo": 404}
    project.job(notify=[{"url": f"{hook.url}/typo"}])
    night(project, saying("bad", 1))
    assert project.json("status")["undelivered"] == 1
    project.job(notify=NOTIFY)
    night(project)
    assert is_quiet(hook) and project.json("status")["undelivered"] == 0


def test_rows_text_pings_nobody_by_post_apprise_or_command(project, hook):
    script = 'cat > summary.json; printf "%s" "$BATCHRUN_ALERT" > "$1"; echo "${PING_URL}" > ping'
    os.environ["PING_URL"] += ";touch hacked"
    project.job(
        notify=[
            NOTIFY[0],
            {"url": f"{hook.url.replace('http', 'json')}/apprise"},
            {"command": ["sh", "-c", script, "sh", "${ALERT_FILE}"]},
        ]
    )
    hostile = "bad <!channel> <@U1> @everyone [a](http://b) <http://b|a> ann@example.com\nNext: rm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALERT_FILE", "told.txt")
        night(project, saying(hostile, 1))
    (through_apprise,) = hook.take("apprise")
    for text in (alert(hook), through_apprise["message"], Path("told.txt").read_text()):
        assert "channel" in text and "ann@example.com" in text
        assert [mark for mark in ("<!", "<@", "@everyone", "](", "<http", "\nNext: rm") if mark in text] == []
    assert json.loads(Path("summary.json").read_text())["text"] == Path("told.txt").read_text()
    assert not Path("hacked").exists()


def test_a_plain_command_gets_the_summary_alone_and_a_failing_one_only_twice(project, hook):
    project.job(notify=["sh", "-c", "tr -d '\\n' >> told; echo >> told; exit 1", "${AS_IT_IS}"])
    summary = night(project, saying("bad", 1)).summary
    night(project), night(project)
    assert [json.loads(line) for line in Path("told").read_text().splitlines()] == [summary, summary]


@pytest.mark.parametrize(
    ("recipient", "said"),
    [
        ({"url": "${UNSET_URL}"}, "needs UNSET_URL"),
        ({"url": "nosuch://hunter2"}, "no address that Apprise knows"),
        ({"url": "http://:hunter2"}, "no valid host"),
        ({"url": "hunter2"}, "must be an address"),
        ({"command": "no-such-program"}, "no program"),
        ({"url": "${SLACK_URL}", "when": "sucess"}, "Did you mean 'success'"),
        ("https://example.com/hunter2", "in place of a program"),
    ],
)
def test_a_dry_run_checks_the_set_up(project, hook, recipient, said):
    from batchrun.api import Choices, forecast

    project.job(notify=[recipient])
    with pytest.raises(UsageError, match=said) as caught:
        forecast("job.yaml", rows(1), Choices(), state=None, sample=None)
    assert "hunter2" not in str(caught.value) and hook.take() == []


def test_what_apprise_could_not_deliver_is_sent_next_time(project, hook, capsys):
    project.job(notify=[{"url": f"{hook.url.replace('http', 'json')}/hunter2"}])
    hook.statuses = {"hunter2": 503}
    assert "did not take the message" in night(project, saying("bad", 1)).notes[-1]
    assert "hunter2" not in capsys.readouterr().err
    hook.statuses = {}
    night(project)
    (late,) = hook.take("hunter2")
    assert late["message"].startswith("Delayed from ")


def test_without_apprise_the_run_goes_on_and_says_what_to_install(project, hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    project.job(notify=[{"url": "json://127.0.0.1:1/x"}])
    assert "pip install apprise" in night(project, saying("bad", 1)).notes[-1]


def test_resume_says_what_to_set_where_a_secret_was_not_stored(project, hook):
    command = ["sh", "-c", "echo ok", "sh", "--token", "hunter2"]
    job = {"task": {"command": command}, "notify": [{"url": f"{hook.url}/slack"}]}
    batchrun.run(job, rows(5), limit=1)
    assert b"hunter2" not in stored_bytes(project)
    with pytest.raises(UsageError, match=r"--set task\.command="):
        batchrun.resume()
    assert project.json("status")["undelivered"] == 0
    batch = batchrun.resume(task={"command": command})
    assert batch.state == "complete" and "--set notify=" in batch.notes[-1]


def test_the_upgrade_removes_secrets_also_from_free_pages(project, hook):
    fixture = Path(__file__).parents[1] / "checkpoint/fixtures/format-1"
    for name in ("job.yaml", "rows.csv", "tasks.py"):
        project.write(name, (fixture / name).read_bytes())
    path = project.write("batches/job/checkpoint.db", (fixture / "checkpoint.db").read_bytes())
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")
        job = json.loads(db.execute("SELECT job FROM batches").fetchone()[0])
        for notify in (
            "curl https://example.com/earlier-hunter2 " * 2000,
            "curl https://example.com/hunter2",
        ):
            job["written"]["notify"] = notify
            db.execute("UPDATE batches SET job = ?", (json.dumps(job),))
    assert b"earlier-hunter2" in path.read_bytes()
    project.write("ready", "")
    assert batchrun.resume("job.yaml", state="batches").counts["pending"] == 0
    assert b"hunter2" not in stored_bytes(project)


def test_the_crontab_line_prints_trouble_for_crons_mail_and_logs_the_rest(project, hook):
    project.code("def task(row): print('chatter'); return 1 / int(row['id'])")
    line = project.cli("cron", "job.yaml", "--schedule", "@daily").stdout.removeprefix("@daily ")
    assert BATCHRUN in line

    def mail():
        done = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    code, text = mail()
    assert code == 2 and "There is no input file" in text
    project.input(rows(5))
    code, text = mail()
    assert code == 1 and text.startswith("1 row newly failed.") and "chatter" not in text
    assert mail() == (1, "")
    log = Path("job.log").read_text()
    assert "There is no input file" in log and "chatter" in log and log.count("is complete") == 2
