"""`first: provider/model`: a cheaper model guesses, and its logprobs say how sure it is."""

import random
from collections.abc import Awaitable, Callable, Sequence

from ...checkpoint import audits
from ...checkpoint.queue import QueuedItem, pages_of
from ...events import EventKind
from ..run_state import RunState
from .guess import Ask, Guess, Guesser, is_same

# Before a batch this large is paid for, the surest few guesses of a small trial are put to the job's model.
TRIAL_FROM_ROWS = 2000
TRIAL_GUESSES = 100
TRIAL_CHECKS = 20


class ModelGuesser(Guesser):
    def __init__(
        self, run: RunState, ask_first: Callable[[Sequence[QueuedItem]], Awaitable[list[Guess | None]]]
    ) -> None:
        self._run, self._ask_first = run, ask_first
        # By row, so that the trial's rows are not paid for again.
        self._tried: dict[int, Guess | None] = {}
        self._asked = 0

    async def prepare(self, rows: Sequence[int], allowed_wrong: int, ask: Ask) -> bool:
        if len(rows) < TRIAL_FROM_ROWS:
            return True
        db, batch = self._run.db, self._run.batch
        chosen = sorted(random.Random(batch.input_digest).sample(rows, TRIAL_GUESSES))
        for page in pages_of(db, batch, chosen):
            self._tried |= zip((queued.row for queued in page), await self.guess(page), strict=True)
        guesses = [(row, guess) for row, guess in self._tried.items() if guess]
        surest = dict(sorted(guesses, key=lambda pair: -pair[1].confidence)[:TRIAL_CHECKS])
        await ask(list(surest))
        answers = audits.answers_of(db, batch, list(surest))
        right = sum(1 for row, answer in answers.items() if is_same(surest[row].output, answer))
        if right > TRIAL_CHECKS / 2:
            return True
        action = (
            f"only {right} of the cheaper model's {len(surest)} surest guesses were right, so it is not used"
        )
        self._run.note(EventKind.CASCADE, action)
        return False

    async def guess(self, rows: Sequence[QueuedItem]) -> list[Guess | None]:
        new = [queued for queued in rows if queued.row not in self._tried]
        self.busy_with = f"the cheaper model, at rows {self._asked + 1:,} to {self._asked + len(new):,}"
        try:
            guesses = dict(zip((queued.row for queued in new), await self._ask_first(new), strict=True))
        finally:
            self.busy_with = None
        self._asked += len(new)
        return [guesses.get(queued.row) or self._tried.get(queued.row) for queued in rows]
