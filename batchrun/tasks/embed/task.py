"""The task of one row: its request is its text alone, and its vector comes from a request that rows share."""

import contextlib
import dataclasses
import statistics
from typing import Any

from ... import jsontext
from ...errors import Failure, UsageError
from ...job.task_settings import TaskSettings
from ...models.embeddings import EmbeddingModel, in_order
from ...models.wire import Reply
from ..call import Call, StoredReply
from ..packer import Packer
from ..prompt.task import PromptTask
from ..task import Setup
from . import vectors

# OpenAI takes 2,048 texts and Mistral 512, but a larger request is no faster, and a kill would lose more.
MOST_ROWS = 256
MOST_ROWS_AT_GEMINI = 100
# OpenAI takes 300,000 tokens, and a token is at least a byte.
MOST_BYTES = 300_000


class EmbedTask(PromptTask):
    key, model_class = "embed", EmbeddingModel
    model: EmbeddingModel
    packer: Packer

    def __init__(self, settings: TaskSettings, setup: Setup) -> None:
        super().__init__(dataclasses.replace(settings, prompt=settings.embed), setup)
        deployment = self.model.deployment
        if deployment.provider_name == "anthropic":
            raise UsageError(
                f"{setup.where}.model is {settings.model!r}, but Anthropic has no embedding models. "
                "Name one such as openai/text-embedding-3-small."
            )
        most_rows = MOST_ROWS_AT_GEMINI if deployment.is_served_by("gemini") else MOST_ROWS
        self.packer = Packer(self._ask, self._vectors, most_rows, MOST_BYTES, settings.timeout)
        # How many numbers every vector has to have, once that is known, and why.
        self._dimension: int | None = (settings.params or {}).get("dimensions")
        self._reason = f"{setup.where}.params.dimensions is {self._dimension}"

    def go_on_from(self, output: str) -> None:
        if not self._dimension:
            self._dimension = vectors.size_of(output)
            self._reason = (
                f"earlier results have {self._dimension}; if the server has another model now, "
                "run with --batch NAME to embed every row afresh"
            )

    async def _ask(self, texts: list[str], member: int) -> Reply:
        return await self.model.members[member].ask(self.model.wire.request_for(texts), streamed=False)

    def _vectors(self, reply: Reply, texts: int) -> list[Any]:
        written = in_order(reply, texts)
        if not self._dimension:
            self._take_usual_dimension(written)
        return written

    def _take_usual_dimension(self, written: list[Any]) -> None:
        """The commonest, so that one odd vector does not fail all the others."""
        sizes = []
        for vector in written:
            with contextlib.suppress(Failure):
                sizes.append(vectors.size_of(vectors.output_for(vector)))
        if sizes:
            self._take_dimension(statistics.mode(sizes))

    def _take_dimension(self, size: int) -> None:
        self._dimension, self._reason = size, f"the others have {size}"

    async def run(self, call: Call) -> jsontext.Stored:
        output = vectors.output_for(self._written(call))
        self._check_dimension(vectors.size_of(output))
        call.reply = StoredReply(output, None)
        return output

    def _written(self, call: Call) -> Any:
        """The row's vector as the server wrote it, or as it was stored."""
        if call.stored_reply:
            stored = call.stored_reply.text or ""
            return jsontext.loads(stored) if isinstance(stored, str) and stored.startswith("[") else stored
        if batched := call.batch_reply:
            reply = self.model.read_batched(batched.status, jsontext.loads(batched.reply))
            call.usage = reply.usage
            return in_order(reply, 1)[0]
        if isinstance(call.share, Failure):
            raise call.share
        return call.share

    def _check_dimension(self, size: int) -> None:
        if not self._dimension:
            self._take_dimension(size)
        if size != self._dimension:
            raise Failure("Invalid", f"the vector has {size} numbers, but {self._reason}")

    async def close(self) -> None:
        await self.packer.close()
        await super().close()
