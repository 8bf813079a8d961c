"""What counts as a changed task, and what does not."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from project import rows

import batchrun

IMPORTS = """
from collections import Counter, defaultdict
import dataclasses, enum, functools, heapq, itertools, logging, os, queue, random, re, sqlite3
import threading, types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, pandas as pd, pydantic, tenacity
"""


@pytest.fixture(autouse=True)
def fresh_imports(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        places = [getattr(sys.modules[name], "__dict__", {}).get(key) for key in ("__file__", "__spec__")]
        if str(project.folder) in str(places):
            del sys.modules[name]


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def run(job, **options):
    batch = batchrun.run(job, rows(1), name="job", **options)
    assert batch.counts["succeeded"] == 1, batch.files["failures"].read_text()
    return batch


def output(batch):
    return str(batch.to_pandas()["output"][0])


def assert_changed(job, part):
    with pytest.raises(batchrun.UsageError, match="task has changed") as refusal:
        run(job)
    assert part in str(refusal.value)


def notebook(cell, **variables):
    """The `task` that a cell defines, with no source to be found, as at a Python prompt."""
    variables["__name__"] = "__main__"
    exec(IMPORTS + textwrap.dedent(cell), variables)
    return variables["task"]


def python(code, seed=0, cwd=None):
    environment = {**os.environ, "PYTHONHASHSEED": str(seed)}
    arguments = [code] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, cwd=cwd
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


# In each case, the edit turns every 111 into 222. The first item is what the message must name.
VALUE = "VALUE = 111"
USES = "def task(row): return helpers.VALUE"
MODULES = {
    "import": ("helpers.py", {"tasks.py": f"import helpers\n{USES}", "helpers.py": VALUE}),
    "through another": (
        "deep.py",
        {"tasks.py": f"import helpers\n{USES}", "helpers.py": "from deep import VALUE", "deep.py": VALUE},
    ),
    "inside the function": (
        "helpers.py",
        {"tasks.py": "def task(row):\n import helpers\n return helpers.VALUE", "helpers.py": VALUE},
    ),
    "relative": (
        "pkg/b.py",
        {
            "tasks.py": f"from pkg.sub import helpers\n{USES}",
            "pkg/__init__.py": "",
            "pkg/sub/helpers.py": "from .. import b\nVALUE = b.VALUE",
            "pkg/b.py": VALUE,
        },
    ),
    "a package's start": (
        "helpers/__init__.py",
        {"tasks.py": f"import helpers.a\n{USES}", "helpers/__init__.py": VALUE, "helpers/a.py": ""},
    ),
    "import_module": (
        "helpers.py",
        {
            "tasks.py": f"import importlib\nhelpers = importlib.import_module('helpers')\n{USES}",
            "helpers.py": VALUE,
        },
    ),
    "sys.path": (
        "helpers.py",
        {
            "tasks.py": "import sys, pathlib\nHERE = pathlib.Path(__file__).resolve().parent\n"
            f"sys.path.insert(0, str(HERE / 'lib'))\nimport helpers\n{USES}",
            "lib/helpers.py": VALUE,
        },
    ),
    "sys.path, worked out": (
        "helpers.py",
        {
            "tasks.py": "import sys, glob\nsys.path += glob.glob(__file__[:-8] + 'l?b')\n"
            f"import helpers\n{USES}",
            "lib/helpers.py": VALUE,
        },
    ),
    "a table": (
        "rates.json",
        {
            "tasks.py": f"import helpers\n{USES}",
            "helpers.py": "import json\nwith open('rates.json') as file: [VALUE] = json.load(file)",
            "rates.json": "[111]",
        },
    ),
    "a script that it runs": (
        "s.sh",
        {
            "tasks.py": "from subprocess import *\ndef task(row): return int(check_output(['sh', 's.sh']))",
            "s.sh": "echo 111",
        },
    ),
}


def write(project, files, value="111"):
    for name, text in files.items():
        if value == "111" or "111" in text:
            # The edit keeps the size and the time, which is all that Python checks a .pyc file by.
            path = project.write(name, text.replace("111", value))
            path.chmod(0o755)
            os.utime(path, (1e9, 1e9))


@cases(MODULES)
@pytest.mark.parametrize("reference", ["tasks.py:task", "tasks:task"])
def test_an_edited_module_is_a_changed_task_and_its_new_code_runs(project, case, reference):
    part, files = case
    job = {"task": {"python": reference}}
    write(project, files)
    first = run(job)
    project.write("unrelated.py", "x = 1")
    assert (output(first), run(job).id) == ("111", first.id)
    write(project, files, "222")
    assert_changed(job, f"(task.python ({part}))")
    assert output(run(job, redo=True)) == "222"


def test_a_new_process_does_not_run_the_bytecode_of_an_edited_helper(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    _, files = MODULES["import"]
    write(project, files)
    project.input(rows(1))
    project.job()
    project.run()
    write(project, files, "222")
    assert "helpers.py" in project.cli("run", "job.yaml", code=2).stderr
    project.run("--redo")
    assert output(batchrun.load("job")) == "222"


def test_jobs_in_two_folders_each_get_their_own_helpers(project):
    sys.path.insert(0, str(project.folder / "a"))
    for folder in "ab":
        project.write(f"{folder}/job.yaml", f"{{name: {folder}, task: {{python: 'tasks.py:task'}}}}")
        project.write(f"{folder}/tasks.py", "def task(row):\n import helpers\n return helpers.VALUE")
        project.write(f"{folder}/helpers.py", f"VALUE = {folder!r}")
    found = [batchrun.run(f"{folder}/job.yaml", rows(1, start)) for start, folder in enumerate("abab")]
    assert [output(batch) for batch in found] == list("abab")


def test_a_helper_that_the_program_imported_is_kept_unless_it_has_been_edited(project):
    write(project, MODULES["import"][1])
    program = """
        import batchrun, helpers, pathlib
        helpers.VALUE = "set-by-hand"
        {}
        batch = batchrun.run({{"task": {{"python": "tasks.py:task"}}}}, [{{"a": 1}}], name={!r})
        print(batch.to_pandas().output[0])
    """
    assert python(program.format("", "kept")) == ["set-by-hand"]
    assert python(program.format("pathlib.Path('helpers.py').write_text('VALUE = 2')", "edited")) == ["2"]


def test_what_differs_at_each_start_and_a_moved_folder_are_no_change(project, tmp_path_factory):
    project.write("one/helpers.py", VALUE)
    project.write("one/job.yaml", "task: {python: 'tasks.py:task'}\ninput: {path: in.csv}")
    project.write("one/in.csv", "id\n1\n")
    code = """
        import json, os, pathlib, time, uuid, helpers
        STARTED, RUN = time.time(), {"id": uuid.uuid4().hex, "pid": os.getpid()}
        SETTINGS, SECRET = json.load(open("settings.json")), open(".env").read()
        def save(path): pathlib.Path(path).write_text(json.dumps(CACHE))
        CACHE = json.load(open("cache.json")) if os.path.exists("cache.json") else {}
        DONE = open("../ran.log").read()
        def task(row):
            CACHE[row["id"]] = [STARTED, RUN, SETTINGS, SECRET]
            save("cache.json")
            with open("../ran.log", "a") as log:
                log.write("row ")
            return helpers.VALUE
    """
    project.write("one/tasks.py", textwrap.dedent(code))
    project.write("ran.log", "")
    for folder in (project.folder / "one", project.folder / "two"):
        (project.folder / "one").rename(folder)
        (folder / "settings.json").write_text(f'{{"api_key": "{folder.name}"}}')
        (folder / ".env").write_text(f"ANYTHING={folder.name}")
        project.run(cwd=folder)
    assert project.ran() == {"row": 1}


def test_checks_steps_and_tools_are_followed(project, server):
    project.write("tasks.py", "import helpers\ndef task(row): return 1\ndef check(output): return True")
    project.write("helpers.py", VALUE)
    tools = [{"python": "tasks.py:task", "name": "look", "idempotent": True}]
    steps = [
        {"name": "a", "python": "tasks.py:task", "check": "tasks.py:check"},
        {"name": "b", **server.task(tools=tools)},
    ]
    run({"task": {"steps": steps}})
    project.write("helpers.py", "")
    places = ("steps.0.check", "steps.0.python", "steps.1.tools.0.python")
    assert_changed({"task": {"steps": steps}}, ", ".join(f"task.{place} (helpers.py)" for place in places))


EDITS = {
    "helper": ("helper", "def helper(): return 111\ndef task(row): return helper()"),
    "table": ("RATES", "RATES = {'a': [111]}\ndef task(row): return [RATES[k][0] for k in 'a']"),
    "copy": (
        "RATES",
        "RATES = {'a': 111}\ndef task(row, r=RATES):\n r = dict(RATES)\n r.update(row)\n return r",
    ),
    "slice": ("ALL", "ALL = [[111]]\ndef task(row):\n some = ALL[:1]\n some.append(1)\n return some"),
    "beside a count": ("C", "C = {'n': 0, 'rate': 111}\ndef task(row):\n C['n'] += 1\n return C['rate']"),
    "words like keys": ("T", "T = {'password': 'a111', 'key': 'b'}\ndef task(row): return T"),
    "set": ("S", "S = {frozenset({111}), 'a'}\ndef task(row): return len(S)"),
    "order": ("R", "R = {n: 1 for n in sorted([1, 230], key=lambda n: abs(n - 111))}\ntask = lambda r: [*R]"),
    "closure": ("table", "def make(table): return lambda row: table[0]\ntask = make([111])"),
    "default": ("table", "def task(row, table=[111]): return table[0]"),
    "partial": ("table", "task = functools.partial(lambda row, table: table, table={'a': 111})"),
    "built-in method": ("get", "get = {'a': 111}.get\ndef task(row): return get('a')"),
    "method": (
        "rate",
        """
        class Scorer:
            def __init__(self): self.lock, self.count = threading.Lock(), 0
            def update(self, rate): self.rate = rate
            def score(self, row):
                row.update(a=1)
                self.count += 1
                return self.rate
        scorer = Scorer()
        scorer.update(111)
        task = scorer.score
        """,
    ),
    "base class": (
        "code",
        """
        class Base:
            __slots__ = ()
            @property
            def rate(self): return 111
        class Scorer(Base):
            def __call__(self, row): return self.rate
        task = Scorer()
        """,
    ),
    "decorators": (
        "helper",
        """
        @tenacity.retry
        @functools.lru_cache
        def helper(): return 111
        def task(row): return helper()
        """,
    ),
    "dataclass": (
        "Config",
        """
        @dataclasses.dataclass(slots=True)
        class Config:
            rates: list = dataclasses.field(default_factory=lambda: [111])
        def task(row): return Config().rates
        """,
    ),
    "pydantic": (
        "Outer",
        """
        class Inner(pydantic.BaseModel):
            size: int = pydantic.Field(1, le=111)
        class Outer(pydantic.BaseModel):
            inner: list[Inner] | None = None
        def task(row): return Outer()
        """,
    ),
    "enum": ("Size", "Size = enum.Enum('Size', {'BIG': 111})\ndef task(row): return Size.BIG"),
    "regex": ("R", "R = re.compile('111')\ndef task(row): return R.pattern"),
    "path": ("P", "P = Path('111.txt')\ndef task(row): return P"),
    "array": ("A", "A = np.zeros(5000)\nA[2500] = 111\ndef task(row): return np.add(A, 1).sum()"),
    "frame": (
        "F",
        """
        F = pd.DataFrame({'a': ['x', '111'], 'b': pd.array([1, None]), 'c': pd.to_datetime([1, 2])})
        def task(row):
            part = F.loc[F.index > 0].copy()
            part['d'] = 1
            return F['a'][1]
        """,
    ),
    "installed object": ("N", "N = types.SimpleNamespace(w=np.array([111]))\ndef task(row): return N.w"),
    "deep and circular": (
        "CHAIN",
        """
        CHAIN = last = [111]
        for _ in range(3000): CHAIN = [CHAIN, CHAIN]
        last.append(CHAIN)
        def task(row): return len(CHAIN)
        """,
    ),
}


@cases(EDITS)
def test_an_edited_helper_or_value_of_a_function_is_a_changed_task(case):
    part, cell = case
    task = notebook(cell)
    assert run(task).id == run(task).id == run(notebook("\n\n" + cell)).id
    assert_changed(notebook(cell.replace("111", "222")), f"task.python ({part})")


STATE = {
    "list": "calls = []\ndef task(row): return calls.append(row) or 1",
    "counter": "seen = Counter()\ndef task(row):\n seen[row['id']] += 1\n seen.update('a')\n return 1",
    "groups": "by = defaultdict(list)\ndef task(row): return by[row['id']].append(1) or 1",
    "defaultdict": "rates = defaultdict(lambda: 1.5, a=2)\ndef task(row): return rates[row['id']]",
    "nested": "log = {'0': {'calls': []}}\ndef task(row): return log.get(row['id'])['calls'].append(1) or 1",
    "alias": "a, b = [], []\ndef task(row):\n log = a if row else b\n log += [1]\n return 1",
    "comprehension": "logs = [[], []]\ndef task(row): return [log.append(1) for log in logs]",
    "heap": "best = []\ndef task(row): return heapq.heappush(best, 1) or 1",
    "global": "n = 0\ndef count():\n global n\n n += 1\n return n\ntask = lambda row: count()",
    "partial": "task = functools.partial(lambda calls, row: calls.append(1) or 1, [])",
    "helper": "calls = []\ndef note(*, into): into.append(1)\ndef task(row): return note(into=calls) or 1",
    "handed on": "calls = []\ndef task(row, ctx): return ctx.step('a', calls.append, 1) or 1",
    "nonlocal": """
        def make():
            count = 0
            def task(row):
                nonlocal count
                try:
                    raise ValueError
                except ValueError:
                    count += 1
                return count
            return task
        task = make()
    """,
    "object": """
        def logged(function):
            return lambda *args, **kwargs: function(*args, **kwargs)
        class Base:
            total = 0
            def note(self):
                type(self).total += 1
                self.last = object()
        class Scorer(Base):
            def __init__(self): self.count, self.memo = 0, {}
            @functools.cached_property
            def model(self): return random.random()
            @logged
            def note(self):
                super().note()
                self.count += 1
            def __call__(self, row):
                self.note()
                return self.memo.setdefault(row['id'], self.model)
        task = Scorer()
    """,
    "pydantic": """
        class Stats(pydantic.BaseModel):
            count: int = 0
            _seen: list = pydantic.PrivateAttr(default_factory=list)
        stats = Stats()
        def task(row):
            stats.count += 1
            return stats._seen.append(1) or 1
    """,
    "plumbing": """
        lock, jobs, log, numbers = threading.Lock(), queue.Queue(), logging.getLogger('a'), itertools.count()
        db, pool = sqlite3.connect(':memory:', check_same_thread=False), ThreadPoolExecutor(1)
        rng, local = np.random.default_rng(), threading.local()
        def task(row):
            with lock:
                jobs.put(db.execute('select 1').fetchone())
                log.info(pool.submit(rng.random).result(), local)
            return next(numbers)
    """,
}


@cases(STATE)
def test_state_that_a_function_keeps_is_no_change(case):
    task = notebook(case)
    assert run(task).id == run(task).id == run(notebook(case)).id


def test_clients_and_rotated_keys_are_no_change(server):
    cell = """
        import httpx
        client = httpx.Client(headers={"X-Key": key})
        HEADERS, API_KEY = {"Authorization": f"Bearer {key}"}, key
        def ask(row):
            body = {"messages": [{"role": "user", "content": API_KEY}]}
            return client.post(server.url + "/chat/completions", json=body, headers=HEADERS).status_code
        def task(row): return ask(row)
    """
    for key in ("first", "second"):
        run(notebook(cell, key=key, server=server))
    assert len(server.calls) == 1


def test_a_frameworks_agent_is_known_by_its_settings(server):
    cell = """
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider
        provider = OpenAIProvider(base_url=url, api_key="any")
        agent = Agent(OpenAIChatModel("m", provider=provider), instructions="Say 111")
        async def task(row): return (await agent.run("a")).output
    """
    task = notebook(cell, url=server.url)
    assert run(task).id == run(task).id
    assert_changed(notebook(cell.replace("111", "222"), url=server.url), "task.python (agent)")


def test_an_mcp_servers_modules_are_followed(project, server):
    code = "import helpers\nfrom mcp.server import MCPServer\napp = MCPServer('a')\n"
    project.write("shop.py", code + "@app.tool()\ndef look() -> int: return 1\napp.run()")
    project.write("helpers.py", VALUE)
    job = {"task": server.task(tools=[{"mcp": [sys.executable, "shop.py"], "idempotent": True}])}
    run(job)
    project.write("helpers.py", "")
    assert_changed(job, "(task.tools.0.mcp (helpers.py))")


def test_a_value_that_cannot_be_compared_is_never_silently_reused():
    calls = []
    cell = "import hashlib\nmodel = hashlib.md5()\ndef task(row): return calls.append(1) or model.hexdigest()"
    task = notebook(cell, calls=calls)
    run(task)
    assert_changed(task, "task.python (model, which cannot be compared)")
    run(task, keep=True)
    assert calls == [1]


def test_a_script_that_a_function_runs_is_followed(project):
    def task(row):
        return subprocess.check_output("sh s.sh | cat", shell=True, text=True)

    project.write("s.sh", "echo 1")
    run(task)
    project.write("s.sh", "echo 2")
    assert_changed(task, "(task.python (s.sh))")


def test_two_lambdas_on_one_line_are_two_tasks():
    first, second = (lambda row: 1), (lambda row: 2)
    run(first)
    assert_changed(second, "task.python (code)")


def test_a_function_is_known_by_the_module_that_it_runs_and_not_by_the_file_on_disk(project):
    sys.path.insert(0, str(project.folder))
    source = "import time\nSTARTED = time.time()\ndef rate(): return 111"
    cell = "import helpers\ndef task(row): return helpers.rate()"
    project.write("helpers.py", source)
    first = run(notebook(cell))
    del sys.modules["helpers"]
    task = notebook(cell)
    project.write("helpers.py", source.replace("111", "2222"))
    assert output(run(task, keep=True)) == output(first)
    del sys.modules["helpers"]
    assert_changed(notebook(cell), "task.python (helpers.rate)")


def test_a_module_that_a_function_imports_as_it_runs_is_followed(project):
    sys.path.insert(0, str(project.folder))
    task = notebook("def task(row):\n from helpers import VALUE\n return VALUE")
    write(project, {"helpers.py": VALUE})
    assert run(task).id == run(task).id
    write(project, {"helpers.py": VALUE}, "222")
    assert_changed(task, "task.python (helpers.py)")
    assert output(run(task, redo=True)) == "222"


def test_a_program_is_the_same_task_in_another_process_and_place(project):
    program = """
        import batchrun, dataclasses, pathlib, pydantic
        class Node:
            def __init__(self, name): self.name, self.next = name, set()
        @dataclasses.dataclass
        class Config:
            marker: object = object()
        class Reply(pydantic.BaseModel):
            text: str = "a"
        NODES = {Node(name) for name in "abcdef"}
        for node in NODES:
            node.next |= NODES
        WORDS, LOG, calls = {"a", "b", "c"}, pathlib.Path(__file__).with_name("log"), []
        helper = lambda word: word in {"x", "y", "z"}; other = lambda: 1
        def task(row):
            calls.append([NODES, WORDS, LOG, Config(), helper("x")])
            return Reply()
        batchrun.run(task, [{"a": 1}], name="job")
        print(len(calls))
    """
    first = project.write("one/main.py", textwrap.dedent(program))
    second = project.write("two/main.py", "\n\n" + textwrap.dedent(program))
    assert python(first, seed=1) + python(second, seed=2) == ["1", "0"]


SCRIPT = "echo 111"
PROGRAM = "#!/bin/sh\necho 111"
PRINTS = "import helpers\nprint(helpers.VALUE)"
COMMANDS = {
    "sh -c": ("sh -c 'sh s.sh {{ id }}'", {"s.sh": SCRIPT}),
    "nested": (["bash", "-ec", "true && sh -c 'cd sub; sh \"my s.sh\"'"], {"sub/my s.sh": SCRIPT}),
    "no suffix": ("sh job", {"job": SCRIPT}),
    "#! line": ("env X=1 sub/tool", {"sub/tool": PROGRAM}),
    "on the PATH": ("tool", {"bin/tool": PROGRAM}),
    "full path": ("FOLDER/tool", {"tool": PROGRAM}),
    "option": ("sed --file=x.sed", {"x.sed": "s/.*/111/"}),
    "sourced": ("sh sub/s.sh", {"sub/s.sh": '# It\'s here.\n. "$(dirname "$0")/lib"', "sub/lib": SCRIPT}),
    "called": ("sh sub/s.sh", {"sub/s.sh": 'D=sub; X=$(sh "${D}/b.sh"); echo $X', "sub/b.sh": SCRIPT}),
    "python": ("env X=1 PYTHON sub/s.py", {"sub/s.py": PRINTS, "sub/helpers.py": VALUE}),
    "python -m": ("PYTHON -m pkg.mod", {"pkg/mod.py": "from . import a", "pkg/a.py": "print(111)"}),
    "python -c": (["PYTHON", "-c", PRINTS], {"helpers.py": VALUE}),
    "PYTHONPATH": ("sh -c 'PYTHONPATH=lib PYTHON s.py'", {"s.py": PRINTS, "lib/helpers.py": VALUE}),
}


@cases(COMMANDS)
def test_an_edited_script_is_a_changed_task(project, monkeypatch, case):
    command, files = case
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def filled(text):
        return re.sub(r"\bPYTHON\b", sys.executable, text).replace("FOLDER", str(project.folder))

    job = {"task": {"command": filled(command) if isinstance(command, str) else [*map(filled, command)]}}
    write(project, files)
    assert run(job).id == run(job).id
    write(project, files, "222")
    assert_changed(job, f"(task.command ({list(files)[-1]}))")
    assert output(run(job, redo=True)) == "222"


def test_what_a_command_writes_is_no_change(project):
    script = "echo row >> ran.log; echo $$ > out.sql; echo $$ | tee -a copy.js data.db; cat ran.log; . ./.env"
    for key in ("one", "two"):
        project.write(".env", f"ANYTHING={key}")
        run({"task": {"command": ["sh", "-c", script]}})
    assert project.ran() == {"row": 1}
