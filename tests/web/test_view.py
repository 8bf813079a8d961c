"""The live page, over plain HTTP. One server shows most tests a job of their own."""

import csv
import io
import json
import os
import re
from pathlib import Path
from urllib.parse import quote

import openpyxl
import pytest
from project import QUICK, rows, wait_until
from viewer import Viewer

import batchrun
from batchrun.checkpoint.folder import JobFolder

pytestmark = pytest.mark.xdist_group("view")
ODD = '</textarea></script><img src="x"> {{ 7*7 }} \x1b[31m'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("view")


@pytest.fixture(scope="module")
def page(home):
    viewer = Viewer(home, "--no-open", "--state", "batches")
    yield viewer
    viewer.close()


@pytest.fixture
def run(home, project):
    """Through the library, into the state folder that the page shows."""
    return lambda job="job.yaml", data=None, **settings: batchrun.run(
        job, data, state=home / "batches", **settings
    )


def sort_ticket(row):
    number = int(row["id"])
    if number % 10 == 1:
        raise ValueError(f"no price for item {number}")
    if number % 60 == 2:
        raise batchrun.PermanentError("withdrawn")
    return {"team": ("billing", "other")[number % 2], "urgent": number % 3 == 0, "size": number}


def test_every_row_can_be_found_and_downloaded(page, run, project, home):
    records = rows(120)
    for number, text in {4: "Un ÉTÉ chaud", 5: 'a "quoted" 100%', 6: "=1+1 c:\\temp", 8: "some text"}.items():
        records[number]["text"] = text
    batch = run(sort_ticket, records, name="found", key="id", stop={"failure_rate": 1})
    before = batch.files["checkpoint"].read_bytes()
    at = f"/jobs/found/{batch.id}"
    assert f"found Batch State Rows Outcomes Failed Cost {batch.id} complete 120 14" in page.get("/").text
    overview = page.get("/jobs/found/latest").text
    assert "106 of 120 rows have a result; 14 failed" in overview and "120 rows finished" in overview

    def keys(**query):
        return [int(key) for key in page.get(f"{at}/rows", **query).keys]

    assert keys() + keys(start=50) + keys(start=100) == list(range(120))
    assert keys(status="failed") == sorted([2, 62, *range(1, 120, 10)])
    assert keys(text="PRICE 11 valueerror") == [11, 111]
    assert keys(text="été") == [4]
    assert keys(text='"quoted"') == keys(text="%") == [5]
    assert keys(text="C:\\T") == [6]
    # Every row has these in the name of a column or a field.
    assert keys(text="text") == [8] and keys(text="urgent") == []
    assert keys(field="urgent", value="true", text="row 11") == [114, 117]
    assert keys(field="size", value="7") == [7]
    assert keys(field="team", value="bill") == []
    assert "58 rows" in page.get(f"{at}/rows", field="team", value="billing").text

    failures = page.get(f"{at}/failures")
    assert re.search("12 ValueError no price for item 1 .* 2 Permanent withdrawn", failures.text)
    withdrawn = failures.find(r'data-row href="(.*?)"')[1]
    assert page.get(withdrawn).keys == ["2", "62"]
    story = page.get(page.get(withdrawn).find(r'data-row href="(.*?)"')[0])
    assert "text: row 2" in story.text and "Error Permanent: withdrawn" in story.text
    assert "text: row 62" in page.get(story.find(r'href="([^"]*)" data-key="n"')[0]).text

    table = csv.DictReader(io.StringIO(page.get(f"{at}/results.csv", text="temp").source))
    assert [(row["id"], row["text"], row["team"]) for row in table] == [("6", "'=1+1 c:\\temp", "billing")]
    sheet = openpyxl.load_workbook(io.BytesIO(page.get(f"{at}/results.xlsx", status="failed").body)).active
    assert sheet.max_row == 1 + 14
    assert page.get(f"{at}/results.jsonl").body.count(b"\n") == 120
    assert batch.files["checkpoint"].read_bytes() == before

    Path("review.csv").write_bytes(
        page.get(f"{at}/results.csv", text="temp").body.replace(b"billing", b"sales")
    )
    project.cli("resolve", "--from", "review.csv", "--state", home / "batches", "found", code=1)
    assert keys(status="person", field="team", value="sales") == [6]


