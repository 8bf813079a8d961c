"""Whole-process times, interleaved, median of 3.

Usage: speed.py peers|scale|wide|slow [WORD ...], where the words pick cases by name. ROUNDS sets the repeats.
"""

import csv
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROUNDS = int(os.environ.get("ROUNDS", 3))
BATCHRUN = str(Path(sys.executable).with_name("batchrun"))
RUN = [BATCHRUN, "run", "rows.csv", "--key", "id"]
TASKS = """
import asyncio, json, os

def plain(row): return row["id"]
async def coroutine(row): return row["id"]
def look_up(order: str): return {"order": order}
def large(row): return row["text"] * 460
def huge(row): return row["text"] * 46_000
def upper(row): return huge(row).upper()
def wants_an_edit(row): return row["text"].index("edited")
def ends_the_run(row): os._exit(0)
def fails_a_tenth(row): return {"n": 1 / (int(row["id"]) % 10)}

async def asks(row, ctx): return [await ctx.ask(f"{turn} {row['text']}") for turn in range(10)]

async def calls_the_gateway(row, ctx, streams=False):
    # The cheapest of clients, so that the time is the gateway's.
    reader, writer = await asyncio.open_connection(*ctx.base_url[7:-3].split(":"))
    for turn in range(10):
        said = [{"role": "user", "content": row["text"]}] * (turn + 1)
        body = json.dumps({"model": "m", "messages": said, "stream": streams})
        head = f"POST /v1/chat/completions HTTP/1.1\\r\\nHost: m\\r\\nx-api-key: {ctx.api_key}"
        writer.write(f"{head}\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}".encode())
        await reader.readuntil(b"\\r\\n0\\r\\n\\r\\n" if streams else b"}}}")
    writer.close()
    return row["id"]

async def streams_from_the_gateway(row, ctx): return await calls_the_gateway(row, ctx, True)

def flaky(row, ctx):
    if ctx.attempt == 1 and int(row["id"]) % 10 < 3:
        raise ConnectionResetError
    return row["id"]
"""
LIBRARY = "import batchrun, pandas, tasks; batchrun.run(tasks.plain, pandas.read_csv('rows.csv')).to_pandas()"


class Case(NamedTuple):
    rows: int
    command: list
    # Commands that come first, and are not timed.
    before: tuple = ()


def python(name, *more):
    return (*RUN, "--python", f"tasks.py:{name}", *more)


def prompt(url, *settings):
    sets = [word for setting in settings for word in ("--set", setting)]
    return [*RUN, "--prompt", "Classify: {{ text }}", "--model", "m", "--base-url", url, *sets]


def peers(url):
    peer, floor = [sys.executable, HERE / "peers.py"], [sys.executable, HERE / "floor.py", "rows.csv"]
    cases = {
        "model, batchrun, 256 at once": Case(20_000, prompt(url, "limits.concurrency=256")),
        "model, batchrun, default settings": Case(20_000, prompt(url)),
        "model, floor": Case(20_000, [*floor, "256", url]),
        **{
            f"model, {name}": Case(20_000, [*peer, name, "rows.csv", "256", url])
            for name in ("aiohttp", "huey", "openai")
        },
        "no-op, batchrun, def": Case(50_000, python("plain")),
        "no-op, batchrun, async def": Case(50_000, python("coroutine")),
        "no-op, floor": Case(50_000, [*floor, "8"]),
        "no-op, huey": Case(50_000, [*peer, "huey", "rows.csv", "2"]),
        "command, batchrun": Case(5_000, [*RUN, "--command", "true"]),
    }
    if shutil.which("parallel"):
        cases["command, GNU parallel"] = Case(
            5_000, ["parallel", "--joblog", "log", "-a", "rows.csv", "true"]
        )
    return cases


def scale(url):
    nearly_done = (python("plain", "--limit", "999000"),)
    all_edited = (
        python("wants_an_edit", "--set", "stop.failure_rate=1"),
        ("sh", "-c", "sed s/ticket/edited/ batches/rows/latest/failures.csv > fixed.csv"),
    )
    return {
        "100,000 rows": Case(100_000, python("plain")),
        "1,000,000 rows": Case(10**6, python("plain")),
        "1,000,000 rows, async def": Case(10**6, python("coroutine")),
        "1,000,000 rows, floor": Case(10**6, [sys.executable, HERE / "floor.py", "rows.csv", "8"]),
        "status": Case(10**6, [BATCHRUN, "status"], nearly_done),
        "first call of a resumed run": Case(10**6, python("ends_the_run", "--keep"), nearly_done),
        "retry --from": Case(100_000, [BATCHRUN, "retry", "--from", "fixed.csv"], all_edited),
        "diff of 10 MB outputs": Case(60, [BATCHRUN, "diff"], (python("huge"), python("upper", "--redo"))),
        "--help": Case(1, [BATCHRUN, "--help"]),
        "10 rows": Case(10, python("plain")),
        "10 rows, command": Case(10, [*RUN, "--command", "true"]),
        "10 rows, prompt": Case(10, prompt(url)),
    }


