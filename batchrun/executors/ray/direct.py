"""A plain TCP connection for one worker's messages, which costs a small part of what a call through Ray does.

Messages are pickles, so each end first proves itself with a password that has come through Ray.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ..channel import framed, read_frame

SWITCH_VARIABLE = "BATCHRUN_RAY_DIRECT"
# A firewall may drop the attempt without a word.
CONNECTING_TIME = 3.0
# A router may forget a connection that is silent during a long call, so it is probed after this many seconds.
KEEPALIVE_TIME = 60
_PASSWORD_SIZE = 32
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Address(NamedTuple):
    host: str
    port: int
    client_password: bytes
    server_password: bytes


def is_allowed(ray_address: str | None) -> bool:
    """Not where Ray encrypts its own traffic, nor from a Ray client, which is outside the nodes' network."""
    uses_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    is_client = (ray_address or "").startswith("ray://")
    return not (uses_tls or is_client or os.environ.get(SWITCH_VARIABLE) == "0")


async def listen(
    host: str, exchange: Callable[[int, bytes], Awaitable[bytes]]
) -> tuple[asyncio.Server, Address]:
    """`exchange` gets a worker's number and a message, and gives the reply."""
    client_password, server_password = (secrets.token_bytes(_PASSWORD_SIZE) for _ in range(2))

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            async with asyncio.timeout(CONNECTING_TIME):
                await _expect(client_password, reader)
            writer.write(server_password)
            number = int(await read_frame(reader))
            while True:
                writer.write(framed(await exchange(number, await read_frame(reader))))

    server = await asyncio.start_server(serve, host, 0, backlog=socket.SOMAXCONN)
    return server, Address(host, server.sockets[0].getsockname()[1], client_password, server_password)


async def connect(address: Address, number: int) -> Streams:
    """To the worker with that number. Raises OSError or EOFError."""
    with contextlib.ExitStack() as on_failure:
        async with asyncio.timeout(CONNECTING_TIME):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            on_failure.callback(writer.close)
            writer.write(address.client_password)
            await _expect(address.server_password, reader)
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_TIME)
        writer.write(framed(b"%d" % number))
        on_failure.pop_all()
    return reader, writer


async def _expect(password: bytes, reader: asyncio.StreamReader) -> None:
    if not secrets.compare_digest(await reader.readexactly(_PASSWORD_SIZE), password):
        raise PermissionError("the other end does not know the password")
