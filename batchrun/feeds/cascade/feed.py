"""The feed for `task.cascade`. The job's model gets only the rows that a guess cannot be trusted with.

1. The guesser gets ready, which for `local` means learning from rows that the model answers.
2. It guesses every other row, and a random sample of the guesses is drawn. Both go on record.
3. The model answers the sample, and so settles how many of the guesses become results.
4. The model does the rest.
"""

import random
from collections.abc import Awaitable, Callable, Collection, Sequence

from ... import jsontext
from ...checkpoint import audits
from ...checkpoint.audits import Accepted, Audit, Checked, StagedGuess
from ...checkpoint.calls import Asker
from ...checkpoint.queue import Queue, QueuedItem, pages_of
from ...events import EventKind, Wait, WaitKind
from ...job.cascade_settings import CascadeSettings
from ...limits.control import RunStopped, Waiter
from ...tasks.prompt.replies import Question, request_of
from ...tasks.prompt.task import PromptTask
from ..feed import Feed
from ..run_state import RunState
from .audit import AuditPlan, allowed_wrong, most_wrong, plan_audit
from .guess import Guesser, is_same

# Says of each row whether the task's schema and `check` accept that output for it.
type Accepts = Callable[[Sequence[tuple[QueuedItem, str]]], Awaitable[list[bool]]]


