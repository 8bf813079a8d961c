"""The submissions that are with the provider: making one, finding a lost one, and collecting its replies."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from ... import jsontext
from ...checkpoint import submissions
from ...checkpoint.submissions import Entry, Submission
from ...errors import TRANSIENT_TYPES, Failure
from ...events import EventKind
from ...limits.control import RunStopped
from ...models.batch_apis import QueueFull, Remote, batch_api
from ...models.model import Model
from ...policy.setting_secrets import address_without_secrets
from ..run_state import RunState
from .files import for_upload, lines_of, scratch_file
from .size_limit import SubmissionLimit

# A request from a process that has just died may still be on its way.
ARRIVAL_TIME = 10.0
CLOCK_ERROR = 86_400.0
RESULTS_KEPT = 29 * 86_400.0


class Provider:
    def __init__(self, run: RunState, model: Model, on_closed: Callable[[dict[int, bool]], None]) -> None:
        """`on_closed` gets the rows of each submission that is over, each with whether it has a reply."""
        self._run, self._db, self._batch, self._on_closed = run, run.db, run.batch, on_closed
        self.api, self._address = batch_api(model), address_without_secrets(str(model.transport.url))
        self.limit = SubmissionLimit(run.db, run.batch, self._address, model.deployment.model)
        self.open = submissions.open_submissions(run.db, run.batch)
        # How many submissions in a row have brought no reply.
        self.fruitless = 0
        # Where only the end of one of the provider's batches will tell whether a submission arrived, its id.
        self.awaited_id: str | None = None

    @property
    def has_recent_doubt(self) -> bool:
        return any(map(_may_yet_arrive, self.open))

    async def submit(
        self, file: IO[bytes], token: str, entries: Sequence[Entry], on_intent: Callable[[], object]
    ) -> None:
        """`on_intent` is called once the rows are on record as submitted."""
        run = self._run
        prepared = await self.api.prepare(for_upload(file), token)
        submissions.note_files(self._db, self._address, token, prepared.files)
        if run.control.stop:
            raise RunStopped
        submission = Submission(token, self._address, len(entries), time.time())
        submissions.intend(self._db, submission, run.journal.version, entries)
        on_intent()
        self.open.append(submission)
        run.budget.spent += sum(entry.estimate_usd for entry in entries)
        try:
            remote = await self.api.create(prepared)
        except Failure as failure:
            if not failure.uncertain:
                self._close(submission)
                await self.delete_files()
            if isinstance(failure, QueueFull) and self.limit.lower(submission, failure):
                return
            raise
        self._adopt(submission, remote, f"submitted {submission.size:,} rows as")

    def _adopt(self, submission: Submission, remote: Remote, how: str) -> Submission:
        known = submissions.confirm(self._db, submission, remote.id)
        self.open[self.open.index(submission)] = known
        self._run.note(EventKind.PROVIDER, f"{how} {remote.id}")
        return known

    async def follow(self) -> Failure | None:
        """Collect what has ended. Returns the failure of a whole submission, and raises any other."""
        self.awaited_id = None
        for submission in list(self.open):
            known = submission if submission.remote_id else await self._search(submission)
            if known and (failure := await self._follow(known)):
                await self.delete_files()
                return failure
        await self.delete_files()
        return None

    async def _follow(self, submission: Submission) -> Failure | None:
        assert submission.remote_id
        try:
            remote = await self.api.look_up(submission.remote_id)
            return await self._collect(submission, remote) if remote.has_ended else None
        except Failure as failure:
            if failure.status != 404:
                raise
            if time.time() - submission.intended_at < RESULTS_KEPT:
                raise Failure("Auth", f"batch {submission.remote_id} is not known under this key") from None
            self._close(submission)
            return None

    async def _search(self, submission: Submission) -> Submission | None:
        """The answer to a submission was lost. Its rows go again only if it is known not to have arrived."""
        is_undecided = _may_yet_arrive(submission)
        ours = {other.remote_id for other in self.open}
        async for remote in self.api.since(submission.intended_at - CLOCK_ERROR):
            may_be_it = not self.api.keeps_tokens and remote.size == submission.size and remote.id not in ours
            if remote.token == submission.token or (
                may_be_it and remote.has_ended and await self._has_token(remote, submission.token)
            ):
                return self._adopt(submission, remote, "found the submission as")
            if may_be_it and not remote.has_ended:
                is_undecided, self.awaited_id = True, remote.id
        if is_undecided:
            self._run.note(
                EventKind.PROVIDER, f"cannot tell yet whether {submission.size:,} rows arrived; they wait"
            )
        else:
            self._run.note(EventKind.PROVIDER, f"a submission of {submission.size:,} rows never arrived")
            self._close(submission)
        return None

    async def _has_token(self, remote: Remote, token: str) -> bool:
        with scratch_file() as file:
            await self.api.download(remote, file)
            first = itertools.islice(lines_of(file), 1)
            return any(jsontext.loads_reply(line)["custom_id"].startswith(token) for line in first)

    async def _collect(self, submission: Submission, remote: Remote) -> Failure | None:
        with scratch_file() as file:
            await self.api.download(remote, file)
            submissions.note_files(self._db, self._address, submission.token, remote.files)
            replies = self._close(submission, file)
        self._run.note(
            EventKind.PROVIDER,
            f"{remote.id} ended with {replies:,} of {submission.size:,} replies",
            remote.failure,
        )
        if isinstance(remote.failure, QueueFull) and self.limit.lower(submission, remote.failure):
            return None
        if not remote.failure:
            self.fruitless = 0 if replies else self.fruitless + 1
        return remote.failure

    async def delete_files(self) -> None:
        """Those of closed submissions. No row depends on it, so a failure stops nothing."""
        if paths := submissions.needless_files(self._db, self._address):
            self._db.sync()  # Our copy of the replies is about to be the only one.
        for path in paths:
            try:
                await self.api.delete(path)
            except Failure as failure:
                if failure.status != 404:
                    self._run.note(EventKind.PROVIDER, f"could not delete {path}", failure)
                if failure.type in TRANSIENT_TYPES:
                    return
            submissions.forget_file(self._db, self._address, path)

    def _close(self, submission: Submission, results: IO[bytes] | None = None) -> int:
        """Returns how many of its rows have a reply."""
        db, batch = self._db, self._batch
        before = submissions.standing(db, batch).estimate_usd
        rows = submissions.close(db, batch, submission.token, self._replies(results) if results else ())
        self._run.budget.spent -= before - submissions.standing(db, batch).estimate_usd
        self.open.remove(submission)
        self._on_closed(rows)
        return sum(1 for has_reply in rows.values() if has_reply)

    def _replies(self, results: IO[bytes]) -> Iterator[tuple[int, int, str]]:
        for line in lines_of(results):
            try:
                result = jsontext.loads_reply(line)
                if outcome := self.api.outcome(result):
                    yield int(result["custom_id"].rpartition("-")[2]), outcome[0], jsontext.dumps(outcome[1])
            except AttributeError, LookupError, TypeError, ValueError:
                # Most likely the download was cut. Taking its rows for unanswered would pay for them twice.
                raise Failure("Server", f"a result cannot be read: {line!r}") from None


def _may_yet_arrive(submission: Submission) -> bool:
    return not submission.remote_id and 0 <= time.time() - submission.intended_at < ARRIVAL_TIME