def test_bad_addresses_say_what_is_wrong(page, run):
    run(lambda row: 1, rows(1), name="small")
    at = "/jobs/small/latest"
    for path, status, problem in [
        ("/jobs/..%2Fsmall", 404, "There is no job '../small'"),
        ("/jobs/small/gone/rows", 404, "has no batch 'gone'"),
        (f"{at}/rows/2", 404, "has no row 2"),
        (f"{at}/rows/{'9' * 30}", 400, "has to be a whole number"),
        (f"{at}/rows?start=-1", 400, "start is '-1'"),
        (f"{at}/rows?status=fine", 400, "'fine' is no status"),
        (f"{at}/results.doc", 400, "cannot be downloaded as 'doc'"),
        (f"{at}/rows?text=%00%ff'%5B%C3%A9&value=%00&field=%22", 200, "No row matches"),
    ]:
        reply = page.get(path)
        assert (reply.status, problem in reply.text) == (status, True), reply.text


def test_only_the_holder_of_the_address_gets_in(page, run):
    run(lambda row: "a secret", rows(1), name="private")
    at, token = "/jobs/private/latest/rows", page.address.partition("token=")[2]
    assert page.host.startswith("127.0.0.1:")
    refused = [
        page.send("GET", at, Cookie=""),
        page.send("GET", f"{at}?token=%C3%A9", Cookie=page.cookie + "x"),
        page.send("GET", f"{at}?token={token}", Host="shop.example"),
        page.send("GET", at, Host="localhost.shop.example"),
        page.send("GET", at, Origin="http://127.0.0.1:1"),
        page.send("POST", "/jobs/private/latest/again", "row=1"),
        page.send("POST", "/jobs/private/latest/again", "row=1", Origin="null"),
    ]
    assert {(reply.status, "secret" in reply.source, reply.headers["Set-Cookie"]) for reply in refused} == {
        (403, False, None)
    }
    # As through a tunnel.
    reply = page.send("GET", f"{at}?token={token}", Cookie="", Host="localhost:9000")
    assert "a secret" in reply.text and token not in reply.source
    assert re.search("HttpOnly.*SameSite=Strict", reply.headers["Set-Cookie"])
    assert re.match("default-src 'none'.*frame-ancestors 'none'", reply.headers["Content-Security-Policy"])


def test_users_text_stays_text_on_every_screen(page, run):
    def task(row):
        if row["id"] == "bad" + ODD:
            raise ValueError(ODD)
        return {ODD: ODD[11:30]}

    for night in "12":
        records = [{"id": name + ODD, ODD: ODD} for name in ("bad", "good", night)]
        run(task, records, name="odd (1)", key="id")
    at = f"/jobs/{quote('odd (1)')}/latest"
    replies = [page.get(at + path) for path in ("/rows", "/rows/1", "/rows/2", "/failures", "/compare")]
    replies += [page.get(f"{at}/rows", **{name: ODD}) for name in ("text", "value", "cause", "status")]
    replies.append(page.post(f"{at}/retry", row=1, back=ODD, **{"cell.1": ODD + "!"}))
    for reply in replies:
        assert '</script><img src="x">' in reply.text
        assert reply.source.count("</script>") == 1 and not re.search("<img|\x1b|https?:", reply.source)


def test_a_story_has_the_prompt_that_was_sent_and_two_nights_are_compared(page, run, project, server):
    project.write("rules.txt", "Be brief.")
    project.job(server.task(prompt="{% include 'rules.txt' %} {{ text }}", system="You sort."), name="nights")
    server.reply = lambda call: call.prompt.upper()
    project.input(rows(5))
    first = run().id
    story = page.get(f"/jobs/nights/{first}/rows/2").text
    assert "System You sort. Prompt Be brief. row 1 Output BE BRIEF. ROW 1" in story
    assert "tokens: 10 in, 2 out" in story
    assert "only one batch" in page.get("/jobs/nights/latest/compare").text

    project.input([{"id": "1", "text": "edited", "new": ""}, *rows(4, 2)])
    run()
    compared = page.get("/jobs/nights/latest/compare")
    assert re.search("changed output 1 ?added 1 ?removed 1 3 rows differ", compared.text)
    assert "1 edited BE BRIEF. ROW 1 BE BRIEF. EDITED" in compared.text
    removed = page.get("/jobs/nights/latest/compare", change="removed")
    assert removed.find(r'data-row href="(.*?)"') == [f"/jobs/nights/{first}/rows/1"]

    project.write("rules.txt", "Be thorough.")
    assert "Prompt" not in page.get(f"/jobs/nights/{first}/rows/2").text


