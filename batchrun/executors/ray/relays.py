"""In the driver, each connection from the run is relayed to a worker of its own on some node."""

import asyncio
import contextlib
import functools
import itertools
import os
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.exceptions import RayError

from ...errors import Failure
from ..channel import framed, read_frame
from . import direct
from .cluster import CLOSING_TIME
from .nodes import Node, Nodes

# How long the reply that names a dead worker's cause of death is waited for.
LAST_REPLY_TIME = 10.0


class Relays:
    def __init__(self, nodes: Nodes, prints: int) -> None:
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
        except RayError, EOFError, ConnectionError:
            pass
        finally:
            writer.close()
            del self._open[asyncio.current_task()]

    async def _serve_worker(
        self, node: Node, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Pass messages on until the run closes the connection or the worker is lost, and then kill that."""

        async def answer(request: bytes) -> None:
            try:
                if reply := await exchange(request):
                    writer.write(framed(reply))
            except RayError, EOFError, OSError:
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
    async def _connected(self, node: Node, number: int) -> AsyncIterator[Callable[[bytes], Awaitable[bytes]]]:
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

    async def _connect_directly(self, node: Node, number: int) -> direct.Streams | None:
        if node.direct_address is None:
            return None
        if address := await node.direct_address:
            with contextlib.suppress(EOFError, OSError):
                return await direct.connect(address, number)
        # This raises if the node is lost, which is no firewall's doing.
        await node.supervisor.version.remote()
        if node.direct_address is not None:
            node.direct_address = None
            note = f"The Ray node {node.host} takes no direct connection, so calls to it are slower.\n"
            self._printer.submit(self._print, note.encode())
        return None

    async def _pass_on_prints(self, node: Node, number: int) -> None:
        while chunk := await node.supervisor.prints.remote(number):
            await asyncio.get_running_loop().run_in_executor(self._printer, self._print, chunk)

    def _print(self, chunk: bytes) -> None:
        with contextlib.suppress(OSError):  # a lost terminal is no reason to fail rows
            self._prints.write(chunk)
            self._prints.flush()
