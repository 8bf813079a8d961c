"""`first: local`: a model on this machine learns from the answers that the job's model gives."""

import hashlib
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from threadpoolctl import ThreadpoolController

from ... import jsontext
from ...checkpoint import audits
from ...checkpoint.queue import QueuedItem, pages_of
from ...events import EventKind
from ...job.cascade_settings import NO_EMBEDDINGS, CascadeSettings
from ...job.row import Row
from ...job.templates import Template
from ...limits.control import RunStopped, Waiter
from ...policy.stop import Stop, StopReason
from ...text import one_line
from ..run_state import RunState
from .classifier import Classifier
from .embedding import EmbeddingModel
from .features import MOST_CHARACTERS, Features, Weighting, joined, read
from .guess import Ask, Guess, Guesser
from .learning import Learning

# Fewer rows than this are not worth learning for.
FEWEST_ROWS = 100
# It chooses what to ask among this many rows at most, so that memory stays flat.
MOST_CANDIDATES = 20_000
MOST_EARLIER_ANSWERS = 3500
# The first round is a random tenth of the rows, within these bounds.
FIRST_ROUND = (50, 200)
# Few enough that a stop does not wait long for them.
TEXTS_AT_ONCE = 512
_THREAD_POOLS = ThreadpoolController()


def _on_one_core[T](function: Callable[..., T], *arguments: Any) -> T:
    """The threads of linear algebra libraries spin as they wait, which is very slow on a busy machine."""
    with _THREAD_POOLS.limit(limits=1):
        return function(*arguments)


class LocalGuesser(Guesser):
    _classifier: Classifier
    _weighting: Weighting
    # Of the candidates, and then of the earlier answers.
    _features: Features

    def __init__(self, run: RunState, settings: CascadeSettings, templates: Sequence[Template]) -> None:
        self._run, self._settings, self._waiter = run, settings, Waiter(run.control)
        # None stands for the whole row.
        self._columns = list(dict.fromkeys(read.column for each in templates for read in each.reads))
        self._embedding_model: EmbeddingModel | None = None
        # By row, for the candidates.
        self._indexes: dict[int, int] = {}
        self._texts_read = self._texts_to_read = 0

    async def prepare(self, rows: Sequence[int], allowed_wrong: int, ask: Ask) -> bool:
        if len(rows) < FEWEST_ROWS:
            return False
        await self._load_embedding_model()
        db, batch = self._run.db, self._run.batch
        # With the rows that a killed run has asked, the next one draws the same rows at random.
        everyone = [*rows, *audits.rows_answered_in(db, batch)]
        candidates = heapq.nsmallest(MOST_CANDIDATES, everyone, key=self._lot)
        self._indexes = {row: index for index, row in enumerate(candidates)}
        texts = [self._text(queued.input) for page in pages_of(db, batch, candidates) for queued in page]
        outputs: dict[int, str | None] = {
            self._indexes[row]: output for row, output in audits.answers_of(db, batch, candidates).items()
        }
        pending = len(candidates) - len(outputs)
        for row_json, output in audits.earlier_answers(db, batch, candidates, MOST_EARLIER_ANSWERS):
            outputs[len(texts)] = output
            texts.append(self._text(row_json))
        self._texts_to_read = len(texts) + len(rows) - pending
        features = await self._read(texts)
        self._weighting = await self._work(Weighting, features)
        self._features = await self._work(self._weighting, features)
        learning = Learning(self._features, range(len(candidates)), allowed_wrong * pending / len(rows))
        learning.add(outputs)
        if not await self._learn(learning, candidates, ask):
            return False
        self._classifier = learning.classifier
        self.expected_wrong = learning.wrong_share * len(audits.rows_with_status(db, batch, rows, "pending"))
        return True

    async def _learn(self, learning: Learning, candidates: list[int], ask: Ask) -> bool:
        """False if the job's model gives no answers to learn from."""
        db, batch = self._run.db, self._run.batch
        chosen = learning.draw(min(max(len(candidates) // 10, FIRST_ROUND[0]), FIRST_ROUND[1]))
        while True:
            rows = [candidates[index] for index in chosen]
            await ask(audits.rows_with_status(db, batch, rows, "pending"))
            answers = audits.answers_of(db, batch, rows)
            learning.add({index: answers.get(candidates[index]) for index in chosen})
            if not learning.examples:
                return False
            doing = f"the local model, learning from {learning.examples:,} answers"
            if not (chosen := await self._work(learning.next_round, doing=doing)):
                return True

    async def guess(self, rows: Sequence[QueuedItem]) -> list[Guess | None]:
        known = [queued for queued in rows if queued.row in self._indexes]
        others = [queued for queued in rows if queued.row not in self._indexes]
        parts = [self._features.at([self._indexes[queued.row] for queued in known])] if known else []
        if others:
            parts.append(self._weighting(await self._read([self._text(queued.input) for queued in others])))
        predictions = await self._work(self._classifier.predict, joined(parts))
        guesses = {
            queued.row: Guess(self._classifier.output(choices), float(margin))
            for queued, choices, margin in zip([*known, *others], *predictions, strict=True)
        }
        return [guesses[queued.row] for queued in rows]

    def _lot(self, row: int) -> bytes:
        """Sorting by this puts rows in a random order, which is the same in each run of the batch."""
        return hashlib.blake2b(f"{self._run.batch.input_digest} {row}".encode(), digest_size=8).digest()

    def _text(self, row_json: str) -> str:
        """Only what the prompt reads of the row. The prompt's own words are the same for all."""
        row = Row(jsontext.loads(row_json))
        values = (
            list(row.values()) if None in self._columns else [row.get(name or "") for name in self._columns]
        )
        each_at_most = math.ceil(MOST_CHARACTERS / max(len(values), 1))
        # Short values come first, so that a long one does not crowd them out of what is embedded.
        return "\n".join(sorted((jsontext.as_text(value)[:each_at_most] for value in values), key=len))

    async def _read(self, texts: list[str]) -> Features:
        parts = []
        for some in itertools.batched(texts, TEXTS_AT_ONCE, strict=False):
            doing = f"the local model, which has read {self._texts_read:,} of {self._texts_to_read:,} rows"
            parts.append(await self._work(read, some, self._embedding_model, doing=doing))
            self._texts_read += len(some)
        return joined(parts)

    async def _load_embedding_model(self) -> None:
        name, run = self._settings.embeddings, self._run
        if name == NO_EMBEDDINGS:
            return
        try:
            self._embedding_model = await self._work(
                EmbeddingModel, name, run.job.source.folder, doing=f"the embedding model {name} to load"
            )
        except RunStopped:
            raise
        except Exception as error:
            problem = f"{name} cannot be loaded: {one_line(run.redactor.text(str(error)), 200)}"
            if name == CascadeSettings.embeddings:
                run.note(EventKind.CASCADE, f"learning from words alone, which saves less, as {problem}")
                return
            advice = "Name a model or a folder with tokenizer.json and onnx/model.onnx, or write `none`."
            run.control.halt(Stop(StopReason.FATAL, f"task.cascade.embeddings: {problem}\n{advice}"))
            raise RunStopped from None

    async def _work[T](
        self, function: Callable[..., T], *arguments: Any, doing: str = "the local model"
    ) -> T:
        """On a thread, so that the event loop still sees to signals and time limits."""
        self.busy_with = doing
        try:
            work = self._run.control.loop.run_in_executor(None, _on_one_core, function, *arguments)
            return await self._waiter.wait(work)
        finally:
            self.busy_with = None
