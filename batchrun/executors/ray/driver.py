"""The program that talks to Ray. Each connection to it is relayed to a worker of its own on some node.

It is a process apart because Ray takes over signals, prints to stdout, and ends a driver that loses its
cluster. None of that may happen to the process that writes the checkpoint.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import __version__
from ...errors import Failure, UsageError
from ..channel import Channel, framed, read_frame
from . import direct
from .cluster import CLOSING_TIME, DriverSettings, no_cluster
from .node import Supervisor

# Ray takes a while to notice that a node is dead, so one that has just failed goes last for this long.
AVOIDING_TIME = 60.0
# How long the reply that names a dead worker's cause of death is waited for.
LAST_REPLY_TIME = 10.0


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


def _last_line(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return lines[-1].strip().rstrip(".")[:300] if lines else type(error).__name__


def _problem(version: Any) -> str | None:
    """What a supervisor's answer says is wrong with its node."""
    try:
        found = ray.get(version)
    except RayError as error:
        return f"cannot start batchrun ({_last_line(error)})"
    return None if found == __version__ else f"has batchrun {found}"


@dataclass
class _Node:
    host: str
    # Ray's handle to the node's Supervisor.
    supervisor: Any
    # Ray's future of where that listens. None if messages go through Ray.
    direct_address: Any = None


