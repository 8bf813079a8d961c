"""The same job behaves the same under every executor. Ray is slow to start, so a run tries many rows."""

import asyncio
import json
import os
import signal
import subprocess

import pytest
import ray_nodes
from model_server import ModelServer
from project import QUICK, is_alive, nonzero, rows, wait_until
from protocols import use

from batchrun.executors.channel import framed, read_frame
from batchrun.executors.ray import direct

on_ray = pytest.mark.xdist_group("ray")
RAY = pytest.param("ray", marks=on_ray)
everywhere = pytest.mark.parametrize("executor", ["thread", "process", RAY], indirect=True)
in_workers = pytest.mark.parametrize("executor", ["process", RAY], indirect=True)
HEAD_CPUS = 3
# Each row names the function that it runs.
BY_NAME = """
def task(row, ctx):
    ran(row["id"])
    return globals()[row["id"]](ctx)
"""


@pytest.fixture(scope="module")
def network():
    with ray_nodes.only_loopback():
        yield


@pytest.fixture(scope="module")
def head(network):
    node = ray_nodes.Node("head", HEAD_CPUS)
    yield node
    node.kill()


@pytest.fixture
def cluster(head, monkeypatch):
    for name, value in {**ray_nodes.ENVIRONMENT, "RAY_ADDRESS": head.address}.items():
        monkeypatch.setenv(name, value)
    return head


@pytest.fixture
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


def set_up(project, executor, names, code, task=None, **settings):
    project.input([{"id": name} for name in names])
    project.code(code + BY_NAME)
    project.job(task, executor=executor, retry=QUICK, **settings)


def outcomes(project):
    """By key, the error's type or else the output."""
    results = map(json.loads, project.cli("export", "--format", "jsonl").stdout.splitlines())
    return {row["key"]: row["error"]["type"] if row["error"] else row["output"] for row in results}


def pids(project):
    return [name for name in project.ran() if name.isdecimal()]


METERED = """
import pydantic, urllib.request

class Team(pydantic.BaseModel):
    team: str

def asks(ctx): return ctx.ask("hi", Team).team

async def charges(ctx):
    ctx.charge(0.5)
    return await ctx.ask("hi")

def direct(ctx):
    body = b'{"messages": [{"role": "user", "content": "hi"}]}'
    request = urllib.request.Request(ctx.base_url + "/chat/completions", body, {"x-api-key": ctx.api_key})
    return urllib.request.urlopen(request).status
"""


@everywhere
def test_a_function_reaches_its_model_and_under_ray_only_with_ctx_ask(project, executor, server):
    server.reply = lambda call: '{"team": "a"}'
    task = {"model": "m", "base_url": server.url}
    set_up(project, executor, ["asks", "charges", "direct"], METERED, task, limits={"concurrency": 1})
    summary = project.run(code=3 if executor == "ray" else 0)
    direct = None if executor == "ray" else 200
    assert outcomes(project) == {"asks": "a", "charges": '{"team": "a"}', "direct": direct}
    assert summary["cost_usd"] == 0.5 and (direct or "Use ctx.ask" in summary["stop_message"])


ORDINARY = """
def plain(ctx): return {"pair": (1, 2), "odd": "\\0é", "big": 10**30}
async def coroutine(ctx): return ctx.key
def empty(ctx): return ""
def skips(ctx): raise batchrun.Skip("not today")
def bug(ctx): raise KeyError("nope")
def down(ctx): raise ConnectionResetError
def rejected(ctx): return "bad"
def exits(ctx): sys.exit(3)
def not_json(ctx): return object()

def flaky(ctx):
    ran("key:" + ctx.idempotency_key)
    found = ctx.step("fetch", lambda: ran("fetch") or (1, 2))
    if ctx.attempt < 3:
        raise batchrun.TransientError
    return [found, ctx.attempt]

def floods(ctx):
    for _ in range(2000):
        print("~" * 1000)
    return "flooded"

def check(output): return output != "bad"

def spare(row, ctx):
    if row["id"] != "down":
        raise batchrun.PermanentError
    return "after " + ctx.error.type
"""


