"""Requests that rows share. Each takes one permit, so the endpoint paces and counts requests, not rows.

A request that fails in a way that one row could cause is split in two, until that row is alone. The rows
hear nothing of that. Any other failure goes to each of its rows, which then follow their own rules.
"""

import asyncio
import copy
import itertools
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import Failure
from ..limits.control import Control, Waiter
from ..limits.endpoint import Endpoint
from ..limits.pacer import Permit

if TYPE_CHECKING:
    from ..models.prices import Usage
    from ..models.wire import Reply

# How long a request with room to spare waits for more rows, in seconds.
LINGER = 0.01


class Terms(NamedTuple):
    """How a row would ask `Endpoint.permit`. Rows share a request only if they ask alike."""

    is_evidence: bool
    waits_out_outage: bool
    failed_at: Mapping[int, float]


class Share(NamedTuple):
    """What a row gets of a request that has ended. The permit is not the row's to give back."""

    permit: Permit
    # Its part of the reply, or a Failure.
    result: Any
    ended: float
    was_probe: bool
    # It has failed by itself, in a way that would have other rows split off from it.
    is_suspect: bool


class Sharer(Protocol):
    """A row that has a text in a request. The first of them speaks for the request as a whole."""

    def charge(self, usage: Usage) -> None: ...

    def may_be_one_rows_fault(self, failure: Failure) -> bool: ...

    def count_request(self, reply: Reply | None, failure: Failure | None) -> None: ...

    def release(self, permit: Permit, reply: Reply | None, failure: Failure | None) -> None: ...


class _Entry(NamedTuple):
    sharer: Sharer
    text: str
    size: int
    share: asyncio.Future[Share]


@dataclass(eq=False)
class _Request:
    terms: Terms
    entries: list[_Entry] = field(default_factory=list)
    # In bytes.
    size: int = 0
    takes_more: bool = True

    def halves(self) -> list[_Request]:
        middle = math.ceil(len(self.entries) / 2)
        parts = self.entries[:middle], self.entries[middle:]
        return [_Request(self.terms, part, sum(entry.size for entry in part), False) for part in parts]


