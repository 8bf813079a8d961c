"""How quickly `batchrun view` answers on a million rows, and how much an open page slows a run.

Usage: view.py FOLDER [screens|run]. The batches are made in FOLDER the first time, which takes some minutes.
"""

import collections
import contextlib
import csv
import http.cookiejar
import itertools
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

ROWS = int(os.environ.get("ROWS", 10**6))
ROUNDS = int(os.environ.get("ROUNDS", 3))
BATCHRUN = str(Path(sys.executable).with_name("batchrun"))
RUN = [BATCHRUN, "run", "rows.csv", "--key", "id", "--python", "tasks.py:triage", "--quiet"]
TASKS = """import os

def triage(row):
    number = int(row["id"])
    if number % 100 == 7:
        raise ValueError(f"no customer for ticket {number}")
    return {"team": ("billing", "shipping", "other")[number % 3], "urgent": number % 7 == 0}
"""
BATCH = "/jobs/rows/latest"
SCREENS = {
    "jobs": "/",
    "overview": BATCH,
    "rows": f"{BATCH}/rows",
    "rows, the last page": f"{BATCH}/rows?start={ROWS - 50}",
    "by status": f"{BATCH}/rows?status=failed",
    "by output value": f"{BATCH}/rows?field=team&value=other",
    "search, one row": f"{BATCH}/rows?text=ticket+{ROWS - 2}",
    "search, no row": f"{BATCH}/rows?text=zebra",
    "search, not ASCII": f"{BATCH}/rows?text=%C3%A9t%C3%A9",
    "search, every row": f"{BATCH}/rows?text=lorem",
    "story": f"{BATCH}/rows/{ROWS - 92}",
    "failures": f"{BATCH}/failures",
    "compare": f"{BATCH}/compare",
}
# The page is shown and hidden in turn, for this many seconds each.
TURN = 3
Turn = collections.namedtuple("Turn", "at server_cpu browser_cpu run_cpu")


def write_rows(folder, left_out=0):
    with (folder / "rows.csv").open("w", newline="") as file:
        file.write("id,text\n")
        numbers = range(left_out, ROWS + left_out)
        csv.writer(file).writerows([n, f"ticket {n} " + "lorem ipsum " * 17] for n in numbers)


def prepare(folder):
    """Two nights. In the second, the first 1,000 rows have gone and 1,000 are new."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tasks.py").write_text(TASKS)
    for night in range(len(list(folder.glob("batches/rows/2*/summary.json"))), 2):
        write_rows(folder, 1000 * night)
        subprocess.run(["nice", *RUN], cwd=folder, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def viewing(folder):
    command = [BATCHRUN, "view", "--no-open", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as view:
        try:
            yield view.pid, view.stdout.readline().decode().strip()
        finally:
            view.terminate()


def time_screen(folder, path):
    """From a new server: seconds to the answer, to all of it and to a second one, and the CPU's."""
    jar = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), jar)
    with viewing(folder) as (pid, address):
        base, token = re.fullmatch(r"(http://[^/]+).*\?(.*)", address).groups()

        def fetch(path):
            return opener.open(f"{base}{path}{'&' if '?' in path else '?'}{token}").read()

        def fetch_whole(path):
            while b'data-stamp=""' in fetch(path):
                time.sleep(0.05)

        # A filter is chosen on the screen of rows.
        if "?" in path:
            fetch_whole(f"{BATCH}/rows")
        began, cpu_before = time.perf_counter(), cpu_seconds(pid)
        fetch(path)
        answered = time.perf_counter()
        fetch_whole(path)
        whole, cpu = time.perf_counter(), cpu_seconds(pid) - cpu_before
        fetch(path)
        return answered - began, whole - began, time.perf_counter() - whole, cpu


def screens(folder):
    prepare(folder)
    print(f"{'':24}{'answer':>8}{'whole':>8}{'again':>8}{'CPU':>8}")
    for name, path in SCREENS.items():
        rounds = [time_screen(folder, path) for _ in range(ROUNDS)]
        print(f"{name:24}", *(f"{statistics.median(part):7.2f}" for part in zip(*rounds, strict=True)))


def cpu_seconds(pid):
    """Of a process and its descendants."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            seconds += sum(map(cpu_seconds, children.read_text().split()))
    return seconds


def print_loss(name, rates):
    shown, hidden = rates[0::2], rates[1::2]
    pairs = zip(shown, hidden, strict=False)
    losses = [100 * (without - with_page) / statistics.mean(hidden) for with_page, without in pairs]
    error = statistics.stdev(losses) / len(losses) ** 0.5
    print(f"{name}: {statistics.mean(shown):,.0f} shown, {statistics.mean(hidden):,.0f} hidden")
    print(f"  fewer by {statistics.mean(losses):.1f}%, standard error {error:.1f}, of {len(losses)} pairs")


def during_a_run(folder):
    """A hidden page asks for nothing. Taking turns within one run evens out the machine's drift."""
    from browser import Browser

    (folder / "tasks.py").write_text(TASKS)
    write_rows(folder)
    turns = []
    with subprocess.Popen(RUN, cwd=folder, stderr=subprocess.DEVNULL) as run:
        while not (folder / "batches/rows/latest").exists():
            time.sleep(0.1)
        with viewing(folder) as (pid, address), contextlib.closing(Browser(folder / "profile")) as browser:
            browser.open(address)
            browser.wait_for("Latency")
            while run.poll() is None:
                is_shown = len(turns) % 2 == 0
                hidden = f"{{value: {'false' if is_shown else 'true'}, configurable: true}}"
                browser.value(f"Object.defineProperty(document, 'hidden', {hidden}), 0")
                turns.append(Turn(time.time(), *map(cpu_seconds, (pid, browser.process.pid, run.pid))))
                time.sleep(TURN)
    with contextlib.closing(sqlite3.connect(folder / "batches/rows/checkpoint.db")) as db:
        (end,) = db.execute("SELECT max(finished_at) FROM work").fetchone()
        turns = [turn for turn in turns if turn.at < end]
        query = "SELECT count(*) FROM work WHERE finished_at BETWEEN ? AND ?"
        spans = [
            (
                db.execute(query, (one.at, later.at)).fetchone()[0],
                later.at - one.at,
                later.run_cpu - one.run_cpu,
            )
            for one, later in itertools.pairwise(turns)
        ]
        print_loss("rows a second", [rows / seconds for rows, seconds, _ in spans])
    # This one depends less on what else the machine is doing.
    print_loss("rows for a second of the run's CPU", [rows / cpu for rows, _, cpu in spans])
    for name in ("server", "browser"):
        used = [getattr(turn, f"{name}_cpu") for turn in turns]
        shares = [100 * (later - one) / TURN for one, later in itertools.pairwise(used)]
        shown, hidden = statistics.mean(shares[0::2]), statistics.mean(shares[1::2])
        print(f"the {name}'s CPU, of a core: {shown:.1f}% shown, {hidden:.1f}% hidden")


def main(folder, *parts):
    if "screens" in parts or not parts:
        screens(Path(folder))
    if "run" in parts or not parts:
        with tempfile.TemporaryDirectory() as scratch:
            during_a_run(Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