@everywhere
def test_outcomes_retries_checks_and_fallbacks(project, executor):
    expected = {
        "plain": {"pair": [1, 2], "odd": "\0é", "big": 10**30},
        "coroutine": "coroutine",
        "empty": "Empty",
        "skips": "Skip",
        "bug": "KeyError",
        "down": "after Connection",
        "rejected": "Invalid",
        "exits": "SystemExit",
        "not_json": "Invalid",
        "flaky": [[1, 2], 3],
        "floods": "flooded",
    }
    settings = {
        "errors": [{"when": ["Empty", "Invalid"], "then": "fail"}],
        "fallback": [{"python": "tasks.py:spare"}],
        "limits": {"concurrency": 2},
    }
    set_up(project, executor, expected, ORDINARY, {"check": "tasks.py:check"}, **settings)
    done = project.cli("run", "job.yaml", "--json", code=1)

    assert outcomes(project) == expected
    counts = json.loads(done.stdout)["counts"]
    assert nonzero(counts) == {"succeeded": 3, "retried": 2, "failed": 5, "skipped": 1}
    assert done.stderr.count("~") == 2_000_000
    (key,) = (name for name in project.ran() if name.startswith("key:"))
    assert project.ran() == dict.fromkeys(expected, 1) | {"down": 3, "flaky": 3, key: 3, "fetch": 1}


DEADLY = """
import ctypes, re, subprocess
def fine(ctx): return "ok"
def vanishes(ctx): os._exit(7)
def segfaults(ctx): ctypes.string_at(0)
def kills_its_group(ctx): os.killpg(0, signal.SIGKILL)
def dies_acting(ctx): ctx.step("pay", os._exit, 1, idempotent=False)

def forks_and_dies(ctx):
    if not os.fork():
        hold()
    os._exit(1)

def spins(ctx):
    ran(os.getpid())
    ran(subprocess.Popen(["sleep", "300"]).pid)
    re.match("(a*)*b", "a" * 99)  # never lets go of the interpreter's lock
"""


@in_workers
def test_a_deadly_row_costs_only_itself_and_a_timeout_kills(project, executor):
    expected = dict.fromkeys(["vanishes", "segfaults", "kills_its_group", "forks_and_dies"], "Crash")
    expected = {"spins": "Timeout", **expected, "dies_acting": "InDoubt", "fine": "ok"}
    once = [{"when": "Timeout", "attempts": 1}]
    set_up(project, executor, expected, DEADLY, {"timeout": 2}, errors=once, limits={"concurrency": 2})
    project.run(code=1)

    assert outcomes(project) == expected
    assert set(project.ran().values()) == {1}
    assert len(pids(project)) == 2
    wait_until(lambda: not any(map(is_alive, pids(project))))


ACTIONS = """
def sent(ctx): return "sent"
def hangs(ctx): hold()
def reset(ctx): raise ConnectionResetError
def refused(ctx): raise ConnectionRefusedError
"""


@everywhere
def test_an_action_is_repeated_only_if_it_cannot_have_happened(project, executor):
    expected = {"hangs": "InDoubt", "sent": "sent", "reset": "InDoubt", "refused": "Connection"}
    task = {"idempotent": False, "timeout": 2}
    set_up(project, executor, expected, ACTIONS, task, limits={"concurrency": 2})
    project.run(code=1)

    assert outcomes(project) == expected
    assert project.ran() == dict.fromkeys(expected, 1) | {"refused": 3}


@everywhere
def test_an_agents_tool_gets_its_own_types_and_is_confirmed(project, executor):
    project.input(rows(1))
    project.code("""
    import enum

    class Speed(enum.Enum):
        FAST = "fast"

    def refund(speed: Speed, ctx):
        ran("refund")
        raise ConnectionResetError

    def was_refunded(speed, ctx):
        return [ctx.key, speed is Speed.FAST]
    """)
    # Made after the executor, so as to be in its network.
    server = ModelServer()
    server.script(use("refund", speed="fast"), "done")
    tool = {"python": "tasks.py:refund", "idempotent": False, "confirm": "tasks.py:was_refunded"}
    project.job(server.task(tools=[tool]), executor=executor)
    try:
        project.run()
    finally:
        server.close()

    assert [json.loads(result) for result in server.calls[-1].results] == [["0", True]]
    assert project.ran() == {"refund": 1}


