"""Real Ray nodes in a network that has only loopback. As a program, this is one node."""

import contextlib
import ctypes
import fcntl
import importlib.util
import itertools
import logging
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import traceback

import pytest

from batchrun.executors.ray.cluster import LOOPBACK_ONLY, QUIET

ENVIRONMENT = {**QUIET, **LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "for-tests"}
# A node that is gone refuses its health check at once, while a busy one still has ten seconds for each.
QUICK = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
    "RAY_enable_worker_prestart": "0",
}
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@contextlib.contextmanager
def only_loopback():
    """For this thread, and every thread and process that it starts."""
    libc = ctypes.CDLL(None)
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed, as it has no build for this Python")
    if sys.platform != "linux":
        pytest.skip("Ray is tested in a network namespace, which needs Linux")
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("Ray is tested in a network namespace: run `unshare -r make test`")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            libc.setns(before.fileno(), CLONE_NEWNET)


class Node:
    """One that `ray start` has made, with its own loopback address. Tasks find the name in $NODE."""

    _numbers = itertools.count(2)

    def __init__(self, name, cpus, head=None):
        number = next(self._numbers)
        self.folder = head.folder if head else tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        self.address, self._is_head = f"127.0.0.{number}:6379", not head
        options = [
            f"--node-ip-address=127.0.0.{number}",
            f"--num-cpus={cpus}",
            "--object-store-memory=100000000",
            # The nodes share one network, and so its ports.
            f"--min-worker-port={10_000 + 200 * number}",
            f"--max-worker-port={10_199 + 200 * number}",
            "--dashboard-agent-listen-port=0",
        ]
        if head:
            options += [f"--address={head.address}"]
        else:
            options += ["--head", f"--temp-dir={self.folder}", "--include-dashboard=false", "--no-monitor"]
        self._process = subprocess.Popen(
            [sys.executable, __file__, *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT, **QUICK, "NODE": name},
            start_new_session=True,
        )
        assert self._process.stdout.readline(), "the node did not start"

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
        if self._is_head:
            shutil.rmtree(self.folder, ignore_errors=True)


def main(*options):
    """Run `ray start`, and end the node when stdin closes, which it does however the tests end."""
    from ray._private import ray_constants, services
    from ray.scripts.scripts import start

    from batchrun.executors.ray.driver import leave_out_dashboard

    leave_out_dashboard()
    # Under LOOPBACK_ONLY the command refuses to join a cluster. Without, it looks for a route to the outside.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_: "127.0.0.1"
    to_tests = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable(logging.WARNING)
    try:
        start(options, standalone_mode=False)
        os.write(to_tests, b"started\n")
        sys.stdin.read()
    except BaseException:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
