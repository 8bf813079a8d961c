"""A user's folder, and the installed command run inside it."""

import csv
import json
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import forked_cli

BATCHRUN = str(Path(sys.executable).with_name("batchrun"))
QUICK = {"wait": 0}
# Every task file can count its executions, in a way that survives a kill.
PRELUDE = """\
import asyncio, os, signal, sys, time
import batchrun

def ran(name):
    with open({log!r}, "a") as log:
        log.write(f"{{name}}\\n")

def hold(name="go"):
    while not os.path.exists(os.path.join({folder!r}, name)):
        time.sleep(0.01)
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


def rows(count, start=0):
    return [{"id": str(number), "text": f"row {number}"} for number in range(start, start + count)]


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def nonzero(counts):
    return {status: count for status, count in counts.items() if count and status != "total"}


class Project:
    def __init__(self, folder):
        self.folder = folder
        # Slow imports that its forked runs would otherwise each make.
        self.preload = ()
        self._started = []

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def input(self, records, name="in.csv"):
        with open(self.folder / name, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)

    def code(self, source):
        prelude = PRELUDE.format(log=str(self.folder / "ran.log"), folder=str(self.folder))
        self.write("tasks.py", prelude + textwrap.dedent(source))

    def job(self, task=None, *, input=None, **settings):
        if not {"prompt", "embed", "command", "steps", "count_words"} & set(task or ()):
            task = {"python": "tasks.py:task", **(task or {})}
        self.write(
            "job.yaml",
            json.dumps({"input": {"path": "in.csv", "key": "id", **(input or {})}, "task": task, **settings}),
        )

    def ran(self):
        log = self.folder / "ran.log"
        return Counter(log.read_text().split() if log.exists() else ())

    def _start(self, arguments, **options):
        options = {"cwd": self.folder, "preload": self.preload, **options}
        return forked_cli.start([BATCHRUN, *map(str, arguments)], **options)

    def cli(self, *arguments, code=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self._start(arguments, **options) as process:
            try:
                printed = process.communicate(input, timeout=100)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(process.args, process.returncode, *printed)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def run(self, *arguments, **options):
        return self.json("run", "job.yaml", *arguments, **options)

    def start(self, *arguments, **options):
        self._started.append(self._start([*(arguments or ("run", "job.yaml")), "--json"], **options))
        return self._started[-1]

    def kill_when(self, condition, *arguments):
        process = self.start(*arguments)
        wait_until(lambda: condition() or process.poll() is not None)
        process.kill()
        assert process.wait() == -9, process.stderr.read()

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stderr.close()