HELD = """
def done(ctx): return "done"
def acting(ctx): ctx.step("pay", lambda: ran("pay") or hold(), idempotent=False)

async def stepping(ctx):
    found = await ctx.step("fetch", lambda: ran("fetch") or "found")
    ran(os.getpid())
    await asyncio.to_thread(hold)
    return found

def waiting(ctx):
    ran("held")
    hold()
    return "waited"
"""


@everywhere
def test_a_kill_and_then_a_signal_lose_nothing_and_leave_no_worker(project, executor, monkeypatch):
    names = ["done", "acting", "stepping", "waiting"]
    set_up(project, executor, names, HELD, limits={"concurrency": 2})
    project.kill_when(lambda: pids(project) and "pay" in project.ran())
    wait_until(lambda: not any(map(is_alive, pids(project))))

    # Under Ray, this half of the test sends its calls through Ray itself.
    monkeypatch.setenv("BATCHRUN_RAY_DIRECT", "0")
    process = project.start("resume", "--concurrency", 1)
    wait_until(lambda: project.ran()["stepping"] == 2 and len(pids(project)) == 2)
    process.send_signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in process.stderr.readline())
    project.write("go", "")
    process.communicate()

    assert process.returncode == 143
    assert outcomes(project) == {"done": "done", "acting": "InDoubt", "stepping": "found", "waiting": None}
    assert [project.ran()[name] for name in ("done", "pay", "fetch", "waiting")] == [1, 1, 1, 0]


def test_code_that_kills_every_worker_as_it_loads_stops_the_run(project):
    code = "if 'worker' in sys.argv[0]: os._exit(9)\ndef fine(ctx): return 1\n"
    set_up(project, "process", ["fine"], code)
    summary = project.run(code=3)
    assert nonzero(summary["counts"]) == {"pending": 1}
    assert "exit code 9" in summary["stop_message"]


@on_ray
def test_ray_ships_only_code_fills_the_cluster_and_survives_a_node(project, cluster):
    project.input(rows(HEAD_CPUS + 2))
    for name in (".env", "keys.json", ".hidden/a.py", "env/pyvenv.cfg", "env/b.py", "lib/helper.py"):
        project.write(name, "")
    project.code("""
    def task(row, ctx):
        from pathlib import Path
        import lib.helper, subprocess

        def work():
            if os.environ["NODE"] == "other":
                hidden = subprocess.Popen(["sleep", "300"], env={}, start_new_session=True)
                Path(f"{hidden.pid}.pid").touch()
            ran(f"{os.environ['NODE']}:{row['id']}")
            hold()

        # Of the two on the node that is lost, one is an action.
        try:
            acts = os.environ["NODE"] == "other" and not os.mkdir("acted")
        except FileExistsError:
            acts = False
        ctx.step("work", work, idempotent=not acts)
        here = Path(__file__).parent
        return [str(here), sorted(p.name for p in here.rglob("*") if p.is_file() and p.suffix != ".pyc")]
    """)
    project.job(executor="ray", retry=QUICK)
    other = ray_nodes.Node("other", 2, cluster)
    try:
        process = project.start()
        wait_until(lambda: len(project.ran()) == HEAD_CPUS + 2)
    finally:
        other.kill()
    # The run is still on, so it is the node that has ended these.
    hidden = [path.stem for path in project.folder.glob("*.pid")]
    wait_until(lambda: project.ran().total() == HEAD_CPUS + 3 and not any(map(is_alive, hidden)))
    project.write("go", "")
    printed, said = process.communicate()
    summary = json.loads(printed)

    assert len(hidden) == 2
    assert "no direct connection" not in said
    assert nonzero(summary["counts"]) == {"succeeded": HEAD_CPUS, "retried": 1, "failed": 1}
    assert sum(name.startswith("other") for name in project.ran()) == 2
    assert project.ran().total() == HEAD_CPUS + 3
    found = list(outcomes(project).values())
    found.remove("InDoubt")
    for folder, names in found:
        assert names == ["helper.py", "tasks.py"]
        wait_until(lambda folder=folder: not os.path.exists(folder))


