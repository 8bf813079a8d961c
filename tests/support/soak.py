"""Kill real runs at random moments, and check the promises after each kill.

The server misbehaves, and between runs rows are edited, columns come and go, and settings change.
Where actions need approval, verdicts are given during runs and between them.

Usage: soak.py KILLS [SEED]
"""

import asyncio
import concurrent.futures
import contextlib
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import forked_cli
from model_server import ModelServer, error
from project import BATCHRUN, Project, read_csv
from protocols import use

import batchrun
from batchrun.checkpoint.folder import JobFolder

ROWS, CONCURRENCY = 150, 6
KINDS = ("prompt", "agent", "steps", "own steps", "command", "approval", "gateway")
CODE = """
def look(n: int):
    return n * 7

def pay(n: int):
    ran(f"pay{n}")
    time.sleep(0.01)
    return "paid"

def pay_if_approved(n: int, ctx):
    with open("approved.log", "a") as log:
        log.write(f"{n}:{ctx.row['version']}\\n")
    return pay(n)

def was_paid(n):
    return os.path.exists("ran.log") and f"pay{n}" in open("ran.log").read().split()

def pay_row(row):
    return pay(int(row["id"]))

def was_row_paid(row):
    return was_paid(row["id"])

def confirm_command(row):
    return was_row_paid(row) and f"{row['id']} and {look(int(row['id']))}"

def through_the_gateway(row, ctx):
    import json, urllib.request

    messages, said = [{"role": "user", "content": row["id"]}], ""
    while not said.strip():
        body = json.dumps({"messages": messages, "tools": []}).encode()
        request = urllib.request.Request(ctx.base_url + "/chat/completions", body, {"api-key": ctx.api_key})
        message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        if message.get("tool_calls"):
            messages += [message, {"role": "tool", "content": str(look(int(row["id"])))}]
        else:
            said = message["content"]
    return said if said == ctx.ask(f"{row['id']} again") else "the answers differ"

def with_own_steps(row, ctx):
    found = ctx.step("look", look, int(row["id"]))
    ctx.step("pay", pay, int(row["id"]), idempotent=False)
    return f"{row['id']} and {found}"
"""


def tasks(server):
    ask = server.task(prompt="{{ id }}")
    look = {"python": "tasks.py:look", "idempotent": True}
    pay = {"python": "tasks.py:pay", "idempotent": False, "confirm": "tasks.py:was_paid"}
    pay_row = {
        "name": "pay",
        "python": "tasks.py:pay_row",
        "idempotent": False,
        "confirm": "tasks.py:was_row_paid",
    }
    return {
        "prompt": ask,
        "agent": ask | {"tools": [look, pay], "stream": True},
        "approval": ask
        | {"tools": [look, pay | {"name": "pay", "python": "tasks.py:pay_if_approved", "approve": "n % 3"}]},
        "steps": {
            "steps": [{"name": "ask", **ask}, pay_row, {"name": "end", **ask, "prompt": "{{ id }} again"}]
        },
        "gateway": {"python": "tasks.py:through_the_gateway", "model": "m", "base_url": server.url},
        # It has no `confirm`, so a row that is cut off in its action ends in doubt.
        "own steps": {"python": "tasks.py:with_own_steps"},
        # It pays late, so one that outlived a kill would pay after `confirm` had said no.
        "command": {
            "command": [
                "sh",
                "-c",
                'sleep 0.03; echo pay$0 >> ran.log; echo "$0 and $(($0 * 7))"',
                "{{ id }}",
            ],
            "idempotent": False,
            "confirm": "tasks.py:confirm_command",
        },
    }


def answer(number):
    return f"{number} and {int(number) * 7}"