def test_a_screen_is_sent_again_only_when_something_has_changed(page, run):
    at = "/jobs/changing/latest/rows?status=succeeded"
    run(sort_ticket, rows(5, 3), name="changing", limit=2)
    first = page.get(at)
    (stamp,) = first.find(r'data-stamp="(.*?)"')
    assert (len(first.keys), page.send("GET", at, Seen=stamp).status) == (2, 204)
    run(sort_ticket, rows(5, 3), name="changing")
    assert page.send("GET", at, Seen=stamp).status == 200
    assert len(page.get(at).keys) == 5


def test_a_retry_asks_first_and_runs_only_the_rows_that_were_shown(page, run, project):
    project.code(
        """
        def task(row):
            ran(row["id"])
            if row["id"] != "0" and not os.path.exists({mended!r}):
                raise (KeyError if row["id"] == "4" else ValueError)("no")
            return row["text"]
    """.format(mended=str(project.folder / "mended"))
    )
    records = [*rows(3), {"id": "-3", "text": "=A1\r\n\x1b 007"}, *rows(1, 4)]
    project.input(records)
    project.job(name="again", retry=QUICK)
    batch, at = run(), "/jobs/again/latest"
    cause = page.get(f"{at}/failures").find(r'name="cause" value="(\w+)"')[0]
    asked = page.post(f"{at}/retry", cause=cause)
    assert "Retry 3 rows?" in asked.text
    batchrun.resolve("1", batch, done=False)
    yes = asked.find(r'name="confirmed" value="(\w+)"')[0]
    late = page.post(f"{at}/retry", cause=cause, confirmed=yes)
    assert late.status == 409 and "Retry 2 rows? Things have changed" in late.text
    assert set(project.ran().values()) == {1}

    project.write("mended", "")
    assert (
        page.confirm(f"{at}/retry", "Retry 2 rows?", cause=cause, back="//x")
        .headers["Location"]
        .endswith(batch.id)
    )
    page.get(at, until="Finished Retry 2 rows")
    assert project.ran() == {"0": 1, "1": 1, "2": 2, "-3": 2, "4": 1}
    assert batchrun.load(batch).to_pandas()["output"][3] == records[3]["text"]
    assert "No such row has a failure" in page.post(f"{at}/retry", cause=cause).text


def test_rows_in_doubt_and_denials(page, run, project):
    project.code("""
        def task(row):
            ran(row["id"])
            raise TimeoutError
    """)
    project.input([{"id": "--all", "text": "ask"}, {"id": "doubt", "text": "act"}])
    project.job({"idempotent": False, "approve": "text == 'ask'"}, name="acts")
    batch, at = run(), "/jobs/acts/latest"
    assert "No such row" in page.post(f"{at}/retry", status="failed").text
    assert "its action is done a second time" in page.post(f"{at}/again", row=2).text
    page.confirm(f"{at}/done", "Mark 1 row (doubt) as done?", row=2)
    page.get(at, until="Finished Mark")
    page.confirm(f"{at}/deny", "it would call task", status="failed", reason="--too much")
    page.get(f"{at}/rows/1", until="denied by a person: --too much")
    assert batchrun.load(batch).counts["succeeded"] == 1
    assert project.ran() == {"doubt": 1}


def test_a_failed_start_is_shown_until_a_run_starts(page, run, project):
    project.code("def task(row):\n    return 1")
    project.job(name="nightly")

    def fail_to_start():
        with pytest.raises(batchrun.UsageError):
            run()

    fail_to_start()
    assert re.search(r"nightly The last run could not start \(20.*in\.csv", page.get("/").text)
    project.input(rows(5))
    run()
    at = "/jobs/nightly/latest"
    good = page.get(at)
    assert "could not start" not in good.text
    os.remove("in.csv")
    fail_to_start()
    assert "could not start" in page.send("GET", at, Seen=good.find(r'data-stamp="(.*?)"')[0]).text


def answer(page, at, row, *typed):
    """Sends a row's form, with its first fields changed. None leaves one as it is."""
    (was,) = page.get(f"{at}/rows/{row}").find(r'name="was" value="(\w+)"')
    fields = {f"field.{number}": text for number, text in enumerate(typed) if text is not None}
    return page.post(f"{at}/answer", row=row, was=was, **fields)


