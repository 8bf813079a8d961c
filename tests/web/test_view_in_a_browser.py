"""A night and a morning on the live page, in a real Chromium."""

import contextlib

from browser import Browser, needs_chromium
from project import read_csv, rows, wait_until
from viewer import Viewer

TASK = """
def task(row):
    if row["id"] == "4":
        hold()
    if row["id"] == "1" and row["text"] != "mended":
        raise ValueError("this text is garbled")
    ran(row["id"])
    return {"team": "billing", "echo": row["text"]}
"""


@needs_chromium
def test_watch_fix_retry_approve_correct_and_export(project):
    project.input(rows(5))
    project.code(TASK)
    output = {"team": ["billing", "shipping"], "echo": "string"}
    project.job({"output": output, "approve": "id == '2'", "idempotent": False}, limits={"concurrency": 1})
    with (
        contextlib.closing(Viewer(project.folder)) as page,
        contextlib.closing(Browser(project.folder / "profile")) as browser,
    ):

        def key(name):
            browser.leave(browser.press, name)

        browser.open(page.address)
        assert "No job has run here yet" in browser.text()
        assert "token" not in browser.value("location.href")
        run = project.start()
        browser.wait_for("running")
        browser.press("j")
        key("Enter")
        browser.wait_for("2 of 5 rows have a result; 2 failed")
        browser.wait_for("Oldest in flight Step For 4 task")
        project.write("go", "")
        browser.wait_for("3 of 5 rows have a result; 2 failed")
        assert run.wait() == 1

        key("2")
        browser.press("/")
        browser.type("garbled")
        key("Enter")
        browser.wait_for("1 row Download")
        browser.press("j")
        key("Enter")
        browser.press("f")
        browser.press("Tab")
        browser.value("document.activeElement.select()")
        browser.type("mended")
        key("Enter")
        assert "Retry 1 row (1)?" in browser.text() and "text becomes: mended" in browser.text()
        key("Escape")
        wait_until(lambda: browser.value("document.getElementById('cell-1').value") == "mended")
        browser.click("Retry…")
        assert "1" not in project.ran()
        key("y")
        browser.wait_for("Finished Retry 1 row")
        browser.wait_for('"echo":"mended"')

        key("1")
        browser.click("1 action waiting for approval")
        browser.click("Approve these")
        assert 'it would call task({"id":"2"' in browser.text()
        key("y")
        browser.click("Run the pending rows")
        assert "Run 1 pending row?" in browser.text() and "2" not in project.ran()
        key("y")
        browser.wait_for("Finished Run 1 pending row")

        key("2")
        browser.press("j")
        key("Enter")
        browser.press("e")
        browser.press("s")
        key("Enter")
        assert "Row 2 ·" in browser.text()
        browser.wait_for("Finished Answer 1 row (0)")

        key("u")
        browser.leave(browser.call, "Page.reload")
        browser.wait_for("person 0 row 0 shipping")
        key("1")
        browser.wait_for("5 of 5 rows have a result")
        assert browser.problems == []
    project.cli("export", "-o", "out.csv")
    assert [(row["team"], row["echo"]) for row in read_csv("out.csv")] == [
        ("shipping", "row 0"),
        ("billing", "mended"),
        ("billing", "row 2"),
        ("billing", "row 3"),
        ("billing", "row 4"),
    ]
    assert project.ran() == dict.fromkeys("01234", 1)
