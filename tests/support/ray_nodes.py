"""Real Ray nodes in a network that has only loopback. As a program, this is one node."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile

import pytest

from batchrun.executors.ray.cluster import LOOPBACK_ONLY, QUIET

ENVIRONMENT = {**QUIET, **LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "for-tests"}
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@contextlib.contextmanager
def only_loopback():
    """For this thread, and every thread and process that it starts."""
    libc = ctypes.CDLL(None)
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
    def __init__(self, name, cpus, head=None):
        """Tasks find the name in $NODE."""
        self.folder = head.folder if head else tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        self._is_head = not head
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(cpus), self.folder, head.address if head else ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT, "NODE": name},
            start_new_session=True,
        )
        self.address = self._process.stdout.readline().strip()
        assert self.address, "the node did not start"

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
        if self._is_head:
            shutil.rmtree(self.folder, ignore_errors=True)


def main(cpus, folder, head):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from batchrun.executors.ray.driver import leave_out_dashboard

    leave_out_dashboard()
    settings = RayParams(
        num_cpus=int(cpus),
        gcs_address=head or None,
        temp_dir=folder,
        include_dashboard=False,
        object_store_memory=100_000_000,
        no_monitor=True,
    )
    print(Node(settings, head=not head, spawn_reaper=False).gcs_address, flush=True)
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