class Person:
    """Approves some of the rows that wait, and always denies every tenth."""

    def __init__(self, project, chance):
        self.project, self.chance, self.job = project, chance, JobFolder(project.folder / "batches/job")
        self.approved, self.denied = set(), {str(n) for n in range(ROWS) if n % 3 and not n % 10}

    def decide(self, share):
        """Returns whether any row was waiting."""
        if not (self.job.path / "latest").exists():
            return False
        batch = batchrun.load(state=self.job.path.parent)
        with contextlib.closing(sqlite3.connect(f"{self.job.checkpoint.as_uri()}?mode=ro", uri=True)) as db:
            query = """SELECT key, input ->> 'version' FROM results JOIN batches ON id = batch_id
                WHERE name = ? AND error_type = 'NeedsApproval'"""
            waiting = db.execute(query, (batch.id,)).fetchall()
        chosen = {key: version for key, version in waiting if self.chance.random() < share}
        self.approved |= {f"{key}:{chosen[key]}" for key in chosen.keys() - self.denied}
        # A run may have asked about a row again in the meantime.
        with contextlib.suppress(batchrun.UsageError):
            if keys := chosen.keys() - self.denied:
                batchrun.approve(keys, batch)
            if keys := chosen.keys() & self.denied:
                batchrun.deny(keys, batch, reason="no")
        return bool(waiting)

    @contextlib.contextmanager
    def watching(self, process):
        def watch():
            while process.poll() is None:
                if self.job.is_locked():
                    self.decide(0.3)
                time.sleep(0.05)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            watched = pool.submit(watch)
            yield
            watched.result()

    def check(self):
        log = self.project.folder / "approved.log"
        done = log.read_text().split() if log.exists() else []
        unapproved = [entry for entry in done if int(entry.split(":")[0]) % 3 and entry not in self.approved]
        assert not unapproved, f"an action was done unapproved: {unapproved}"


