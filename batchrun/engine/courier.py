"""`task.via: batch`: take rows to a provider's batch API, and queue each one as its reply comes back."""

import asyncio
import contextlib
import itertools
import os
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from typing import IO

from .. import jsontext
from ..checkpoint import outcomes, submissions
from ..checkpoint.batches import StoredBatch
from ..checkpoint.calls import Asker
from ..checkpoint.database import Checkpoint
from ..checkpoint.journal import Event
from ..checkpoint.queue import Queue
from ..checkpoint.submissions import Entry, Mailed, Submission
from ..errors import TRANSIENT_TYPES, Failure, UsageError, WriteError
from ..job.row import Row
from ..job.settings import TOKEN_CAPS
from ..models.batch_apis import QueueFull, Remote, batch_api
from ..models.forms import Form
from ..models.prices import BATCH_RATE, Usage
from ..policy.stop import FEWEST_ITEMS
from ..policy.suggestions import suggestion
from ..tasks.prompt import PromptTask
from .floor import Floor, Withdrawn
from .replay import Question, request_digest
from .submission_limit import SubmissionLimit
from .tally import Tally

# Nothing is submitted until the task has given this many good results in live calls.
PROOF = 3
LONGEST_PAUSE = 60.0
# A request from a process that has just died may still be on its way.
ARRIVAL_TIME = 10.0
CLOCK_ERROR = 86_400.0
RESULTS_KEPT = 29 * 86_400.0
# Submissions in a row that came to nothing, before the run gives up.
FRUITLESS_LIMIT = 5


