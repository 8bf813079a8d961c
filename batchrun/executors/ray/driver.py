"""The program that talks to Ray. Each connection to it is relayed to a worker of its own on some node.

It is a process apart because Ray takes over signals, prints to stdout, and ends a driver that loses its
cluster. None of that may happen to the process that writes the checkpoint.
"""

import asyncio
import contextlib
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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import __version__
from ...errors import Failure, UsageError
from ..processes import read_frame
from ..worker import Line, framed
from .cluster import CLOSING_TIME, Orders, no_cluster
from .node import NodeKeeper

# Ray takes a while to notice that a node is dead, so one that has just failed goes last for this long.
SHUN_TIME = 60.0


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


def _gist(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return lines[-1].strip().rstrip(".")[:300] if lines else type(error).__name__


def _problem(version: Any) -> str | None:
    """What a keeper's answer says is wrong with its node."""
    try:
        found = ray.get(version)
    except RayError as error:
        return f"cannot start batchrun ({_gist(error)})"
    return None if found == __version__ else f"has batchrun {found}"


class _Nodes:
    """The nodes that have CPUs, and the keeper on each."""

    def __init__(self, orders: Orders) -> None:
        self._keeper_class: Any = ray.remote(NodeKeeper)
        self._keeper_arguments = ray.put(orders.files), orders.current_folder, orders.mark
        self._keepers: dict[str, Any] = {}
        self._workers: Counter[str] = Counter()
        self._failed_at: dict[str, float] = {}

    def living(self) -> list[dict[str, Any]]:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]

    def check(self) -> int:
        """Returns how many CPUs there are."""
        answers = [(node, self._keeper(node["NodeID"]).version.remote()) for node in self.living()]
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

    def _keeper(self, node_id: str) -> Any:
        if node_id not in self._keepers:
            # Ray must repeat nothing: only the job's policy knows what is safe to.
            self._keepers[node_id] = self._keeper_class.options(
                num_cpus=0,
                max_restarts=0,
                max_task_retries=0,
                max_concurrency=100_000,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(*self._keeper_arguments)
        return self._keepers[node_id]

    @contextlib.contextmanager
    def place(self, nodes: list[dict[str, Any]]) -> Iterator[Any]:
        """The keeper with the most room, for as long as one worker lives."""

        def burden(node: dict[str, Any]) -> tuple[bool, float]:
            is_shunned = time.monotonic() - self._failed_at.get(node["NodeID"], -SHUN_TIME) < SHUN_TIME
            return is_shunned, (self._workers[node["NodeID"]] + 1) / node["Resources"]["CPU"]

        node_id = min(nodes, key=burden)["NodeID"]
        keeper = self._keeper(node_id)
        self._workers[node_id] += 1
        try:
            yield keeper
        except RayError:
            self._failed_at[node_id] = time.monotonic()
            if self._keepers.get(node_id) is keeper:
                del self._keepers[node_id]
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
        """A line that closes with a request unanswered tells the run that the node is lost."""
        self._open[asyncio.current_task()] = reader
        try:
            if not (nodes := await asyncio.to_thread(self._nodes.living)):
                refusal = Failure("Fatal", "the Ray cluster has no node with a CPU left. Add one.")
            else:
                with self._nodes.place(nodes) as keeper:
                    number = next(self._numbers)
                    if not (refusal := await keeper.start.remote(number)):
                        return await self._attend(keeper, number, reader, writer)
            await read_frame(reader)
            writer.write(framed(pickle.dumps(refusal)))
        except (RayError, EOFError, ConnectionError):
            pass
        finally:
            writer.close()
            del self._open[asyncio.current_task()]

    async def _attend(
        self, keeper: Any, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async def answer(request: bytes) -> None:
            try:
                writer.write(framed(await keeper.exchange.remote(number, request)))
            except RayError:
                reader.set_exception(EOFError())
                raise

        printing = asyncio.create_task(self._pass_on_prints(keeper, number))
        printing.add_done_callback(lambda _: reader.set_exception(EOFError()))
        answering = None
        # It reads on during a call, because the run ends one by closing the line.
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                answering = asyncio.create_task(answer(await read_frame(reader)))
        ends = filter(None, [keeper.end.remote(number), answering])
        outcomes = await asyncio.gather(*ends, return_exceptions=True)
        writer.close()
        for outcome in [*outcomes, *await asyncio.gather(printing, return_exceptions=True)]:
            if isinstance(outcome, RayError):
                raise outcome

    async def _pass_on_prints(self, keeper: Any, number: int) -> None:
        while chunk := await keeper.prints.remote(number):
            await asyncio.get_running_loop().run_in_executor(self._printer, self._print, chunk)

    def _print(self, chunk: bytes) -> None:
        with contextlib.suppress(OSError):  # a lost terminal is no reason to fail rows
            self._prints.write(chunk)
            self._prints.flush()


def _connect(orders: Orders) -> tuple[_Nodes, int]:
    try:
        if orders.address:
            ray.init(orders.address, log_to_driver=False)
        else:
            leave_out_dashboard()
            ray.init("local", log_to_driver=False, include_dashboard=False, _temp_dir=orders.scratch)
        nodes = _Nodes(orders)
        return nodes, nodes.check()
    except UsageError:
        raise
    except Exception as error:
        raise no_cluster(orders.address, _gist(error)) from None


def _vanish(scratch: str) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    # A local cluster's processes are in this group.
    os.killpg(0, signal.SIGKILL)


def _outlive_no_run(scratch: str, is_serving: threading.Event) -> None:
    os.read(0, 1)
    time.sleep(CLOSING_TIME / 2 * is_serving.is_set())
    _vanish(scratch)


def main() -> None:
    line = Line(socket.socket(fileno=int(sys.argv[1])))
    orders, is_serving = line.receive(), threading.Event()
    threading.Thread(target=_outlive_no_run, args=[orders.scratch, is_serving], daemon=True).start()
    # Tasks print to the run's stderr; Ray's own chatter goes nowhere.
    prints = os.dup(2)
    os.dup2(1, 2)
    try:
        nodes, cpus = _connect(orders)
        listener = socket.create_server(orders.socket_path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        is_serving.set()
        line.send(cpus)
        asyncio.new_event_loop().run_until_complete(_Relays(nodes, prints).serve(listener))
    except UsageError as error:
        line.send(error)
    finally:
        ray.shutdown()
        _vanish(orders.scratch)


if __name__ == "__main__":
    main()
