"""Plug-ins with bugs, and plug-ins that change or go missing between two runs."""

import contextlib
import importlib
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
from aiohttp import web
from model_server import ModelServer
from project import QUICK, nonzero, read_json_lines, rows

import batchrun
from batchrun import UsageError
from batchrun.executors.executors import EXECUTORS
from batchrun.job.kinds import TASK_KINDS
from batchrun.models.providers import PROTOCOLS
from batchrun.sinks.registry import SINKS
from batchrun.sources.registry import SOURCES

IMPORTS = """\
import asyncio, contextlib, sys
from batchrun.executors.executor import Executor
from batchrun.models.prices import Usage
from batchrun.models.wire import Stream, Wire
from batchrun.sinks.sink import Sink
from batchrun.sources.objects import table_of
from batchrun.sources.source import Source
from batchrun.tasks.task import Task
"""
RUN = "async def run(self, call): return self.options"
INIT = "def __init__(self, *given): super().__init__(*given); "
NAME = "name = 'echo'"
ECHO = {"name": "job", "task": {"echo": "hello"}}
NOTIFY = [sys.executable, "-c", "open('told', 'w')"]


def forget():
    for registry in (TASK_KINDS, SOURCES, SINKS, EXECUTORS, PROTOCOLS):
        vars(registry).pop("installed", None)
    for module in ("echoes", "echoes.kinds", "echoes.helper"):
        sys.modules.pop(module, None)
    importlib.invalidate_caches()


@pytest.fixture
def install(project, monkeypatch):
    """Installs a class with these members as the plug-in `echo`, in place of any earlier one."""
    monkeypatch.syspath_prepend(project.folder / "site")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(base, *members, names=("echo",)):
        group = "protocols" if base == "Wire" else f"{base.lower()}s"
        entries = "".join(f"{name} = echoes.kinds:Echo\n" for name in names)
        project.write("site/echoes-1.dist-info/METADATA", "Name: echoes\nVersion: 1\n")
        project.write("site/echoes-1.dist-info/entry_points.txt", f"[batchrun.{group}]\n{entries}")
        project.write("site/echoes/__init__.py", "")
        project.write("site/echoes/kinds.py", "\n    ".join([f"{IMPORTS}class Echo({base}):", *members, ""]))
        forget()

    yield install
    forget()


def outputs(batch):
    return [line["output"] for line in read_json_lines(batch.files["results"])]


def text_of(row):
    return row["text"]


@pytest.mark.parametrize(
    ("members", "said"),
    [
        (["pass"], r"lacks a method. Write `async def run\(self, call\):`"),
        (["def run(self, call): pass"], r"Write `async def run\(self, call\):`"),
        ([RUN, "def close(self): pass"], r"Write `async def close\(self\):`"),
        ([RUN, "def __init__(self, *given): pass"], r"`super\(\).__init__\(settings, setup\)`"),
        ([RUN, "def __init__(self, *given): self.options"], r"`super\(\).__init__\(settings, setup\)`"),
        ([RUN, INIT + "{}['url']"], r"failed in `__init__` at kinds.py, line 11: KeyError: 'url'"),
        ([RUN, INIT + "sys.exit(1)"], "failed in `__init__`.*SystemExit"),
        ([RUN, "fingerprint = classmethod(lambda *given: 1 / 0)"], "`fingerprint`.*ZeroDivisionError"),
        ([RUN, "fingerprint = classmethod(lambda *given: object())"], "`fingerprint`.*TypeError"),
        ([RUN, "templates = ['{{ text }}']"], "`templates` is .* a list of"),
        ([RUN, "concurrency = '4'"], "`concurrency` is '4'"),
    ],
)
def test_a_broken_task_is_refused_by_name(install, members, said):
    install("Task", *members)
    with pytest.raises(UsageError, match=rf"The plug-in 'echo' \(echoes.kinds:Echo\).*{said}"):
        batchrun.run(ECHO, rows(1))


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"echo": 1, "other": 2}, "task has echo and other, but can be only one kind"),
        ({"ecko": 1}, "Did you mean 'echo'"),
        ({"steps": [{"name": "a", "ecko": 1}]}, "'task.steps.0.ecko'. Did you mean 'echo'"),
        ({"uninstalled": 1}, "install that package"),
        ({"check": {"a": 1}}, "The plug-in 'check' cannot be used"),
        ({"echo": 1, "model": "m"}, "this task has `echo`"),
        ({"echo": {"api_key": "made-up"}}, r"task.echo.api_key holds a credential(?!.*made-up)"),
        ({"echo": ["db://me:made-up@host"]}, r"task.echo.0 holds a credential(?!.*made-up)"),
        ({"echo": {"token": "${NOT_SET}"}}, "NOT_SET is not set, and task.echo.token needs it"),
    ],
)
def test_a_mistake_in_the_job_is_named(install, task, said):
    install("Task", RUN, names=("echo", "other", "check"))
    with pytest.raises(UsageError, match=said):
        batchrun.run({"task": task}, rows(1))


