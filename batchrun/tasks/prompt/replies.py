"""Model calls, known by their request: which stored reply is a row's to use again."""

import asyncio
import contextlib
import hashlib
from collections import deque
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import jsontext
from ...checkpoint.calls import Asker, CallStore, StoredCall
from ...errors import Failure
from ...job.step_outputs import fresh_row

if TYPE_CHECKING:
    from .task import Dialogue, PromptTask


class Question(NamedTuple):
    """All that makes a request, besides the row."""

    task: PromptTask
    steps: dict[str, Any] | None = None
    dialogue: Dialogue | None = None
    sample: int = 1


class Lookup(NamedTuple):
    # None if the row cannot fill in the prompt.
    request: bytes | None = None
    stored: StoredCall | None = None


def request_digest(scope: str, task: PromptTask, body: dict[str, Any], sample: int = 1) -> bytes:
    """`scope` is the name from --batch. The provider counts, as two of them may call their models alike.

    Each sample after the first is a request of its own, so that no reply can stand in for two samples.
    """
    request = (scope, task.model.deployment.provider_name, body)
    text = jsontext.canonical(request if sample == 1 else (*request, sample))
    return hashlib.blake2b(text, digest_size=16).digest()


def request_of(scope: str, question: Question, row_json: str) -> bytes | None:
    try:
        body, _ = question.task.request(
            fresh_row(row_json, question.steps), question.steps, *question.dialogue or ()
        )
    except Failure:
        return None
    return request_digest(scope, question.task, body, question.sample)


class StoredReplies:
    def __init__(self, store: CallStore, scope: str, *, dedupe: bool) -> None:
        self._store, self.scope, self.dedupes = store, scope, dedupe
        # True spares a first run all looking. With `dedupe`, the run may find its own replies.
        self.is_empty = store.is_empty and not dedupe
        # With `dedupe`, the requests that some row is asking now. Each future is done once that has ended.
        self.in_flight: dict[bytes | None, asyncio.Future[None]] = {}
        # With `dedupe`, the ids of replies that no longer pass, so that their request is asked afresh once.
        self.rejected: set[int] = set()
        # For a request that many rows make, the replies that have not been considered yet.
        self._candidates: dict[bytes, deque[tuple[int, str]]] = {}

    def look_up(self, question: Question, asker: Asker, row_json: str, done: Container[str] = ()) -> Lookup:
        """`done` names the row's finished steps, whose replies are theirs and not this step's."""
        if not (request := request_of(self.scope, question, row_json)):
            return Lookup()
        return Lookup(
            request, self.own_reply(request, asker, done) or self._another_reply(request, question, asker)
        )

    def own_reply(self, request: bytes, asker: Asker, done: Container[str] = ()) -> StoredCall | None:
        """That of the same step, or else of one that may have had another name."""
        own = [call for call in self._store.of_row(request, asker.key) if call.id not in self.rejected]
        usable = [call for call in own if call.step == asker.step] or [c for c in own if c.step not in done]
        return next(iter(usable), None)

    def has_reply(self, request: bytes, asker: Asker) -> bool:
        """Whether one is sure to be this row's. Unlike `look_up`, this takes none from another row."""
        if self.is_empty:
            return False
        return bool(self.own_reply(request, asker) or (self.dedupes and self._store.of_any_row(request)))

    def reply_of_step(self, request: bytes, asker: Asker) -> StoredCall | None:
        """Only that of the very same step, from this run too."""
        return next(
            (call for call in self._store.of_row(request, asker.key) if call.step == asker.step), None
        )

    def _another_reply(self, request: bytes, question: Question, asker: Asker) -> StoredCall | None:
        if self.dedupes:
            newest = self._store.of_any_row(request)
            return newest if newest and newest.id not in self.rejected else None
        if (candidates := self._candidates.get(request)) is None:
            candidates = deque(self._store.owners(request))
            if len(candidates) > 1:
                self._candidates[request] = candidates
        while candidates:
            call_id, key = candidates.popleft()
            # Equal requests are separate calls, so a reply stays with a row that still makes its request.
            owner = self._store.row_with_key(key)
            is_free = not owner or request_of(self.scope, question, owner) != request
            if is_free and (stored := self._store.take(call_id, asker.key)):
                return stored
        return None

    @contextlib.contextmanager
    def asking(self, request: bytes) -> Iterator[None]:
        """Rows with the same request wait until this ends."""
        ended = self.in_flight[request] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            if self.in_flight.get(request) is ended:
                del self.in_flight[request]
            ended.set_result(None)