class Round:
    """One batch, killed again and again until it is done."""

    def __init__(self, folder, server, chance, kind, program=(BATCHRUN,), fork=False):
        self.project, self.server, self.chance, self.kind = Project(folder), server, chance, kind
        self.program, self.fork = program, fork
        self.good, self.answered, self.asked_again, self.phases = {}, Counter(), [], Counter()
        self.ever_good = set()
        # Enough bytes that copying and exporting take a moment.
        self.rows = [{"id": str(number), "text": "x" * 20_000} for number in range(ROWS)]
        self.person = Person(self.project, random.Random(chance.random())) if kind == "approval" else None
        if self.person:
            # Unlike the text, this column is never ignored, so an edit to it always asks again.
            self.rows = [row | {"version": "0"} for row in self.rows]
        self.edited, self.changes, self.ignored, self.latest = set(), 0, [], None
        self.executor = chance.choice(["thread", "thread", "process"])
        self.project.code(CODE)
        self.write_job()
        server.reply = self.reply

    def write_job(self):
        self.project.input(self.rows)
        self.project.job(
            tasks(self.server)[self.kind],
            input={"ignore": self.ignored},
            retry={"attempts": 30, "wait": 0.002, "backoff": "fixed"},
            limits={"concurrency": CONCURRENCY},
            executor=self.executor,
        )

    def change_something(self):
        """None of this is in a prompt, so every reply still fits."""
        self.changes += 1
        match self.chance.choice(["rows", "column", "setting"]):
            case "rows":
                for row in self.chance.sample(self.rows, 5):
                    row["text"] = f"edit {self.changes}"
                    if self.person:
                        row["version"] = str(self.changes)
                    self.edited.add(row["id"])
            case "column":
                self.rows = [row | {f"added {self.changes}": "new"} for row in self.rows]
            case "setting":
                self.ignored = [] if self.ignored else ["text"]
        self.write_job()

    async def reply(self, call):
        number, turn = call.prompt.split()[0], (call.prompt, len(call.results))
        if number in self.ever_good:
            self.asked_again.append(number)
        await asyncio.sleep(self.chance.uniform(0, 0.01))
        mishap = self.chance.random()
        if mishap < 0.02:
            call.request.transport.abort()
        if mishap < 0.06:
            return error(self.chance.choice([500, 502, 503])) if mishap > 0.023 else error(429)
        if mishap < 0.08:
            return " "
        self.answered[turn] += 1
        if "tools" in call.body and len(call.results) < 2:
            return use(("look", "pay")[len(call.results)], n=int(number))
        return f"{number} and {call.results[0]}" if call.results else answer(number)

    def moment(self):
        """A condition to wait for, and how long to wait after it."""
        home, began, activity = self.project.folder / "batches" / "job", time.time(), self.activity()
        enough = activity + self.chance.randint(1, ROWS // 2)

        def is_exporting():
            # Only in a batch's folder, since alerts write a file of their own as a run starts.
            return any(home.glob(f"[0-9]*/.*.{self.process.pid}.tmp"))

        starting = (
            lambda: (home / "lock").exists() and (home / "lock").stat().st_mtime >= began - 0.01,
            0.25,
        )
        working = (lambda: self.activity() >= enough or is_exporting(), 0.02)
        exporting = (is_exporting, 0.01)
        return self.chance.choices([starting, working, exporting], [3, 6, 1 if activity < ROWS else 3])[0]

    def activity(self):
        return self.answered.total() + self.project.ran().total()

    def run_once(self, kills):
        """Returns whether another run is needed."""
        command = [*self.program, "run", "job.yaml", "--quiet"]
        with (
            forked_cli.start(command, self.project.folder, fork=self.fork) as self.process,
            self.person.watching(self.process) if self.person else contextlib.nullcontext(),
        ):
            has_come, delay = self.moment()
            while kills and self.process.poll() is None and not has_come():
                time.sleep(0.001)
            if kills:
                time.sleep(self.chance.uniform(0, delay))
                self.process.kill()
            said = self.process.communicate(timeout=120)[1]
        assert self.process.returncode in (0, 1, -9) and "Traceback" not in said, said
        self.check()
        is_killed = self.process.returncode == -9
        if self.person and (self.person.decide(0.3 if is_killed else 1) or is_killed):
            return True
        # A verdict may have come just as the run ended.
        return is_killed or (len(self.good) < ROWS and bool(self.person))

    def check(self):
        path, found, latest = self.project.folder / "batches/job/checkpoint.db", [], None
        if path.exists():
            with contextlib.closing(sqlite3.connect(path)) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                if db.execute("PRAGMA user_version").fetchone() != (0,):
                    (latest, _) = db.execute("SELECT id, max(used_at) FROM batches").fetchone()
                    query = "SELECT key, status, output ->> '$', error_type FROM results WHERE batch_id = ?"
                    found = db.execute(query, (latest,)).fetchall()
        assert len(found) in (0, ROWS), "half an input is a batch"
        good = {key: output for key, status, output, _ in found if status in ("succeeded", "retried")}
        assert latest != self.latest or self.good.items() <= good.items(), "a good result has regressed"
        assert all(output == answer(key) for key, output in good.items()), "a row has another's answer"
        assert set(self.project.ran().values()) <= {1}, "an action has happened twice"
        repeats = self.answered.total() - len(self.answered)
        assert repeats <= CONCURRENCY * self.phases.total(), "more was repeated than was in flight"
        errors = {kind for key, *_, kind in found if kind and (kind, key in self.edited) != ("Repeat", True)}
        expected = {"own steps": {"InDoubt"}, "approval": {"NeedsApproval"}}.get(self.kind, set())
        assert errors <= expected, f"a row is blamed: {errors}"
        if self.person:
            self.person.check()
        assert not self.asked_again, "a row was asked for after it had a result"
        if self.process.returncode == -9:
            is_done = all(status != "pending" for _, status, *_ in found)
            self.phases[
                "copying"
                if not found
                else "exporting"
                if is_done
                else "working"
                if good != self.good
                else "starting"
            ] += 1
        self.good, self.latest = good, latest
        self.ever_good |= good.keys()

    def check_the_end(self):
        results = read_csv(self.project.folder / "batches/job/latest/results.csv")
        assert [row["id"] for row in results] == list(map(str, range(ROWS)))
        assert all(row["output"] == answer(row["id"]) for row in results if row["_status"] != "failed")
        in_doubt = [row for row in results if row["_error"].startswith("InDoubt")]
        assert len(in_doubt) <= CONCURRENCY * self.phases.total()
        denied = len(self.person.denied) if self.person else 0
        if self.kind not in ("prompt", "gateway"):
            assert len(self.project.ran()) >= ROWS - len(in_doubt) - denied, "an action was lost"
        assert not list(self.project.folder.glob("batches/job/latest/.*.tmp")), "a half-written file is left"


def soak(kills, seed, kinds=KINDS, fork=False):
    """Returns how many kills fell in each phase."""
    chance, phases = random.Random(seed), Counter()
    while phases.total() < kills:
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(ModelServer()) as server:
            batch = Round(Path(folder), server, chance, chance.choice(kinds), fork=fork)
            # A finished batch could be killed in its export for ever.
            while batch.run_once(
                phases.total() + batch.phases.total() < kills and batch.phases["exporting"] < 2
            ):
                if chance.random() < 0.4:
                    batch.change_something()
            batch.check_the_end()
            phases += batch.phases
    return phases


if __name__ == "__main__":
    seed = int(sys.argv[2]) if sys.argv[2:] else random.randrange(10**6)
    print(f"Seed {seed}", flush=True)
    print("Nothing lost. Kills by phase:", dict(soak(int(sys.argv[1]), seed)))
