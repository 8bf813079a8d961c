"""The feed for a provider's batch API: it submits rows, and makes each ready once its reply has come back."""

import itertools
import secrets
from collections import deque
from collections.abc import Collection

from ...checkpoint import submissions
from ...checkpoint.queue import Queue, QueuedItem
from ...checkpoint.submissions import BatchReply
from ...errors import TRANSIENT_TYPES, Failure, UsageError
from ...events import EventKind, Wait, WaitKind
from ...limits.control import RunStopped, Waiter
from ...policy.backoff import backoff
from ...policy.setting_secrets import address_without_secrets
from ...policy.stop import FEWEST_ITEMS, Stop, StopReason
from ...policy.suggestions import suggestion
from ...tasks.prompt.task import PromptTask
from ..feed import Feed
from ..run_state import RunState
from .files import scratch_file
from .provider import Provider
from .requests import write_requests

# Nothing is submitted until the task has given this many good results in live calls.
PROOF = 3
LONGEST_PAUSE = 60.0
# Submissions in a row that came to nothing, before the run gives up.
FRUITLESS_LIMIT = 5


class ProviderBatchFeed(Feed):
    brings_replies = holds_rows_back = True

    def __init__(self, queue: Queue, run: RunState, task: PromptTask | None, *, waits: bool) -> None:
        """`waits` says that the run goes on until the provider has finished."""
        super().__init__(queue, run.control)
        db, batch = run.db, run.batch
        addresses = {submission.address for submission in submissions.open_submissions(db, batch)}
        if not task or addresses - {address_without_secrets(str(task.model.transport.url))}:
            raise UsageError(
                "Rows of this batch were submitted to another provider's batch API. Put the task back "
                "to collect them, or start again with --redo."
            )
        self._run, self._task, self._waits, self._waiter = run, task, waits, Waiter(run.control)
        self._provider = Provider(run, task.model, self._take_back)
        submitted = submissions.rows_out(db, batch)
        self._unsent = deque(row for row in queue.hand_over() if row not in submitted)
        self.size = len(self._unsent) + len(submitted)
        # With `dedupe`, the rows that wait for the reply to another row's request.
        self._repeats: list[int] = []
        self._made_ready = 0
        self._make_ready([row for row, has_reply in submitted.items() if has_reply])
        run.budget.spent += submissions.standing(db, batch).estimate_usd

    @property
    def has_probe(self) -> bool:
        """Most of its rows make no live call, so they would tell nothing."""
        return False

    def drop(self, work_ids: Collection[int]) -> None:
        """Its rows may be with the provider, or on their way there, so their replies are still collected."""

    def reply_for(self, queued: QueuedItem) -> BatchReply | None:
        return submissions.reply_for(self._run.db, queued.work_id)

    def reply_used(self, queued: QueuedItem, reply: BatchReply) -> None:
        """What the reply really cost takes the place of its estimate."""
        self._run.budget.spent -= reply.estimate_usd
        self._run.journal.batch_reply_used(queued.work_id)

    def stop_for_failures(self, stop: Stop) -> None:
        """Replies that have been paid for are still judged. `run` stops once they have been."""
        self._control.allows_calls = False

    @property
    def waiting_for(self) -> Wait | None:
        if awaited := self._provider.awaited_id:
            why = f"as only the end of {awaited} will tell whether a submission arrived"
            return Wait(WaitKind.LOST_SUBMISSION, f"the provider, {why}")
        rows = sum(submission.size for submission in self._provider.open)
        return Wait(WaitKind.PROVIDER, f"the provider, with {rows:,} rows") if rows else None

    def finish(self, stop: Stop | None) -> list[str]:
        lines, wait = super().finish(stop), self.waiting_for
        return [*lines, f"waiting: {wait.text}"] if wait and wait.kind is WaitKind.LOST_SUBMISSION else lines

    async def run(self) -> None:
        provider, answered_at = self._provider, self._control.now()
        for polls in itertools.count():
            try:
                await self._poll()
            except Failure as failure:
                self._after_failed_poll(self._run.redactor.clean(failure), self._control.now() - answered_at)
            else:
                answered_at = self._control.now()
                has_work = provider.open or self._unsent or self._repeats
                if not has_work or not (self._waits or provider.has_recent_doubt):
                    return
            await self._waiter.sleep(backoff(0.5, 1.5, polls, LONGEST_PAUSE))

    def _after_failed_poll(self, failure: Failure, silent_for: float) -> None:
        is_transient = failure.type in TRANSIENT_TYPES
        if is_transient and silent_for < self._run.job.settings.breaker.give_up:
            self._run.note(EventKind.PROVIDER, "try again", failure)
            return
        advice = "Check that the server is up." if is_transient else suggestion(failure.type)
        if any(not submission.remote_id for submission in self._provider.open):
            advice += (
                " Whether a submission arrived is not known, so its rows wait; the next run looks again."
            )
        reason = StopReason.OUTAGE if is_transient else StopReason.FATAL
        self._control.halt(Stop(reason, f"The batch API: {failure}\n{advice}"))

    async def _poll(self) -> None:
        provider = self._provider
        if failure := await provider.follow():
            await self._until_ready_rows_end()
            raise failure
        self._unsent.extend(self._repeats)
        self._repeats.clear()
        if self._run.job.settings.task.via != "batch":
            self._make_ready(self._take_unsent(len(self._unsent)))
        await self._until_ready_rows_end()
        if provider.fruitless >= FRUITLESS_LIMIT:
            message = f"{provider.fruitless} submissions in a row brought no result. Try again later."
            self._control.halt(Stop(StopReason.OUTAGE, message))
        # Once the provider's queue has been full, submissions go one at a time.
        while self._unsent and not self._control.stop and not (provider.limit.rows and provider.open):
            await self._prove_task()
            if self._unsent and not await self._submit():
                break

    def _take_unsent(self, count: int) -> list[int]:
        return [self._unsent.popleft() for _ in range(min(count, len(self._unsent)))]

    def _make_ready(self, rows: Collection[int]) -> None:
        self._queue.add(rows)
        self._made_ready += len(rows)
        self._control.wake()

    def _take_back(self, rows: dict[int, bool]) -> None:
        self._unsent.extend(row for row, has_reply in rows.items() if not has_reply)
        self._make_ready([row for row, has_reply in rows.items() if has_reply])

    async def _until_ready_rows_end(self) -> None:
        await self._run.until_rows_end(lambda: self._made_ready, self._waiter)

    async def _prove_task(self) -> None:
        run, tried = self._run, 0
        most = max(run.job.settings.stop.min_items or FEWEST_ITEMS, 2 * PROOF)
        while (
            self._unsent and (good := submissions.proven(run.db, run.batch, run.journal.version)[0]) < PROOF
        ):
            if tried >= most:
                message = f"{good} of {tried} live calls gave a result, so nothing was submitted."
                self._control.halt(Stop(StopReason.FAILURE_RATE, message))
                raise RunStopped
            skipped = run.tally.counts["skipped"]
            self._make_ready(rows := self._take_unsent(PROOF - good))
            await self._until_ready_rows_end()
            # A skipped row, such as one with a blank prompt, says nothing about the task.
            tried += len(rows) - (run.tally.counts["skipped"] - skipped)

    async def _submit(self) -> bool:
        """Returns whether another submission may follow at once."""
        provider, token = self._provider, secrets.token_hex(8)
        rows = list(itertools.islice(self._unsent, provider.limit.rows or provider.api.most_requests))
        with scratch_file() as file:
            entries, local, repeats = await write_requests(
                file, rows, token, self._run, self._task, provider.api
            )
            if local or repeats:
                self._unsent = deque(row for row in self._unsent if row not in local and row not in repeats)
                self._repeats += sorted(repeats)
                # Each row has to find the stored reply that it was given.
                await self._control.committed()
                self._make_ready(sorted(local))
            elif not (entries or provider.open):
                self._control.halt(self._run.budget.stop())
            if entries:
                await provider.submit(file, token, entries, lambda: self._take_unsent(len(entries)))
        return bool(entries or local or repeats)