def test_answers_are_checked_recorded_and_taken_back(page, run, project):
    project.code("""
        def task(row):
            return {"team": "billing", "size": 1, "note": "a\\r\\n\\x1b"}
    """)
    project.input([*rows(3), {"id": "2", "text": "the same key"}])
    project.job({"output": {"team": ["billing", "other"], "size": "integer", "note": "string"}}, name="told")
    batch, at = run(), "/jobs/told/latest"
    for row, typed, problem in [
        (1, ["sales"], "'sales' is not one of"),
        (1, [None, "many"], "'many' is not of type 'integer'"),
        (1, [None, ""], "size"),
        (1, [None, "1.5"], "1.5 is not of type 'integer'"),
        (3, [], "Row 4 has the same key"),
    ]:
        refused = answer(page, at, row, *typed)
        assert refused.status == 400 and problem in refused.text
    assert "has changed since you opened it" in page.post(f"{at}/answer", row=1, was="old").text

    assert answer(page, at, 1, "other", "7").status == answer(page, at, 2, None, None, "007").status == 303
    assert page.get(f"{at}/rows", until="2 rows Download", status="person").keys == ["0", "1"]
    assert [row["output"] for row in map(json.loads, page.get(f"{at}/results.jsonl").body.splitlines())][
        :2
    ] == [
        {"team": "other", "size": 7, "note": "a\r\n\x1b"},
        {"team": "billing", "size": 1, "note": "007"},
    ]
    page.post(f"{at}/undo", row=1)
    assert page.get(f"{at}/rows", until="1 row Download", status="person").keys == ["1"]
    assert batchrun.load(batch).summary["by_person"] == 1


def test_an_answer_that_waits_in_the_inbox_is_mentioned(page, home, run, monkeypatch):
    batch = run(lambda row: 1, rows(1), name="busy", key="id")
    monkeypatch.setattr("batchrun.handover.HANDOVER_TIME", 0)
    with JobFolder(home / "batches/busy").locked():
        batchrun.resolve("0", batch, output=2)
    assert "1 change came while the job was busy" in page.get("/jobs/busy/latest").text


def test_a_run_is_watched_and_stopped(page, home, project):
    project.code("def task(row):\n    ran(row['id'])\n    return row['id'] == '2' and hold()")
    project.input(rows(5))
    project.job(name="watched", limits={"concurrency": 1}, stop={"grace": "1h"})
    process, at = project.start("run", "job.yaml", "--state", home / "batches"), "/jobs/watched/latest"
    wait_until(lambda: "2" in project.ran())
    overview = page.get(at, until="Oldest in flight Step For 2 task")
    assert "2 of 5 rows have a result" in overview.text and overview.keys == ["2"]
    assert "running 2 row 2" in page.get(f"{at}/rows", until="5 rows").text
    page.get(f"{at}/rows/3", until="In flight for")

    page.confirm(f"{at}/stop", "Stop the run?")
    page.get(at, until="The run is stopping")
    assert process.poll() is None
    page.confirm(f"{at}/stop", "The calls of 1 row are cut off", now="yes")
    assert process.wait() == 143
    assert "Run 3 pending rows" in page.get(at).text
    assert "No run is at work" in page.post(f"{at}/stop").text


def test_the_browser_is_opened_and_a_run_outlasts_the_page(project):
    project.code("def task(row):\n    ran(os.environ['SHOP'])\n    hold()\n    return 1")
    project.input(rows(2))
    project.job()
    project.write("go", "")
    project.write(".env", "SHOP=from-the-file")
    project.run("--limit", 1, "--env-file", ".env")
    os.remove("go")
    project.write("browser", '#!/bin/sh\necho "$1" > url.new; mv url.new url').chmod(0o700)
    environment = os.environ | {"BROWSER": str(project.folder / "browser")}
    page = Viewer(project.folder, "job.yaml", "--env-file", ".env", env=environment)
    try:
        wait_until(Path("url").exists)
        opened = Path("url").read_text().strip().partition(page.host)[2]
        assert opened not in page.address
        assert [page.send("GET", opened, Cookie="").status for _ in range(2)] == [200, 403]
        page.confirm("/jobs/job/latest/resume", "Run 1 pending row?")
        wait_until(lambda: project.ran()["from-the-file"] == 2)
        page.confirm("/jobs/job/latest/resume", "Run 1 pending row?")
        port = page.host.partition(":")[2]
        assert f"--port {port} cannot be used" in project.cli("view", "--port", port, code=2).stderr
        page.close()
        assert "“Run 1 pending row” goes on" in page.said
    finally:
        project.write("go", "")
        page.close()
    wait_until(lambda: batchrun.load().state == "complete")
    assert project.ran() == {"from-the-file": 2}
