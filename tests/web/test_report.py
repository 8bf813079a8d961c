"""The report, read as a person would read it."""

import contextlib
import html
import json
import re
import sqlite3
import subprocess
from pathlib import Path

from browser import FLAGS, needs_chromium
from model_server import completion, error
from project import QUICK, rows, wait_until

MIXED = """
def task(row, ctx):
    number = int(row["id"])
    if number % 10 == 1:
        raise ValueError(f"no price for item {number}")
    if number % 10 == 2 and ctx.attempt == 1:
        raise batchrun.TransientError("busy")
    return None if number % 10 == 3 else row["text"].upper()
"""


class Page:
    def __init__(self, project, *arguments):
        self.path = Path(project.cli("report", *arguments).stdout.strip())
        self.source = self.path.read_text("utf-8")
        self.sections = dict(re.findall(r'<section id="(\w+)">(.*?)</section>', self.source, re.S))
        self.kinds = re.findall(r'data-kind="(\w+)"', self.source)

    def __getitem__(self, section):
        return " ".join(html.unescape(re.sub("<[^>]*>", "", self.sections[section])).split())


def mixed_job(project, count):
    project.input(rows(count))
    project.code(MIXED)
    project.job(retry=QUICK, fallback=[{"name": "guess", "value": "unknown"}])


def sql(summary, statement):
    with contextlib.closing(sqlite3.connect(summary["files"]["checkpoint"])) as db, db:
        return db.execute(statement).fetchall()


def test_outcomes_causes_fallbacks_and_attempts(project):
    mixed_job(project, 20)
    summary = project.run(code=1)
    checkpoint = Path(summary["files"]["checkpoint"])
    before = checkpoint.read_bytes()
    page = Page(project)
    assert page.path == checkpoint.parent / summary["batch"] / "report.html"
    assert checkpoint.read_bytes() == before
    assert list(page.sections) == ["outcomes", "progress", "failures", "latency", "fallbacks", "items"]
    assert "18 of 20 rows have a result; 2 failed" in page["outcomes"]
    assert "succeeded 14 70% ↻ retried 2 10% ↳ fallback 2 10% ✕ failed 2 10%" in page["outcomes"]
    assert "batchrun retry job" in page["outcomes"]
    assert "2 ValueError no price for item 1" in page["failures"]
    assert "13 row 13 unknown From guess, after Empty" in page["fallbacks"]
    assert page.kinds == ["failed"] * 2 + ["fallback"] * 2 + ["retried"] * 2 + ["succeeded"] * 14
    assert "attempt 1: Transient" in page["items"]
    assert 'raise ValueError(f"no price' in page["items"]
    assert "sample" not in page["items"]


def test_a_large_batch_is_sampled_with_failures_first(project):
    mixed_job(project, 3000)
    project.run(code=1)
    page = Page(project)
    assert "A sample of 500 of 3,000" in page["items"]
    assert "failed 300 fallback 100 of 300 retried 50 of 300 succeeded 50 of 2,100" in page["items"]
    assert len(page.kinds) == 500
    assert set(re.findall('href="#([^"]+)"', page.source)) <= set(re.findall('id="([^"]+)"', page.source))
    checked = [int(row) for row in re.findall(r"#row-(\d+)", page.sections["fallbacks"])]
    assert len(checked) == 8
    assert {row // 1000 for row in checked} == {0, 1, 2}


def test_users_text_stays_text_and_huge_values_are_clipped(project):
    odd = '</script><img src="x"> {{ 7*7 }} \x1b[31m'
    project.input([{"id": odd, "text": odd}, {"id": "long", "text": "a" * 100_000 + "the end"}])
    project.code("def task(row):\n    raise ValueError(row['text'][:50])")
    project.job()
    project.run(code=1)
    page = Page(project)
    for section in ("failures", "items"):
        assert r'</script><img src="x"> {{ 7*7 }} \x1b[31m' in page[section]
    assert page.source.count("</script>") == 1
    assert not re.search("<img|\x1b|https?:", page.source)
    assert "default-src 'none'" in page.source
    assert re.search(r"96,022 characters left out …\] a+the end", page["items"])
    assert len(page.source) < 40_000


def test_an_agents_conversation_and_cost(project, server):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"order": "7"}'}}
    server.reply = lambda asked: (
        "It is on its way."
        if asked.body["messages"][-1]["role"] == "tool"
        else completion(None, "tool_calls", tool_calls=[call])
    )
    project.input(rows(1))
    project.code("def find(order: str):\n    return 'shipped'")
    tools = [{"python": "tasks.py:find", "idempotent": True}]
    project.job(server.task(tools=tools, price={"input": 1000, "output": 5000}))
    project.run()
    page = Page(project)
    assert re.search(
        "Prompt row 0 Model calls find.* Tool find.* gave shipped Model It is on its way", page["items"]
    )
    assert "Cost $0.0400 Per 1,000 rows $40.00 Input tokens 20 Output tokens 4" in page["cost"]