def test_a_changed_option_or_helper_is_a_changed_task(install, project):
    install("Task", INIT + "self.word = self.options.pop('word')", "async def run(self, _): return self.word")
    assert outputs(batchrun.run(ECHO | {"task": {"echo": {"word": "a"}}}, rows(1))) == ["a"]
    with pytest.raises(UsageError, match=r"has changed \(task.echo\)"):
        batchrun.run(ECHO | {"task": {"echo": {"word": "b"}}}, rows(1))
    project.write("site/echoes/helper.py", "SUFFIX = '!'")
    with pytest.raises(UsageError, match=r"has changed \(task.echo \(its code\)\)"):
        batchrun.run(ECHO | {"task": {"echo": {"word": "a"}}}, rows(1))


def test_a_credential_comes_from_its_variable_and_is_neither_stored_nor_a_change(install, monkeypatch):
    run = "async def run(self, call): assert call.row()['id'] == '0', self.options; return self.options['sh']"
    install("Task", run)
    job = ECHO | {"task": {"echo": {"url": "db://me:${PW}@host", "api_key": "${PW}", "sh": "echo ${PW}"}}}
    for value in ("made-up-one", "made-up-two"):
        monkeypatch.setenv("PW", value)
        batch = batchrun.run(job, rows(2))
        assert outputs(batch) == ["echo ${PW}", None]
    assert "'api_key': '[redacted]'" in batch.files["results"].read_text()
    assert not any(b"made-up" in path.read_bytes() for path in Path("batches").rglob("*") if path.is_file())


def test_a_renamed_action_is_not_repeated(install, project):
    install("Task", "async def run(self, call): return open('ran.log', 'a').write('acted ')")
    for name in ("send", "deliver"):
        steps = [{"name": name, "echo": "hello", "idempotent": False}]
        batch = batchrun.run(ECHO | {"task": {"steps": steps}}, rows(1), key="id", redo=True)
        assert outputs(batch) == [6]
    assert project.ran() == {"acted": 1}


@pytest.mark.parametrize(
    ("close", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(1)", "SystemExit"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("await asyncio.Event().wait()", "did not end within"),
    ],
)
def test_an_exit_fails_one_row_and_a_bad_close_loses_nothing(install, monkeypatch, caplog, close, said):
    monkeypatch.setattr("batchrun.tasks.plugin.CLOSING_TIME", 0.01)
    run = "async def run(self, call): return int(call.row()['id']) or sys.exit(4)"
    install("Task", run, f"async def close(self): {close}")
    batch = batchrun.run(ECHO | {"notify": NOTIFY}, rows(3))
    assert outputs(batch) == [None, 1, 2]
    assert Path("told").exists()
    assert "'echo'" in caplog.text and said in caplog.text


def test_a_close_that_blocks_the_event_loop_is_left_behind(install, monkeypatch, caplog):
    monkeypatch.setattr("batchrun.tasks.plugin.CLOSING_TIME", 0.01)
    monkeypatch.setattr("batchrun.engine.driver.ABORT_TIME", 0.1)
    monkeypatch.setattr("sys.gate", gate := threading.Event(), raising=False)
    install("Task", "async def run(self, call): return 1", "async def close(self): sys.gate.wait()")
    try:
        batch = batchrun.run(ECHO, rows(3))
    finally:
        gate.set()
    assert batch.state == "complete" and outputs(batch) == [1, 1, 1]
    assert "The run ends without it" in caplog.text