class CascadeFeed(Feed):
    holds_rows_back = True

    def __init__(
        self, queue: Queue, run: RunState, task: PromptTask, guesser: Guesser, accepts: Accepts
    ) -> None:
        super().__init__(queue, run.control)
        settings = run.job.settings.task.cascade
        assert settings
        self._settings: CascadeSettings = settings
        self._run, self._db, self._batch = run, run.db, run.batch
        self._question, self._guesser, self._accepts = Question(task), guesser, accepts
        self._waiter = Waiter(run.control)
        self._rows = queue.hand_over()
        # The rows that have gone back into the queue.
        self._asked: set[int] = set()
        # How many of those are to end, and how many rows have been given a guess.
        self._due = self._guessed = 0

    def drop(self, work_ids: Collection[int]) -> None:
        self._due -= self._queue.drop(work_ids)
        self._control.wake()

    @property
    def waiting_for(self) -> Wait | None:
        doing = self._guesser.busy_with
        return Wait(WaitKind.GUESSING, doing) if doing else None

    async def run(self) -> None:
        if not self._rows:
            return
        terms = jsontext.digest([self._batch.version, self._settings.first, self._settings.agreement])
        audit = audits.own_audit(self._db, self._batch, terms) or await self._draw_audit(terms)
        # Rows that one audit has turned down get no other, since each audit is a further chance to miss.
        if audit and not audit.is_over:
            await self._ask(audits.sampled_rows(self._db, self._batch, audit))
            await self._certify(audit)
        # A failed row is among them only if `retry` has put it there.
        failed = audits.rows_with_status(self._db, self._batch, self._rows, "failed")
        await self._ask(self._pending(self._rows) + failed)
        self.size = self._run.tally.finished

    def _pending(self, rows: Sequence[int]) -> list[int]:
        """Without those that a person has settled meanwhile."""
        return audits.rows_with_status(self._db, self._batch, rows, "pending")

    async def _ask(self, rows: Sequence[int]) -> None:
        if rows := [row for row in rows if row not in self._asked]:
            self._asked.update(rows)
            self._due += len(rows)
            self._queue.add(rows)
            self._control.wake()
        await self._run.until_rows_end(lambda: self._due + self._guessed, self._waiter)

    def _allowed_wrong(self) -> int:
        """Among new guesses. The target is to hold for the batch, and also for its new rows alone."""
        agreement, rows = self._settings.agreement, audits.count_rows(self._db, self._batch)
        used = audits.standing(self._db, self._batch).most_wrong
        in_batch = allowed_wrong(agreement, rows.answered + rows.pending) - used
        return min(in_batch, allowed_wrong(agreement, rows.own))

    def _is_worth_an_audit(self, rows: int) -> bool:
        return plan_audit(self._allowed_wrong(), rows) is not None

    async def _draw_audit(self, terms: str) -> Audit | None:
        if not self._is_worth_an_audit(len(self._rows)):
            return None
        await self._ask(await self._not_to_guess())
        rows = self._pending(self._rows)
        if not (rows and await self._guesser.prepare(rows, self._allowed_wrong(), self._ask)):
            return None
        # The seed keeps a run repeatable. No two audits of a job have the same one.
        chance, staged = random.Random(f"{self._batch.input_digest} {audits.count_audits(self._db)}"), 0
        audits.begin_staging(self._db)
        for page in pages_of(self._db, self._batch, self._pending(rows)):
            guesses = [
                StagedGuess(queued.work_id, *guess, tie_break=chance.random(), draw=chance.random())
                for queued, guess in zip(page, await self._guesser.guess(page), strict=True)
                if guess
            ]
            audits.stage(self._db, guesses)
            staged += len(guesses)
        if not (staged and (plan := plan_audit(self._allowed_wrong(), staged, self._guesser.expected_wrong))):
            return None
        return audits.draw_audit(self._db, self._batch, terms, self._settings.first, *plan)

    async def _not_to_guess(self) -> list[int]:
        """The rows that have given trouble, that have no question to ask, or whose reply is paid for."""
        replies, rows = self._run.replies, []
        for page in pages_of(self._db, self._batch, self._rows):
            for queued in page:
                request = request_of(replies.scope, self._question, queued.input)
                has_given_trouble = queued.status != "pending" or queued.attempts
                if has_given_trouble or not request or replies.has_reply(request, Asker(queued.key, "task")):
                    rows.append(queued.row)
            # This lets the event loop see to signals and time limits.
            await self._waiter.sleep(0)
        return rows

    async def _certify(self, audit: Audit) -> None:
        db, batch = self._db, self._batch
        wrong = [each.rank for each in audits.checked(db, audit.id) if not _agrees(each)]
        cut, found = AuditPlan(audit.rate, audit.tolerance).cut(wrong)
        guesses, rows = dict(audits.unsampled(db, batch, audit, cut)), list[int]()
        for page in pages_of(db, batch, sorted(guesses)):
            verdicts = await self._accepts([(queued, guesses[queued.row]) for queued in page])
            rows += (queued.row for queued, is_accepted in zip(page, verdicts, strict=True) if is_accepted)
            await self._waiter.sleep(0)
        accepted = await self._sparing_calls(rows) if self._run.replies.dedupes else Accepted(rows, len(rows))
        if self._control.stop:
            raise RunStopped
        bound = most_wrong(audit.rate, found, len(accepted.rows))
        self._guessed = audits.certify(db, batch, audit, accepted, cut, bound, self._run.journal.run_id)
        self._run.tally.count_guesses(self._guessed)
        action = f"{self._guessed:,} guesses of {self._settings.first} passed the audit"
        self._run.note(EventKind.CASCADE, action)

    async def _sparing_calls(self, rows: Sequence[int]) -> Accepted:
        """With `dedupe`, a row gets the model's answer for nothing if an equal row has it or is to get it."""
        replies, guessable = self._run.replies, set(rows)
        rows_of, asked = dict[bytes | None, list[int]](), set[bytes | None]()
        for page in pages_of(self._db, self._batch, self._pending(self._rows)):
            for queued in page:
                request = request_of(replies.scope, self._question, queued.input)
                is_answered = request and replies.has_reply(request, Asker(queued.key, "task"))
                if is_answered or queued.row not in guessable:
                    asked.add(request)
                else:
                    rows_of.setdefault(request, []).append(queued.row)
            await self._waiter.sleep(0)
        spared = [equal for request, equal in rows_of.items() if request not in asked]
        return Accepted([row for equal in spared for row in equal], len(spared))


def _agrees(checked: Checked) -> bool:
    """A row that the model gave no answer for counts against the guess."""
    return checked.answer is not None and is_same(checked.guess, checked.answer)