def test_a_direct_connection_needs_both_passwords_and_no_stranger_holds_it_up(monkeypatch):
    monkeypatch.setattr(direct, "CONNECTING_TIME", 60)
    received = []

    async def exchange(number, message):
        received.append((number, message))
        return b"reply"

    async def call(address):
        reader, writer = await direct.connect(address, 7)
        writer.write(framed(b"call"))
        reply = await read_frame(reader)
        writer.close()
        return reply

    async def main():
        server, address = await direct.listen("127.0.0.1", exchange)
        async with server:
            with pytest.raises(EOFError):
                await call(address._replace(client_password=bytes(32)))
            with pytest.raises(PermissionError):
                await call(address._replace(server_password=bytes(32)))
            garbage_reader, garbage = await asyncio.open_connection(address.host, address.port)
            idle_reader, idle = await asyncio.open_connection(address.host, address.port)
            garbage.write(framed(b"7") + framed(b"a message with no password before it"))
            assert await garbage_reader.read() == b""
            assert await call(address) == b"reply"
            assert not idle_reader.at_eof()
            monkeypatch.setattr(direct, "CONNECTING_TIME", 0)
            late_reader, late = await asyncio.open_connection(address.host, address.port)
            assert await late_reader.read() == b""
            for writer in (garbage, idle, late):
                writer.close()

    asyncio.run(main())
    assert received == [(7, b"call")]


@pytest.mark.parametrize(
    ("address", "tls", "allowed"),
    [("head:6379", "0", True), ("head:6379", "1", False), ("ray://head:1", "0", False)],
)
def test_rows_never_bypass_rays_encryption_or_its_client(monkeypatch, address, tls, allowed):
    monkeypatch.setenv("RAY_USE_TLS", tls)
    assert direct.is_allowed(address) == allowed


def descendants(pid):
    """Their command lines, by id."""
    listing = subprocess.run(["ps", "-ww", "-o", "pid=,args=", "--ppid", str(pid)], capture_output=True)
    children = dict(line.split(None, 1) for line in listing.stdout.decode().splitlines())
    return children | {pid: command for child in children for pid, command in descendants(child).items()}


@pytest.mark.parametrize("kind", ["process", "ray"])
def test_no_worker_and_no_local_cluster_outlives_a_killed_run(project, request, monkeypatch, kind):
    if kind == "ray":
        request.getfixturevalue("network")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    set_up(project, kind, ["spins"], DEADLY)
    process = project.start()
    wait_until(lambda: len(pids(project)) == 2)
    started = descendants(process.pid)
    process.kill()

    assert set(pids(project)) <= set(started)
    assert any("raylet" in command for command in started.values()) == (kind == "ray")
    # It would ask cloud metadata addresses where it runs.
    assert not any("dashboard.py" in command for command in started.values())
    wait_until(lambda: not any(map(is_alive, started)))


@pytest.mark.parametrize("address", ["127.0.0.1:1", "nonsense"])
def test_a_cluster_that_cannot_be_reached_is_named(project, network, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    set_up(project, "ray", ["done"], HELD)
    assert f"RAY_ADDRESS={address} cannot be reached" in project.cli("run", code=2).stderr
    assert not project.ran()


def test_an_unknown_executor_is_named(project):
    set_up(project, "proces", ["done"], HELD)
    assert "executor cannot be 'proces'. Did you mean 'process'?" in project.cli("run", code=2).stderr
    assert not project.ran()


def test_without_ray_the_extra_is_named(project):
    set_up(project, "ray", ["done"], HELD + "sys.modules['ray'] = None\n")
    assert "`ray` extra" in project.cli("run", code=2).stderr
