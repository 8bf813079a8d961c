"""The program that cleans up a node once its supervisor is dead, however that died.

It kills what the workers have left, which the run cannot reach from another machine, and removes the job's
code. The supervisor writes `started MARK` and `ended MARK` to its stdin for each worker.
"""

import os
import shutil
import sys

from ... import marks


def main(mirror: str, *supervisor: str) -> None:
    # Ray kills an actor's own children with it.
    if os.fork():
        return
    running: set[int] = set()
    for event, mark in map(str.split, sys.stdin):
        if event == "started":
            running.add(int(mark))
        else:
            running.discard(int(mark))
    pid, started, session = map(int, supervisor)
    for left in running:
        marks.end_run(left, marks.Process(pid, started, session))
    shutil.rmtree(mirror, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