class _Nodes:
    """The nodes that have CPUs, and the supervisor on each."""

    def __init__(self, settings: DriverSettings) -> None:
        self._supervisor_class: Any = ray.remote(Supervisor)
        self._supervisor_arguments = ray.put(settings.files), settings.current_folder, settings.mark
        self._may_connect_directly = direct.is_allowed(settings.address)
        # These three are by node id.
        self._in_use: dict[str, _Node] = {}
        self._workers: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}

    def living(self) -> list[dict[str, Any]]:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]

    def check(self) -> int:
        """Returns how many CPUs there are."""
        answers = [(node, self._use(node).supervisor.version.remote()) for node in self.living()]
        problems = {node["NodeID"]: _problem(answer) for node, answer in answers}
        # Asked again, because a node that had just died was still listed.
        if not (nodes := self.living()):
            raise UsageError("The Ray cluster has no node with a CPU. Add one, then run again.")
        for node in nodes:
            if problem := problems.get(node["NodeID"]):
                raise UsageError(
                    f"The Ray node {node['NodeManagerAddress']} {problem}. "
                    f"Install batchrun {__version__} beside Ray on every node."
                )
        return max(1, int(sum(node["Resources"]["CPU"] for node in nodes)))

    def _use(self, listed: dict[str, Any]) -> _Node:
        """`listed` is one of `living()`. Its supervisor is started unless it has one."""
        node_id = listed["NodeID"]
        if node_id not in self._in_use:
            # Ray must repeat nothing: only the job's policy knows what is safe to.
            supervisor = self._supervisor_class.options(
                num_cpus=0,
                max_restarts=0,
                max_task_retries=0,
                max_concurrency=100_000,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(*self._supervisor_arguments)
            node = self._in_use[node_id] = _Node(listed["NodeManagerAddress"], supervisor)
            if self._may_connect_directly:
                node.direct_address = supervisor.listen.remote(node.host)
        return self._in_use[node_id]

    @contextlib.contextmanager
    def place(self, nodes: list[dict[str, Any]]) -> Iterator[_Node]:
        """The node with the most room, for as long as one worker lives."""

        def load(node: dict[str, Any]) -> tuple[bool, float]:
            has_just_failed = (
                time.monotonic() - self._failed_at.get(node["NodeID"], -AVOIDING_TIME) < AVOIDING_TIME
            )
            return has_just_failed, (self._workers[node["NodeID"]] + 1) / node["Resources"]["CPU"]

        listed = min(nodes, key=load)
        node_id, node = listed["NodeID"], self._use(listed)
        self._workers[node_id] += 1
        try:
            yield node
        except RayError:
            self._failed_at[node_id] = time.monotonic()
            if self._in_use.get(node_id) is node:
                del self._in_use[node_id]
            raise
        finally:
            self._workers[node_id] -= 1


class _Relays:
    def __init__(self, nodes: _Nodes, prints: int) -> None:
        self._nodes, self._prints = nodes, open(prints, "wb")  # noqa: SIM115
        # A thread of its own, so that a stderr that nobody reads holds up only those who print.
        self._printer = ThreadPoolExecutor(1)
        self._numbers = itertools.count()
        self._open: dict[asyncio.Task[Any] | None, asyncio.StreamReader] = {}

    async def serve(self, listener: socket.socket) -> None:
        """Until the run closes this process's stdin."""
        server = await asyncio.start_unix_server(self._relay, sock=listener, backlog=socket.SOMAXCONN)
        await asyncio.to_thread(os.read, 0, 1)
        server.close()
        for reader in self._open.values():
            reader.set_exception(EOFError())
        if tasks := list(filter(None, self._open)):
            await asyncio.wait(tasks, timeout=CLOSING_TIME / 4)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A connection that closes with a request unanswered tells the run that the node is lost."""
        self._open[asyncio.current_task()] = reader
        try:
            if not (nodes := await asyncio.to_thread(self._nodes.living)):
                refusal = Failure("Fatal", "the Ray cluster has no node with a CPU left. Add one.")
            else:
                with self._nodes.place(nodes) as node:
                    number = next(self._numbers)
                    if not (refusal := await node.supervisor.start.remote(number)):
                        return await self._serve_worker(node, number, reader, writer)
            await read_frame(reader)
            writer.write(framed(pickle.dumps(refusal)))
        except (RayError, EOFError, ConnectionError):
            pass
        finally:
            writer.close()
            del self._open[asyncio.current_task()]

    async def _serve_worker(
        self, node: _Node, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Pass messages on until the run closes the connection or the worker is lost, and then kill that."""

        async def answer(request: bytes) -> None:
            try:
                if reply := await exchange(request):
                    writer.write(framed(reply))
            except (RayError, EOFError, OSError):
                reader.set_exception(EOFError())

        async with self._connected(node, number) as exchange:
            printing = asyncio.create_task(self._pass_on_prints(node, number))
            printing.add_done_callback(lambda _: reader.set_exception(EOFError()))
            answering = None
            # It reads on during a call, because the run ends one by closing the connection.
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    answering = asyncio.create_task(answer(await read_frame(reader)))
            await node.supervisor.end.remote(number)
            # If the worker died by itself, the last reply says how.
            if answering:
                await asyncio.wait([answering], timeout=LAST_REPLY_TIME)
        writer.close()
        await printing

    @contextlib.asynccontextmanager
    async def _connected(
        self, node: _Node, number: int
    ) -> AsyncIterator[Callable[[bytes], Awaitable[bytes]]]:
        """Gives a function that sends the worker a message and returns its reply."""
        if not (streams := await self._connect_directly(node, number)):
            yield functools.partial(node.supervisor.exchange.remote, number)
            return
        reader, writer = streams

        async def exchange(message: bytes) -> bytes:
            writer.write(framed(message))
            return await read_frame(reader)

        try:
            yield exchange
        finally:
            writer.transport.abort()

    async def _connect_directly(self, node: _Node, number: int) -> direct.Streams | None:
        if node.direct_address is None:
            return None
        if address := await node.direct_address:
            with contextlib.suppress(EOFError, OSError):
                return await direct.connect(address, number)
        # This raises if the node is lost, which is no firewall's doing.
        await node.supervisor.version.remote()
        if node.direct_address is not None:
            node.direct_address = None
            note = (
                f"The Ray node {node.host} takes no direct connection, so its calls go through Ray, slowly.\n"
            )
            self._printer.submit(self._print, note.encode())
        return None

    async def _pass_on_prints(self, node: _Node, number: int) -> None:
        while chunk := await node.supervisor.prints.remote(number):
            await asyncio.get_running_loop().run_in_executor(self._printer, self._print, chunk)

    def _print(self, chunk: bytes) -> None:
        with contextlib.suppress(OSError):  # a lost terminal is no reason to fail rows
            self._prints.write(chunk)
            self._prints.flush()


def _connect(settings: DriverSettings) -> tuple[_Nodes, int]:
    try:
        if settings.address:
            ray.init(settings.address, log_to_driver=False)
        else:
            leave_out_dashboard()
            ray.init("local", log_to_driver=False, include_dashboard=False, _temp_dir=settings.scratch)
        nodes = _Nodes(settings)
        return nodes, nodes.check()
    except UsageError:
        raise
    except Exception as error:
        raise no_cluster(settings.address, _last_line(error)) from None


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
        asyncio.new_event_loop().run_until_complete(_Relays(nodes, prints).serve(listener))
    except UsageError as error:
        channel.send(error)
    finally:
        ray.shutdown()
        _clean_up_and_exit(settings.scratch)


if __name__ == "__main__":
    main()
