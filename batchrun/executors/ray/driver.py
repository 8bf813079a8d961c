"""The program that talks to Ray for the run.

It is a process apart because Ray takes over signals, prints to stdout, and ends a driver that loses its
cluster. None of that may happen to the process that writes the checkpoint.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
import threading
import time

import ray

from ...errors import UsageError
from ..channel import Channel
from .cluster import CLOSING_TIME, DriverSettings, no_cluster
from .nodes import Nodes, last_line
from .relays import Relays


def leave_out_dashboard() -> None:
    """Even with the dashboard and usage statistics off, its process asks cloud metadata addresses where
    it runs. Ray has no switch for that, and needs the process for nothing else.
    """
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise UsageError(
            f"Ray {ray.__version__} cannot be kept to this machine. Start a cluster, and set RAY_ADDRESS."
        )
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]


def _connect(settings: DriverSettings) -> tuple[Nodes, int]:
    try:
        if settings.address:
            ray.init(settings.address, log_to_driver=False)
        else:
            leave_out_dashboard()
            ray.init("local", log_to_driver=False, include_dashboard=False, _temp_dir=settings.scratch)
        nodes = Nodes(settings)
        return nodes, nodes.check()
    except UsageError:
        raise
    except Exception as error:
        raise no_cluster(settings.address, last_line(error)) from None


def _clean_up_and_exit(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    # A local cluster's processes are in this group.
    os.killpg(0, signal.SIGKILL)


def _exit_with_the_run(scratch: str, is_serving: threading.Event) -> None:
    os.read(0, 1)
    if is_serving.is_set():
        # The main thread is ending the workers on the nodes, but may hang.
        time.sleep(CLOSING_TIME / 2)
    _clean_up_and_exit(scratch)


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    settings, is_serving = channel.receive(), threading.Event()
    threading.Thread(target=_exit_with_the_run, args=[settings.scratch, is_serving], daemon=True).start()
    # Tasks print to the run's stderr; Ray's own chatter goes nowhere.
    prints = os.dup(2)
    os.dup2(1, 2)
    try:
        nodes, cpus = _connect(settings)
        listener = socket.create_server(settings.socket_path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        is_serving.set()
        channel.send(cpus)
        asyncio.new_event_loop().run_until_complete(Relays(nodes, prints).serve(listener))
    except UsageError as error:
        channel.send(error)
    finally:
        ray.shutdown()
        _clean_up_and_exit(settings.scratch)


if __name__ == "__main__":
    main()
