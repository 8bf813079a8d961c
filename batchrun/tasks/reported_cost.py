"""`task.cost`: what a command or a function says that it has spent, read from its output."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

from .. import jsontext
from ..errors import Failure
from ..job.row import Row
from ..job.storable import storable
from ..job.templates import Condition
from .call import Call
from .task import Task


class ReportsCost(Task):
    def __init__(self, task: Task, expression: str, where: str) -> None:
        self._task, self._cost = task, Condition(expression, f"{where}.cost")
        self._cost.check_columns(["output"])
        self.templates, self.allowed_empty = task.templates, task.allowed_empty
        self.gives_text, self.concurrency = task.gives_text, task.concurrency
        self.takes_context = task.takes_context

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        self._task.check_columns(columns, hidden)

    async def run(self, call: Call) -> Any:
        try:
            output = await self._task.run(call)
        except Failure:
            # A command that fails has often spent money, and says so as usual.
            if call.answer and (dollars := self._dollars_in(call.answer)) is not None:
                call.step.charge(call, dollars)
            raise
        if (dollars := self._dollars_in(output)) is None:
            call.step.cost_is_unknown(f"{self._cost.where} ({self._cost.source}) gives no amount")
        else:
            call.step.charge(call, dollars)
        return output

    def _dollars_in(self, output: Any) -> float | None:
        # A command that prints events as JSON lines gives its total in the last.
        texts = (
            [output, output.strip().rpartition("\n")[2]] if isinstance(output, str) else [storable(output)]
        )
        for text in texts:
            with contextlib.suppress(Failure, TypeError, ValueError, RecursionError):
                dollars = float(self._cost.value(Row({"output": jsontext.loads(text)})))
                return dollars if 0 <= dollars < math.inf else None
        return None

    def describe(self, call: Call) -> str:
        return self._task.describe(call)

    async def close(self) -> None:
        await self._task.close()
