"""The score in the report and on the live page."""

import contextlib
import csv
import io
import re

from browser import Browser, needs_chromium
from viewer import Viewer

import batchrun
from batchrun.checkpoint.database import open_checkpoint
from batchrun.review.locate import locate
from batchrun.review.score_batch import score_of
from batchrun.review.score_gold import Gold
from batchrun.web import score as web_score
from batchrun.web.page import render_page

ODD = '<img src="x">'


def guess(row):
    if not row["said"]:
        raise ValueError("no reply")
    return {"team": row["said"], "sure": True}


def run(pairs, column="gold"):
    records = [{"id": f"T{n}", "said": said, column: gold} for n, (said, gold) in enumerate(pairs)]
    return batchrun.run(guess, records, key="id", name="teams")


PAIRS = [("a", "a"), ("a", "b"), ("b", "b"), ("a", "B"), ("", "b"), (ODD, "a"), ("a", "")]


def report(project, *arguments):
    done = project.cli("report", "-o", "report.html", *arguments)
    return (project.folder / "report.html").read_text(), done.stderr


def test_the_report_follows_the_last_score_into_later_batches(project):
    batch = run(PAIRS)
    assert 'id="score"' not in report(project)[0]
    batch.score("gold", "team")
    page, _ = report(project)
    assert "<dd>33.3%</dd>" in page and ODD not in page
    run(PAIRS[:2])
    assert "<dd>50.0%</dd>" in report(project)[0]
    run(PAIRS, "truth")
    page, said = report(project)
    assert 'id="score"' not in page and "The report has no score. --gold 'gold' is no column" in said
    assert "<dd>33.3%</dd>" in report(project, "--gold", "truth", "--field", "team")[0]


def test_a_report_of_many_classes_is_cut_down_and_has_no_dead_link(project, monkeypatch):
    monkeypatch.setattr(web_score, "WRONG_ROWS_LISTED", 30)
    summary = run([(f"c{n * n % 125}", f"c{n % 110}") for n in range(330)]).summary
    folder, batch = locate(None, None)
    with open_checkpoint(folder.checkpoint) as db:
        page = render_page(db, batch, summary, [], score_of(db, batch, Gold("gold", "team")))
    assert page.count('<th scope="row">') == 100
    assert sum(map(int, re.findall(r'title="c\d+ → [^"]*: (\d+) rows?"', page))) == 300
    assert "This page holds 30 of the wrong rows" in page
    links = set(re.findall(r'href="#(wrong-[^"]*)"', page))
    assert len(links) > 30 and links <= set(re.findall(r'id="(wrong-[^"]*)"', page))


def test_the_live_page_leads_to_the_wrong_rows(project):
    batch, at = run(PAIRS), "/jobs/teams/latest"
    with contextlib.closing(Viewer(project.folder)) as page:
        assert "Choose the input's column" in page.get(f"{at}/score").text
        assert "Did you mean 'gold'?" in page.get(f"{at}/score", gold="golf").text
        assert "names no gold column" in page.get(f"{at}/rows", wrong="any-any").text
        overview = page.get(at)
        assert "Accuracy" not in overview.text
        scored = page.get(f"{at}/score", gold="gold", scored="team")
        assert "Accuracy 33.3%" in scored.text and ODD not in scored.source

        (cell,) = scored.find(r'title="b → a: 2 rows"><a href="(.*?)"')
        assert page.get(cell).keys == ["T1", "T3"]
        assert page.get(f"{cell}&text=T3").keys == ["T3"]
        assert (
            "/rows/4?" in page.get(cell.replace("/rows", "/rows/2")).find(r'href="([^"]*)" data-key="n"')[0]
        )
        sheet = page.get(cell.replace("/rows", "/results.csv")).body.decode("utf-8-sig")
        assert [row["id"] for row in csv.DictReader(io.StringIO(sheet))] == ["T1", "T3"]

        batch.score("gold", "team")
        (seen,) = overview.find(r'data-stamp="(\w+)"')
        assert page.send("GET", at, Seen=seen).status == 200
        assert "Accuracy 33.3%" in page.get(at).text
        assert page.get(f"{at}/rows", wrong="any-any").keys == ["T1", "T3", "T4", "T5"]
        assert page.get(f"{at}/rows", wrong="any-failed").keys == ["T4"]
        assert "Retry 1 row (T4)?" in page.post(f"{at}/retry", wrong="any-failed").text
        assert "No such row" in page.post(f"{at}/retry", wrong=cell.rpartition("=")[2]).text


@needs_chromium
def test_a_click_in_the_report_shows_just_those_rows(project):
    run(PAIRS).score("gold", "team")
    report(project)
    with contextlib.closing(Browser(project.folder / "profile")) as browser:
        browser.open((project.folder / "report.html").as_uri())

        def shown_after(link):
            browser.value(f"document.querySelector(`{link}`).click()")
            return sorted(re.findall(r"T\d", browser.value("document.querySelector('#score').innerText")))

        assert shown_after('[title="b → a: 2 rows"] a') == ["T1", "T3"]
        assert shown_after('[href="#wrong-any-failed"]') == ["T4"]
        assert shown_after('[href="#wrong-any-any"]') == ["T1", "T3", "T4", "T5"]
        assert shown_after('[href="#score"]') == []
        assert browser.problems == []