class Courier:
    def __init__(
        self, db: Checkpoint, batch: StoredBatch, queue: Queue, floor: Floor, tally: Tally, *, waits: bool
    ) -> None:
        self._db, self._batch, self._queue, self._floor, self._tally = db, batch, queue, floor, tally
        self._job, self._waits = floor.plan.job, waits
        self._open = submissions.open_submissions(db, batch)
        task = floor.plan.main.task
        if not isinstance(task, PromptTask) or any(
            s.address != str(task.model.transport.url) for s in self._open
        ):
            raise UsageError(
                "Rows of this batch were submitted to another provider's batch API. Put the task back "
                "to collect them, or start again with --redo."
            )
        self._task, self._api = task, batch_api(task.model)
        self._address = str(task.model.transport.url)
        self._limit = SubmissionLimit(db, batch, self._address, task.model.deployment.model)
        out = submissions.rows_out(db, batch)
        chosen = queue.hand_over()
        self._unsent = deque(row for row in chosen if row not in out)
        queue.size = len(self._unsent) + len(out)
        # With `dedupe`, the rows that wait for the reply to another row's request.
        self._repeats: list[int] = []
        self._queued = 0
        self._replied = [row for row, has_reply in out.items() if has_reply]
        floor.purse.spent += submissions.standing(db, batch).estimate_usd
        self._fruitless, self.doubt = 0, ""

    def reply_for(self, work_id: int) -> Mailed | None:
        return submissions.reply_for(self._db, work_id)

    @property
    def waiting_for(self) -> str:
        rows = sum(submission.size for submission in self._open)
        return self.doubt or f"the provider, with {rows:,} rows" * bool(rows)

    async def run(self) -> None:
        self._enqueue(self._replied)
        pause, answered_at = 0.5, time.monotonic()
        with contextlib.suppress(Withdrawn):
            while True:
                try:
                    await self._round()
                    answered_at = time.monotonic()
                except Failure as failure:
                    self._meet(self._floor.plan.redactor.clean(failure), time.monotonic() - answered_at)
                else:
                    if not (self._open or self._unsent or self._repeats) or not (
                        self._waits or any(map(_is_recent, self._open))
                    ):
                        return
                await self._floor.sleep(None, pause)
                pause = min(pause * 1.5, LONGEST_PAUSE)

    def _meet(self, failure: Failure, silence: float) -> None:
        is_transient = failure.type in TRANSIENT_TYPES
        if is_transient and silence < self._job.settings.breaker.give_up:
            self._note("try again", failure)
            return
        advice = "Check that the server is up." if is_transient else suggestion(failure.type)
        if any(not submission.remote_id for submission in self._open):
            advice += (
                " Whether a submission arrived is not known, so its rows wait; the next run looks again."
            )
        self._floor.halt("outage" if is_transient else "fatal", f"The batch API: {failure}\n{advice}")

    async def _round(self) -> None:
        self.doubt = ""
        for submission in list(self._open):
            await self._follow(submission)
        await self._delete_files()
        self._unsent.extend(self._repeats)
        self._repeats.clear()
        if self._job.settings.task.via != "batch":
            self._enqueue(self._take(len(self._unsent)))
        await self._judging()
        if self._fruitless >= FRUITLESS_LIMIT:
            self._floor.halt(
                "outage", f"{self._fruitless} submissions in a row brought no result. Try again later."
            )
        # After a full queue at the provider, one at a time.
        while self._unsent and not self._floor.stop and not (self._limit.rows and self._open):
            await self._prove()
            if self._unsent and not await self._submit():
                break

    def _take(self, count: int) -> list[int]:
        return [self._unsent.popleft() for _ in range(min(count, len(self._unsent)))]

    def _enqueue(self, rows: list[int]) -> None:
        self._queue.add(rows)
        self._queued += len(rows)
        self._floor.wake()

    async def _judging(self) -> None:
        """Until what was queued has ended, and is on record."""
        while self._tally.finished + self._tally.withdrawn < self._queued or self._floor.stop:
            await self._floor.sleep(None, 0.02)
        if stop := self._tally.reason_to_stop():
            self._floor.halt(*stop)
            raise Withdrawn
        await self._floor.committed()

    async def _prove(self) -> None:
        tried, least = 0, self._job.settings.stop.min_items or FEWEST_ITEMS
        version = self._floor.journal.version
        while self._unsent and (good := submissions.proven(self._db, self._batch, version)[0]) < PROOF:
            if tried >= max(least, 2 * PROOF):
                self._floor.halt(
                    "failure_rate", f"{good} of {tried} live calls gave a result, so nothing was submitted."
                )
                raise Withdrawn
            skipped = self._tally.counts["skipped"]
            self._enqueue(rows := self._take(PROOF - good))
            await self._judging()
            # A skipped row, such as one with a blank prompt, says nothing about the task.
            tried += len(rows) - (self._tally.counts["skipped"] - skipped)

    async def _submit(self) -> bool:
        """Returns whether another submission may follow at once."""
        self._recall_form()
        token, before = secrets.token_hex(8), len(self._unsent)
        with _scratch() as file:
            entries = await self._write_requests(file, token)
            if not entries:
                return len(self._unsent) < before
            prepared = await self._api.prepare(_for_upload(file), token)
            submissions.note_files(self._db, self._address, token, prepared.files)
            if self._floor.stop:
                raise Withdrawn
            submission = Submission(token, self._address, len(entries), time.time())
            submissions.intend(self._db, submission, self._floor.journal.version, entries)
            self._take(len(entries))
            self._open.append(submission)
            self._floor.purse.spent += sum(entry.estimate_usd for entry in entries)
            try:
                remote = await self._api.create(prepared)
            except Failure as failure:
                if not failure.uncertain:
                    self._close(submission)
                    await self._delete_files()
                if isinstance(failure, QueueFull) and self._limit.lower(submission, failure):
                    return True
                raise
        self._adopt(submission, remote, f"submitted {submission.size:,} rows as")
        return True

    def _recall_form(self) -> None:
        """Live calls learn what form the server takes, and a later run may make none before it submits."""
        model, place = self._task.model, (self._db, self._address, self._floor.journal.version)
        if model.form != Form():
            submissions.set_request_form(*place, jsontext.as_text(model.form[:2]))
        elif stored := submissions.request_form(*place):
            format, left_out = jsontext.loads(stored)
            model.form = Form(max(min(format, len(model.wire.formats) - 1), 0), frozenset(left_out))

    async def _write_requests(self, file: IO[bytes], token: str) -> list[Entry]:
        """As many unsent rows as the provider and the budget allow."""
        _, dearest, longest = submissions.proven(self._db, self._batch, self._floor.journal.version)
        params, purse, replays = self._job.settings.task.params or {}, self._floor.purse, self._floor.replays
        longest = min([2 * longest, *(params[name] for name in params.keys() & TOKEN_CAPS)])
        (opening, between, closing), left = self._api.framing, purse.limit - purse.spent
        entries: list[Entry] = []
        requests_out = submissions.requests_out(self._db, self._batch)
        local, repeats = set(), set()
        for row in list(itertools.islice(self._unsent, self._limit.rows or self._api.most_requests)):
            work_id, key, text = outcomes.input_at(self._db, self._batch, row)
            try:
                body, _ = self._task.request(Row(jsontext.loads(text)))
                sent = self._task.model.as_sent(body)
            except Failure:
                local.add(row)  # it fails with no call, and says why
                continue
            request = request_digest(replays.scope, self._task, body)
            if self._has_reply(Asker(key, "task", row, work_id), text):
                local.add(row)
                continue
            if replays.dedupes and request in requests_out:
                repeats.add(row)
                continue
            line = jsontext.encode(self._api.entry(f"{token}-{work_id}", sent))
            cost = self._task.model.pricing.cost(Usage(len(line) // 3, longest)) or 0.0
            left -= (estimate := max(cost * BATCH_RATE, dearest))
            if left < 0 or (entries and file.tell() + len(line) > self._api.most_bytes):
                break
            file.write((between if entries else opening) + line)
            entries.append(Entry(work_id, request, estimate))
            requests_out.add(request)
            if not len(entries) % 500:
                await asyncio.sleep(0)
        file.write(closing)
        if local or repeats:
            self._unsent = deque(row for row in self._unsent if row not in local and row not in repeats)
            self._repeats += sorted(repeats)
            await self._floor.committed()  # so that each row finds the reply that it was given
            self._enqueue(sorted(local))
        elif not (entries or self._open):
            self._floor.halt_for_budget()
        return entries

    def _has_reply(self, asker: Asker, row_json: str) -> bool:
        replays = self._floor.replays
        if not (
            replays.may_find and (stored := replays.look_up(Question(self._task), asker, row_json).stored)
        ):
            return False
        if not replays.dedupes:
            self._floor.journal.reuse_call(stored.id, asker)
        return True

    def _adopt(self, submission: Submission, remote: Remote, how: str) -> Submission:
        self._open[self._open.index(submission)] = known = submissions.confirm(
            self._db, submission, remote.id
        )
        self._note(f"{how} {remote.id}")
        return known

    async def _follow(self, submission: Submission) -> None:
        if not submission.remote_id:
            await self._search(submission)
            return
        try:
            remote = await self._api.look_up(submission.remote_id)
            if remote.has_ended:
                await self._collect(submission, remote)
        except Failure as failure:
            if failure.status != 404:
                raise
            if time.time() - submission.intended_at < RESULTS_KEPT:
                raise Failure("Auth", f"batch {submission.remote_id} is not known under this key") from None
            self._close(submission)

    async def _search(self, submission: Submission) -> None:
        """The answer to a submission was lost. Its rows go again only if it is known not to have arrived."""
        undecided = _is_recent(submission)
        ours = {other.remote_id for other in self._open}
        async for remote in self._api.since(submission.intended_at - CLOCK_ERROR):
            may_be_it = (
                not self._api.keeps_tokens and remote.size == submission.size and remote.id not in ours
            )
            if remote.token == submission.token or (
                may_be_it and remote.has_ended and await self._has_token(remote, submission.token)
            ):
                await self._follow(self._adopt(submission, remote, "found the submission as"))
                return
            if may_be_it and not remote.has_ended:
                undecided = True
                self.doubt = (
                    f"the provider, as only the end of {remote.id} will tell whether a submission arrived"
                )
        if undecided:
            self._note(f"cannot tell yet whether {submission.size:,} rows arrived; they wait")
        else:
            self._note(f"a submission of {submission.size:,} rows never arrived")
            self._close(submission)

    async def _has_token(self, remote: Remote, token: str) -> bool:
        with _scratch() as file:
            await self._api.download(remote, file)
            return any(
                jsontext.loads_reply(line)["custom_id"].startswith(token)
                for line in itertools.islice(_lines(file), 1)
            )

    async def _collect(self, submission: Submission, remote: Remote) -> None:
        with _scratch() as file:
            await self._api.download(remote, file)
            submissions.note_files(self._db, self._address, submission.token, remote.files)
            replies = self._close(submission, file)
        self._note(f"{remote.id} ended with {replies:,} of {submission.size:,} replies", remote.failure)
        if isinstance(remote.failure, QueueFull) and self._limit.lower(submission, remote.failure):
            return
        if remote.failure:
            await self._delete_files()
            await self._judging()
            raise remote.failure
        self._fruitless = 0 if replies else self._fruitless + 1

    async def _delete_files(self) -> None:
        """Those of closed submissions. No row depends on it, so a failure stops nothing."""
        if paths := submissions.needless_files(self._db, self._address):
            self._db.sync()  # Our copy of the replies is about to be the only one.
        for path in paths:
            try:
                await self._api.delete(path)
            except Failure as failure:
                if failure.status != 404:
                    self._note(f"could not delete {path}", failure)
                if failure.type in TRANSIENT_TYPES:
                    return
            submissions.forget_file(self._db, self._address, path)

    def _close(self, submission: Submission, results: IO[bytes] | None = None) -> int:
        """Queue the rows that have a reply, and take the others back. Returns how many had one."""
        before = submissions.standing(self._db, self._batch).estimate_usd
        rows = submissions.close(
            self._db, self._batch, submission.token, self._replies(results) if results else ()
        )
        self._floor.purse.spent -= before - submissions.standing(self._db, self._batch).estimate_usd
        self._open.remove(submission)
        self._unsent.extend(row for row, has_reply in rows.items() if not has_reply)
        self._enqueue(replied := [row for row, has_reply in rows.items() if has_reply])
        return len(replied)

    def _replies(self, results: IO[bytes]) -> Iterator[tuple[int, int, str]]:
        for line in _lines(results):
            try:
                result = jsontext.loads_reply(line)
                if outcome := self._api.outcome(result):
                    yield int(result["custom_id"].rpartition("-")[2]), outcome[0], jsontext.dumps(outcome[1])
            except (AttributeError, LookupError, TypeError, ValueError):
                # Most likely the download was cut. Taking its rows for unanswered would pay for them twice.
                raise Failure("Server", f"a result cannot be read: {line!r}") from None

    def _note(self, action: str, failure: Failure | None = None) -> None:
        error_type, message = (
            (failure.type, self._floor.plan.redactor.text(failure.message)) if failure else (None, None)
        )
        self._floor.journal.event(
            Event("provider", "task", action, time.time(), error_type=error_type, message=message)
        )
        self._floor.wake()


@contextlib.contextmanager
def _scratch() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise WriteError(f"{tempfile.gettempdir()} cannot be written: {error.strerror}.") from None


def _for_upload(file: IO[bytes]) -> IO[bytes]:
    """A second handle: aiohttp closes what it sends from another thread, which would race our own close."""
    file.flush()
    handle = os.fdopen(os.dup(file.fileno()), "rb")
    handle.seek(0)
    return handle


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return (line for line in file if line.strip())


def _is_recent(submission: Submission) -> bool:
    """Whether it may yet arrive."""
    return not submission.remote_id and 0 <= time.time() - submission.intended_at < ARRIVAL_TIME
