"""What a function that returns at once costs under each executor: whole runs, interleaved, median of 3.

Usage: executors.py [WORD ...], where the words pick cases by name. ROUNDS sets the repeats.
It runs in a network that has only loopback, so start it as root or under `unshare -r`.
"""

import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from speed import ROUNDS, Case, measure, python

sys.path.append(str(Path(__file__).parents[1] / "support"))
import ray_nodes

FEW_ROWS = 10


class Setup(NamedTuple):
    rows: int
    executor: str
    variables: tuple = ()
    needs_cluster: bool = False


SETUPS = {
    "thread": Setup(60_000, "thread"),
    "process": Setup(20_000, "process"),
    "ray, local cluster": Setup(20_000, "ray"),
    "ray start, two nodes": Setup(20_000, "ray", needs_cluster=True),
    "ray start, no direct connections": Setup(3_000, "ray", ("BATCHRUN_RAY_DIRECT=0",), needs_cluster=True),
}


@contextlib.contextmanager
def cluster():
    """A head and one more node, which share this machine's cores. Gives the variables that lead to it."""
    cpus = max(os.cpu_count() // 2, 1)
    with contextlib.ExitStack() as stack:
        head = ray_nodes.Node("head", cpus)
        stack.callback(head.kill)
        stack.callback(ray_nodes.Node("other", cpus, head).kill)
        variables = {**ray_nodes.ENVIRONMENT, "RAY_ADDRESS": head.address}
        yield [f"{name}={value}" for name, value in variables.items()]


def seconds(setup, scratch):
    """Of a run of a few rows, and of the whole run."""
    with cluster() if setup.needs_cluster else contextlib.nullcontext([]) as variables:
        run = python("plain", "--set", f"executor={setup.executor}")
        command = ["env", "-u", "RAY_ADDRESS", *variables, *setup.variables, *run]
        return [measure(Case(rows, command), scratch)[0] for rows in (FEW_ROWS, setup.rows)]


def main(*words):
    chosen = {name: setup for name, setup in SETUPS.items() if all(word in name for word in words)}
    with ray_nodes.only_loopback(), tempfile.TemporaryDirectory() as scratch:
        rounds = [{name: seconds(setup, scratch) for name, setup in chosen.items()} for _ in range(ROUNDS)]
    print(f"{'':34}{'rows':>8}{'seconds':>9}{'start and end':>15}{'rows/s without':>16}")
    for name, setup in chosen.items():
        fixed, whole = (statistics.median(found[name][part] for found in rounds) for part in range(2))
        rate = (setup.rows - FEW_ROWS) / (whole - fixed)
        print(f"{name:34}{setup.rows:>8,}{whole:>9.2f}{fixed:>15.2f}{rate:>16,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
