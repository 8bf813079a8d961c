"""`executor: ray`, worker processes on a Ray cluster's nodes. The run itself never imports Ray."""

import asyncio
import contextlib
import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import Failure, UsageError
from ...job.code import module_of
from ...job.setting_types import Code
from .. import children
from ..channel import Channel
from ..processes import ProcessExecutor, Worker, describe_death, kill_group, start_module
from .code_files import pack

OPENING_TIME = 60.0
CONNECTING_TIME = 10.0
CLOSING_TIME = 8.0
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the whole current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Despite its name, on any system: listen on loopback, and ask no outside address for a route.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class DriverSettings(NamedTuple):
    # None for a local cluster, which needs no `files` either.
    address: str | None
    files: dict[str, bytes] | None
    current_folder: str
    # A temporary folder that is removed with the driver.
    scratch: str
    # The run's, for its workers to carry.
    mark: int

    @property
    def socket_path(self) -> str:
        return os.path.join(self.scratch, "workers")


class _RayWorker(Worker):
    def interrupt(self) -> asyncio.Future[None] | None:
        """Close this end. The driver closes its end once the worker is dead."""
        loop = asyncio.get_running_loop()
        dead: asyncio.Future[None] = loop.create_future()

        def listen() -> None:
            with contextlib.suppress(OSError):
                if connection.recv(1 << 16):  # a reply that came too late
                    return
            loop.remove_reader(connection)
            connection.close()
            dead.set_result(None)

        try:
            self._socket.shutdown(socket.SHUT_WR)
            connection = self._socket.dup()
        except OSError:  # it has closed already
            return None
        finally:
            self.end()
        loop.add_reader(connection, listen)
        return dead

    def _cause_of_death(self) -> Failure:
        return Failure("Connection", "the Ray node that ran it was lost", uncertain=True)


class RayExecutor(ProcessExecutor):
    is_remote = is_slow_to_open = True

    @contextlib.contextmanager
    def opened(self, folder: Path, codes: Sequence[Code]) -> Iterator[None]:
        if not importlib.util.find_spec("ray"):
            raise UsageError(
                "executor: ray needs Ray. Install batchrun with its `ray` extra, or use `executor: process`."
            )
        address, files = os.environ.get("RAY_ADDRESS"), None
        if address and address != "local":
            _check_reachable(address)
            files = pack(folder, filter(None, (module_of(code, folder) for code in codes)))
        else:
            address = None
        # Ray keeps sockets deep inside it, and a socket's path must be short.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp"
        scratch = tempfile.mkdtemp(prefix="batchrun-", dir=parent)
        settings = DriverSettings(address, files, os.getcwd(), scratch, children.current().mark)
        ours, theirs = socket.socketpair()
        with ours, _driver(settings, theirs) as driver:
            self.concurrency = _count_cpus(settings, ours, driver)
            self._socket_path = settings.socket_path
            yield

    def new_worker(self) -> Worker:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self._socket_path)
        except ConnectionError, FileNotFoundError:
            connection.close()
            raise Failure("Fatal", "the Ray cluster is gone. Start it again.") from None
        return _RayWorker(connection)


def _count_cpus(settings: DriverSettings, connection: socket.socket, driver: subprocess.Popen[bytes]) -> int:
    """Have the driver join the cluster, and wait for its answer."""
    channel = Channel(connection)
    connection.settimeout(OPENING_TIME)
    try:
        channel.send(settings)
        reply: int | UsageError | None = channel.receive()
    except TimeoutError:
        raise no_cluster(settings.address, f"no answer within {OPENING_TIME:g}s") from None
    except ConnectionError:
        reply = None
    if reply is None:
        raise no_cluster(settings.address, f"Ray's driver {describe_death(driver.wait())}")
    if isinstance(reply, UsageError):
        raise reply
    return reply


def no_cluster(address: str | None, why: str) -> UsageError:
    if not address:
        return UsageError(f"A local Ray cluster cannot start: {why}. Use `executor: process` instead.")
    return UsageError(
        f"The Ray cluster at RAY_ADDRESS={address} cannot be reached: {why}. Run batchrun on one of its "
        "nodes with the head's host:port, or unset RAY_ADDRESS for a local cluster."
    )


def _check_reachable(address: str) -> None:
    """Ray would try a dead address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536) or "/" in host:
        raise no_cluster(address, "that is no host:port")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECTING_TIME).close()
    except (OSError, UnicodeError) as error:
        raise no_cluster(address, str(getattr(error, "strerror", None) or error)) from None


@contextlib.contextmanager
def _driver(settings: DriverSettings, connection: socket.socket) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**os.environ, **QUIET}
    if not settings.address:
        # With no token, any user of this machine could run code on the cluster.
        environment |= {**LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Not in the user's folder, which Ray would put first on its workers' import path. It is apart from
    # the run's processes because it must outlive a kill for a moment, to end the workers on other nodes.
    driver = start_module(
        "ray.driver",
        connection,
        children.start_apart,
        env=environment,
        cwd=settings.scratch,
        stdout=subprocess.DEVNULL,
    )
    try:
        yield driver
    finally:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.communicate(timeout=CLOSING_TIME)
        finally:
            kill_group(driver.pid)
            driver.wait()
            shutil.rmtree(settings.scratch, ignore_errors=True)