def wide(url):
    fast, mixed = "limits.concurrency=256", (python("fails_a_tenth"),)
    metered = ("--model", "m", "--base-url", url, "--set", fast)
    appended = (*mixed, ("sh", "-c", "echo 1000001,new >> rows.csv"))
    cases = {
        "agent with a tool": Case(
            2_000, prompt(url, fast, "task.tools=[{python: 'tasks.py:look_up', idempotent: true}]")
        ),
        "gateway, 10 calls a row": Case(200, python("calls_the_gateway", *metered)),
        "gateway, 10 streams a row": Case(200, python("streams_from_the_gateway", *metered)),
        "ctx.ask, 10 calls a row": Case(200, python("asks", *metered)),
        "streaming": Case(2_000, prompt(url, fast, "task.stream=true")),
        "schema output": Case(2_000, prompt(url, fast, "task.output={team: [billing, other]}")),
        "30% retries": Case(10_000, python("flaky", "--set", "retry.wait=0")),
        "outputs of 100 KB": Case(2_000, python("large")),
        "DataFrame in and out": Case(10_000, [sys.executable, "-c", LIBRARY]),
        "failures": Case(10_000, [BATCHRUN, "failures"], mixed),
        "report": Case(10_000, [BATCHRUN, "report"], mixed),
        "retry --where": Case(10_000, [BATCHRUN, "retry", "--where", "id == '7'"], mixed),
        "reuse after an append": Case(10_000, python("fails_a_tenth"), appended),
        "diff": Case(10_000, [BATCHRUN, "diff"], (*mixed, python("plain", "--redo"))),
    }
    return {
        f"{name}{' x10' if times > 1 else ''}": case._replace(rows=case.rows * times)
        for name, case in cases.items()
        for times in (1, 10)
    }


def timed(command, folder):
    """Seconds, CPU seconds and peak megabytes."""
    began = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1) or "Traceback" in said:
        sys.exit(f"{command} failed:\n{said}")
    memory = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, memory


def measure(case, scratch):
    prepared = Path(scratch, str(hash((case.rows, case.before))))
    if not prepared.exists():
        prepared.mkdir()
        (prepared / "tasks.py").write_text(TASKS)
        with (prepared / "rows.csv").open("w", newline="") as file:
            file.write("id,text\n")
            csv.writer(file).writerows([n, f"ticket {n} " + "lorem ipsum " * 17] for n in range(case.rows))
        for command in case.before:
            timed(command, prepared)
    folder = shutil.copytree(prepared, Path(scratch, "copy"), symlinks=True)
    os.sync()  # or the case pays for writing the copy
    try:
        return timed(case.command, folder)
    finally:
        shutil.rmtree(folder)


def main(suite="peers", *words):
    if suite == "slow":
        import slow

        slow.main(BATCHRUN, ROUNDS, words)
        return
    with (
        subprocess.Popen(
            [sys.executable, HERE / "model_server.py"], stdout=subprocess.PIPE, text=True
        ) as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        try:
            cases = {"peers": peers, "scale": scale, "wide": wide}[suite](
                f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
            )
            chosen = {name: case for name, case in cases.items() if all(word in name for word in words)}
            rounds = [{name: measure(case, scratch) for name, case in chosen.items()} for _ in range(ROUNDS)]
        finally:
            server.terminate()
    print(f"{'':36}{'rows':>10}{'seconds':>9}{'CPU':>8}{'rows/s':>10}{'MB':>6}")
    for name, case in chosen.items():
        seconds, cpu, memory = (statistics.median(found[name][part] for found in rounds) for part in range(3))
        print(
            f"{name:36}{case.rows:>10,}{seconds:>9.2f}{cpu:>8.2f}{case.rows / seconds:>10,.0f}{memory:>6.0f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