def test_throttling_and_an_outage_that_stops_the_batch(project, server):
    def reply(call):
        if len(server.calls) == 1:
            return error(429, headers={"retry-after": "0"})
        return "fine" if len(server.calls) < 6 else error(503)

    server.reply = reply
    project.input(rows(60))
    project.job(server.task(), retry=QUICK, breaker={"min_calls": 3, "give_up": 0.5, "cooldown": 0.05})
    summary = project.run(code=3)
    page = Page(project)
    assert summary["stop_reason"] == "outage"
    assert " ".join(summary["stop_message"].split()) in page["outcomes"]
    assert "batchrun resume job" in page["outcomes"]
    assert "throttled: 1 rate-limited call" in page["progress"]
    assert set(re.findall(r'class="band (\w+)" x=', page.source)) == {"throttle", "outage"}


def test_idle_time_is_left_out_and_percentiles_are_exact(project):
    project.input(rows(101))
    project.code("def task(row): return 1")
    project.job()
    project.run("--limit", 40)
    summary = project.run()
    # Two runs of a minute, a day apart, whose items took 1 to 101 tenths of a second.
    sql(summary, "UPDATE runs SET started_at = id * 86400, ended_at = id * 86400 + 60")
    sql(summary, "UPDATE work SET finished_at = run_id * 86400 + 30, seconds = id / 10.0")
    page = Page(project)
    assert "101 rows finished in 2m over 2 runs" in page["progress"]
    assert re.findall(r"(\d+) rows in 1m", page["progress"]) == ["40", "61"]
    assert "Median 5.1s 90th 9.1s 99th 10s Slowest 10.1s" in page["latency"]
    assert sum(map(int, re.findall(r"<title>(\d+) row", page.sections["latency"]))) == 101


def test_latency_adds_up_every_attempt(project):
    project.input(rows(1))
    project.code("def task(row):\n    time.sleep(0.02)\n    raise batchrun.TransientError('busy')")
    project.job(retry=QUICK)
    assert sql(project.run(code=1), "SELECT attempts, seconds >= 3 * 0.02 FROM results") == [(3, True)]


def test_an_earlier_batch_keeps_the_failures_that_a_later_one_mends(project):
    project.code("""
        def task(row):
            if row["id"] in "01" and not os.path.exists("mended"):
                raise batchrun.TransientError("busy")
            return 1
    """)
    project.job(retry=QUICK)
    project.input(rows(10))
    first = project.run(code=1)["batch"]
    project.write("mended", "")
    project.input(rows(13))
    second = project.run()["batch"]
    page = Page(project)
    assert f"{second} this one 5 40% 0% 0% {first} 10 20% 0% 20%" in page["rates"]
    assert "8 reused" in page["outcomes"]
    assert "5 rows finished" in page["progress"]
    assert "rates" not in Page(project, first).sections


def test_during_a_run_and_after_a_kill(project):
    project.input(rows(3))
    project.code("def task(row):\n    ran(row['id'])\n    hold()")
    project.job()
    process = project.start()
    wait_until(project.ran)
    page = Page(project)
    assert list(page.sections) == ["outcomes", "items"]
    assert page.kinds == ["pending"] * 3
    assert ">running<" in page.source
    process.kill()
    process.wait()
    assert "batchrun resume job" in Page(project)["outcomes"]


def test_where_it_is_written(project):
    mixed_job(project, 1)
    checkpoint = project.run()["files"]["checkpoint"]
    assert Page(project, "job", "-o", "out/night.html").path == Path("out/night.html")
    assert "never overwrites" in project.cli("report", "-o", "in.csv", code=2).stderr
    assert "checkpoint" in project.cli("report", "-o", checkpoint, code=2).stderr


# The report's policy allows no other script, so this drives it from a frame around it.
DRIVER = """<iframe src="report.html"></iframe><script>onload = () => {
  const page = frames[0].document, search = page.querySelector("[type=search]"), seen = [];
  const look = (what) => seen.push(
    [...page.querySelectorAll(what)].filter((node) => node.offsetHeight).map((node) => node.id));
  const type = (text) => { search.value = text; search.dispatchEvent(new Event("input", {bubbles: true})); };
  type("PRICE valueerror"); look("details");
  type(""); page.querySelector("[value=fallback]").click(); look("details");
  page.querySelector(".examples a").click(); look("details[open]");
  seen.push(frames[0].getComputedStyle(page.querySelector("main")).display);
  document.body.textContent = JSON.stringify(seen);
}</script>"""


@needs_chromium
def test_search_filters_and_links_in_a_browser(project):
    mixed_job(project, 20)
    project.run(code=1)
    Page(project, "-o", "report.html")
    flags = [*FLAGS, "--allow-file-access-from-files", "--user-data-dir=profile"]
    command = ["chromium", *flags, "--dump-dom", project.write("driver.html", DRIVER).as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
    seen = json.loads(re.search("<body>(.*)</body>", shown)[1])
    assert seen == [["row-2", "row-12"], ["row-4", "row-14"], ["row-2"], "grid"]