def test_an_executor_may_let_exceptions_through(install, caplog):
    install(
        "Executor",
        "async def run(self, function, call, given, _): return function.function(*given)",
        "@contextlib.contextmanager",
        "def opened(self, *given): yield; {}['opened']",
        "def close(self): {}['close']",
    )
    batch = batchrun.run(lambda row: 4 // int(row["id"]), rows(3), executor="echo")
    assert outputs(batch) == [None, 4, 2]
    assert batch.summary["errors"][0]["type"] == "ZeroDivisionError"
    assert "KeyError: 'opened'" in caplog.text and "KeyError: 'close'" in caplog.text


def reads(expression):
    return f"def read(self, copy, settings): return {expression}"


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ([reads("table_of([])")], "has no `name`"),
        ([NAME], r"Write `def read\(self, copy, settings\):`"),
        ([NAME, reads("1 / 0")], "`read` at kinds.py, line 11: ZeroDivisionError"),
        ([NAME, reads("table_of({'n': 1 / n} for n in (1, 0))")], "line 11: ZeroDivisionError"),
        ([NAME, reads("[{'n': 1}]")], "must return tuple, not list"),
    ],
)
def test_a_broken_source_is_refused_by_name(install, project, members, said):
    install("Source", *members)
    with pytest.raises(UsageError, match=f"The plug-in 'echo'.*{said}"):
        batchrun.run(text_of, project.write("in.echo", "text"))


def test_a_source_that_changes_reads_again_and_one_that_is_gone_is_refused(install, project):
    path = project.write("in.echo", "text\nhello\n")
    for second in ("b", "c"):
        install("Source", NAME, reads(f"table_of([{{'text': 'a'}}, {{'text': '{second}'}}])"))
        batch = batchrun.run(text_of, path)
        assert outputs(batch) == ["a", second]
    assert batch.summary["reused"] == 1
    shutil.rmtree("site/echoes-1.dist-info")
    forget()
    with pytest.raises(UsageError, match="'echo', which is no longer installed"):
        batchrun.run(text_of, path)
    assert "hello" in batchrun.run(text_of, path, input={"format": "csv"}).files["results"].read_text()


def test_a_broken_sink_loses_nothing(install):
    write = "def write(self, file, results): 1 / 0"
    install("Sink", write, "def check(self, path, layout): {}['rows']")
    with pytest.raises(UsageError, match=r"'echo'.*`check`.*KeyError"):
        batchrun.run(text_of, rows(1), output="out.echo")
    install("Sink", write)
    batch = batchrun.run(text_of, rows(1), output="out.echo", notify=NOTIFY)
    assert "failed in `write` at kinds.py, line 10: ZeroDivisionError" in batch.summary["stop_message"]
    assert "Make room" not in batch.summary["stop_message"]
    assert outputs(batch) == ["row 0"]
    assert Path("told").exists() and not Path("out.echo").exists()


class EchoServer(ModelServer):
    def routes(self):
        async def ask(request):
            self.calls.append(body := await request.json())
            reply = json.dumps({"answer": "yes", "usage": [5, 1]})
            if body.get("stream"):
                return web.Response(text=f"data: {reply}\n\n", content_type="text/event-stream")
            return web.json_response(text=reply)

        return [web.post("/v1/ask", ask)]


WIRE = [
    "path = '/ask'",
    "def request(self, system, messages, *, shares_system): return {'ask': messages}",
    "def read(self, body, reply): reply.text = body['answer']; return True",
    "def usage(self, usage, body): return Usage(*usage)",
]
STREAM = "stream = type('Events', (Stream,), {'feed': lambda _, event: event['delta'], 'body': lambda _: {}})"


@pytest.mark.parametrize(
    ("bug", "calls", "tokens"),
    [
        ("def read(self, body, reply): body['text']", 3, 15),
        ("def read(self, body, reply): reply.text = body['answer']", 3, 15),
        ("def usage(self, usage, body): usage['input']", 3, 0),
        ("def usage(self, usage, body): return usage", 3, 0),
        ("def request(self, system, messages): pass", 0, 0),
        (STREAM, 3, 0),
    ],
)
def test_a_bug_in_a_protocol_is_no_outage(install, bug, calls, tokens):
    install("Wire", *WIRE, bug)
    with contextlib.closing(EchoServer()) as server:
        task = server.task(protocol="echo", stream=bug == STREAM)
        batch = batchrun.run({"task": task, "retry": QUICK, "breaker": {"give_up": 1}}, rows(3))
    assert len(server.calls) == calls
    assert nonzero(batch.summary["counts"]) == {"failed": 3}
    assert batch.summary["tokens"]["input"] == tokens
    assert "The plug-in 'echo'" in batch.files["failures"].read_text()