class Packer:
    def __init__(
        self,
        ask: Callable[[list[str], int], Awaitable[Reply]],
        parts_of: Callable[[Reply, int], list[Any]],
        most_rows: int,
        most_bytes: float,
        timeout: float,
    ) -> None:
        """`ask` sends texts to a member of the model. `parts_of` gives a result for each of so many texts."""
        self._ask, self._parts_of, self._timeout = ask, parts_of, timeout
        self.most_rows, self.most_bytes = most_rows, most_bytes
        # The rows and bytes of a request that the server took, where it had refused one twice as large.
        # It does not say which of the two it limits, so a request ends once it would pass both.
        self._taken_rows = self._taken_bytes = math.inf
        self._filling: dict[Hashable, _Request] = {}
        self._tasks: set[asyncio.Task[bool]] = set()
        # The rows whose request has no permit yet, and those whose request has not been answered.
        self.rows_in_line = self.rows_in_flight = 0

    def join(
        self, sharer: Sharer, text: str, terms: Terms, endpoint: Endpoint, control: Control, *, alone: bool
    ) -> asyncio.Future[Share]:
        """The future raises EndpointDown and RunStopped, as waiting for a permit does."""
        entry = _Entry(sharer, text, len(text.encode()), control.loop.create_future())
        kind = terms.is_evidence, terms.waits_out_outage, frozenset(terms.failed_at)
        request = None if alone else self._filling.get(kind)
        if not (request and self._has_room(request, entry.size)):
            request = _Request(terms)
            if not alone:
                self._filling[kind] = request
            self._start(request, endpoint, control)
        request.entries.append(entry)
        request.size += entry.size
        self.rows_in_line += 1
        return entry.share

    def _has_room(self, request: _Request, size: int) -> bool:
        rows, size = len(request.entries) + 1, request.size + size
        if not request.takes_more or rows > self.most_rows or size > self.most_bytes:
            return False
        return rows <= self._taken_rows or size <= self._taken_bytes

    def _start(self, request: _Request, endpoint: Endpoint, control: Control) -> asyncio.Task[bool]:
        self._tasks.add(task := control.loop.create_task(self._see_through(request, endpoint, control)))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _see_through(self, request: _Request, endpoint: Endpoint, control: Control) -> bool:
        """Returns whether the server took the request whole."""
        try:
            try:
                if request in self._filling.values() and self._has_room(request, 0):
                    await asyncio.sleep(LINGER)
                permit = await endpoint.permit(Waiter(control), **request.terms._asdict())
            finally:
                request.takes_more = False
                self.rows_in_line -= len(request.entries)
                control.wake()
            return await self._send(request, permit, endpoint, control)
        except Exception as error:
            for entry in request.entries:
                if not entry.share.done():
                    entry.share.set_exception(error.with_traceback(None))
            return False
        finally:
            request.entries = []

    async def _send(self, request: _Request, permit: Permit, endpoint: Endpoint, control: Control) -> bool:
        entries, speaker = request.entries, request.entries[0].sharer
        reply, results = await self._exchange([entry.text for entry in entries], permit)
        failure = results if isinstance(results, Failure) else None
        speaker.count_request(reply, failure)
        if reply and reply.usage:
            _charge_by_size(request, reply.usage)
        is_suspect = failure is not None and speaker.may_be_one_rows_fault(failure)
        share = Share(permit, None, control.now(), permit is endpoint.probe, is_suspect)
        if not isinstance(results, Failure):
            _hand_out(entries, share, results)
            # The rows put their results in the journal first, so that the slot is reused only after that.
            await asyncio.sleep(0)
            speaker.release(permit, reply, None)
            return True
        speaker.release(permit, reply, results)
        if is_suspect and len(entries) > 1:
            await self._split(request, results, endpoint, control)
        else:
            _hand_out(entries, share, [copy.copy(results) for _ in entries])
        return False

    async def _exchange(self, texts: list[str], permit: Permit) -> tuple[Reply | None, list[Any] | Failure]:
        reply = None
        self.rows_in_flight += len(texts)
        try:
            async with asyncio.timeout(self._timeout):
                reply = await self._ask(texts, permit.member)
            return reply, self._parts_of(reply, len(texts))
        except Failure as failure:
            return reply, failure.with_traceback(None)
        except TimeoutError:
            return None, Failure("Timeout", f"no result within {self._timeout:g}s", uncertain=True)
        finally:
            self.rows_in_flight -= len(texts)

    async def _split(self, request: _Request, failure: Failure, endpoint: Endpoint, control: Control) -> None:
        halves, request.entries = request.halves(), []
        rows, size = len(halves[0].entries), max(half.size for half in halves)
        self.rows_in_line += sum(len(half.entries) for half in halves)
        were_taken = await asyncio.gather(*(self._start(half, endpoint, control) for half in halves))
        if all(were_taken) and failure.type in ("BadRequest", "TooLong"):
            # No row was at fault, so it was the request's size.
            self._taken_rows, self._taken_bytes = min(self._taken_rows, rows), min(self._taken_bytes, size)

    async def close(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _hand_out(entries: list[_Entry], share: Share, results: list[Any]) -> None:
    for entry, result in zip(entries, results, strict=True):
        if not entry.share.done():
            entry.share.set_result(Share(share.permit, result, *share[2:]))


def _charge_by_size(request: _Request, usage: Usage) -> None:
    """The server counts only the whole. The rows' tokens add up to just that."""
    charged = 0
    for entry, so_far in zip(
        request.entries, itertools.accumulate(entry.size for entry in request.entries), strict=True
    ):
        tokens = round(usage.input * so_far / request.size) - charged
        cost = None if usage.cost is None else usage.cost * entry.size / request.size
        entry.sharer.charge(type(usage)(tokens, cost=cost))
        charged += tokens
