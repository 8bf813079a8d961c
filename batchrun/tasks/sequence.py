"""`steps`: named tasks in a row, each of which sees the outputs before it."""

from collections.abc import Mapping
from typing import Any

from .. import jsontext
from .call import Call, StepStore, Task


class SequenceTask(Task):
    def __init__(self, chains: Mapping[str, Any], store: StepStore) -> None:
        self.chains, self._store = chains, store

    async def run(self, call: Call) -> Any:
        outputs: dict[str, Any] = {}
        for name, chain in self.chains.items():
            taken = await self._store.take(
                call, chain, name, basis=jsontext.digest(outputs), steps=dict(outputs)
            )
            outputs[name] = None if taken.failed else taken.value
        return outputs[name]
