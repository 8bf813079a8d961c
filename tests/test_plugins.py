"""The plug-ins in docs/plugins.md, installed as a package would install them."""

import contextlib
import os
import re
import tomllib
from pathlib import Path

import pytest
from aiohttp import web
from model_server import ModelServer
from project import QUICK, nonzero, read_json_lines

PAGE = (Path(__file__).parents[1] / "docs/plugins.md").read_text("utf-8")
COUNT = {"count_words": "{{ text }}"}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def package(project, monkeypatch):
    """Returns the path of its one module."""
    lines = []
    for block in blocks("toml"):
        for group, entries in tomllib.loads(block)["project"]["entry-points"].items():
            lines += [f"[{group}]", *(f"{name} = {place}" for name, place in entries.items())]
            if group == "batchrun.tasks":
                lines += ["missing = my_package:Missing", "no_task = my_package:os"]
    project.write("site/my_package-1.dist-info/METADATA", "Name: my-package\nVersion: 1\n")
    project.write("site/my_package-1.dist-info/entry_points.txt", "\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site"), os.pathsep)
    project.input([{"id": "1", "text": "one two"}, {"id": "2", "text": "one two three"}])
    return project.write("site/my_package.py", "\n".join(blocks("python")))


def outputs(project, *arguments, **options):
    project.run("-o", "out.jsonl", *arguments, **options)
    return [line["output"] for line in read_json_lines("out.jsonl")]


def test_a_task_kind_runs_as_the_task_a_step_and_a_fallback(project):
    project.job(COUNT)
    assert outputs(project) == [2, 3]
    project.job({"steps": [{"name": "a", **COUNT}, {"name": "b", "count_words": "{{ steps.a * 'x ' }} y"}]})
    assert outputs(project, "--redo") == [3, 4]
    project.code("def task(row): raise TimeoutError")
    project.job(fallback=[COUNT], retry=QUICK)
    assert outputs(project, "--redo") == [2, 3]
    assert {line["fallback"] for line in read_json_lines("out.jsonl")} == {"count_words"}


def test_a_change_to_a_kinds_options_or_code_is_a_changed_task(project, package):
    project.job(COUNT)
    assert project.run()["reused"] == 0
    project.job({"count_words": "{{ text }} more"})
    assert "has changed (task.count_words)" in project.cli("run", code=2).stderr
    project.job(COUNT)
    package.write_text(
        package.read_text().replace("return len(", "return 1 / (2 - len(").replace("split())", "split()))")
    )
    assert "has changed (task.count_words (its code))" in project.cli("run", code=2).stderr
    # What it raises is the row's failure, and not the run's.
    summary = project.run("--redo", code=1)
    assert nonzero(summary["counts"]) == {"succeeded": 1, "failed": 1}
    assert summary["errors"][0]["type"] == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"count_words": 7}, "task.count_words is 7; it must be a template"),
        ({"count_words": "{{ txet }}"}, "Did you mean 'text'?"),
        ({**COUNT, "command": "true"}, "it has command and count_words"),
        (
            {"steps": [{"name": "a", "missing": 1}]},
            "The plug-in 'missing' (my_package:Missing) cannot be loaded",
        ),
        ({"steps": [{"name": "a", "no_task": 1}]}, "no subclass of Task"),
    ],
)
def test_mistakes_are_named_before_any_row(project, task, said):
    project.job(task)
    assert said in project.cli("run", code=2).stderr


def test_a_source_a_sink_and_an_executor(project):
    project.write("in.toml", '[[rows]]\nid = "<1>"\n')
    project.code("def task(row): return os.nice(0)")
    project.job(input={"path": "in.toml"}, executor="gentle")
    project.run("-o", "out.html")
    assert "<tr><td>&lt;1&gt;</td><td>19</td>" in Path("out.html").read_text()
    assert project.cli("export", "--format", "html").stdout == Path("out.html").read_text()
    refused = project.cli("export", "--format", "xlsx", code=2)
    assert "Use -o results.xlsx" in refused.stderr and not refused.stdout


def test_a_protocol(project):
    async def complete(request):
        text = (await request.json())["prompt"].upper()
        usage = {"prompt_tokens": 5, "completion_tokens": 1}
        return web.json_response({"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage})

    class CompletionsServer(ModelServer):
        def routes(self):
            return [web.post("/v1/completions", complete)]

    with contextlib.closing(CompletionsServer()) as server:
        project.job({"prompt": "{{ text }}", "model": "m", "base_url": server.url, "protocol": "completions"})
        assert outputs(project) == ["ONE TWO", "ONE TWO THREE"]
    assert project.json("status")["tokens"]["input"] == 10
