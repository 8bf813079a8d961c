"""The docs name every key, command and option, and their links and examples hold."""

import dataclasses
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import click
import pytest
from project import rows

import batchrun
from batchrun.cli import main
from batchrun.errors import ERROR_TYPES
from batchrun.job.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def first_column(text, heading):
    section = re.split(r"\n#+ ", text.split(f"# {heading}\n")[1])[0]
    return {
        name
        for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        for name in re.findall(r"`(\w+)", cell)
    }


def test_the_reference_has_exactly_the_keys_that_a_job_has():
    sections = {"The job file": Settings()} | {
        name: value for name, value in vars(Settings()).items() if dataclasses.is_dataclass(value)
    }
    for heading, section in sections.items():
        assert first_column(page("reference"), heading) == set(vars(section)), heading


def test_the_reference_has_every_command_and_option_and_each_help_has_an_example():
    assert first_column(page("reference"), "Commands") == set(main.commands)
    options = {
        p.opts[-1]
        for c in main.commands.values()
        for p in c.params
        if isinstance(p, click.Option) and not p.hidden
    }
    assert set(re.findall(r"`(--[a-z-]+)", page("reference"))) == options
    assert [
        name
        for name, command in main.commands.items()
        if f"batchrun {name}" not in command.help.split("\b")[1]
    ] == []


def test_the_docs_have_every_error_type_summary_field_and_table(project):
    batch = batchrun.run(lambda row: 1, rows(1))
    assert first_column(page("errors"), "Errors") == ERROR_TYPES
    assert first_column(page("reference"), "The summary") == set(batch.summary)
    with closing(sqlite3.connect(batch.files["checkpoint"])) as db:
        tables = db.execute(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE '%sqlite%'"
        )
        assert first_column(page("guarantees"), "The checkpoint") == {name for (name,) in tables}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    broken = []
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        target = path.parent / file if file else path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else ()
        if not target.exists() or (anchor and anchor not in [h.lower().replace(" ", "-") for h in headings]):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readmes_job_is_the_example_and_the_librarys_example_runs(project):
    (job,) = re.findall(r"```yaml\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    assert job in (ROOT / "jobs/support.yaml").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page("library"), re.DOTALL)
    assert (
        "'succeeded': 2"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    )
