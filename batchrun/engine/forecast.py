"""`--dry-run`: how many model calls a run would pay for, and how many it would replay."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .. import jsontext
from ..checkpoint.calls import Asker
from ..errors import Failure
from ..tasks.sequence import SequenceTask
from .plan import Plan
from .replay import Question, Replays
from .routes import Route

# Fewer repeats than this, or than this share of the calls, are not worth a word.
FEWEST_REPEATS = 5
REPEAT_SHARE = 0.05


@dataclass
class CallForecast:
    """Without retries and fallbacks."""

    paid: int = 0
    replayed: int = 0
    # The paid ones that repeat another row's request, which `task.dedupe` would save.
    repeats: int = 0
    # Rows with further calls, which only a function, a command or a model's answer can decide.
    open_rows: int = 0


class _Unknown(enum.Enum):
    """In place of a step's output."""

    NEW_REPLY = enum.auto()
    NOT_RUN = enum.auto()


def forecast_calls(plan: Plan, replays: Replays, rows: Iterable[tuple[str, str]]) -> CallForecast:
    """`rows` gives the key and the JSON of each row that is to run."""
    counter = _Counter(replays)
    if any(route.is_model and not route.is_spare for route in plan.routes):
        for key, row_json in rows:
            counter.count_row(plan.main, key, row_json)
    return counter.forecast


def repeat_notes(paid: int, repeats: int) -> list[str]:
    """What to say where many of the calls that are paid for have the same request as another."""
    if repeats < max(FEWEST_REPEATS, paid * REPEAT_SHARE):
        return []
    return [
        f"{repeats:,} of {paid:,} model calls repeat another row's request. If one answer will do for "
        "equal requests, set `task.dedupe: true` to pay for each once."
    ]


class _Counter:
    def __init__(self, replays: Replays) -> None:
        self._replays, self.forecast = replays, CallForecast()
        self._paid_for: set[bytes] = set()

    def count_row(self, main: Route, key: str, row_json: str) -> None:
        self._is_open = self._has_paid = False
        self._done: list[str] = []
        if isinstance(main.task, SequenceTask):
            outputs: dict[str, Any] = {}
            for name, chain in main.task.chains.items():
                output = self._count(chain.main, Asker(key, name), row_json, dict(outputs))
                self._done.append(name)
                if not isinstance(output, _Unknown):
                    outputs[name] = output
        else:
            self._count(main, Asker(key, "task"), row_json, None)
        if self._is_open:
            self.forecast.open_rows += 1

    def _count(self, route: Route, asker: Asker, row_json: str, steps: dict[str, Any] | None) -> Any:
        """Returns the output, where it is known."""
        if route.settings.is_agent:
            # Only its first turn is known beforehand, and not even that until an MCP server lists its tools.
            self._is_open = True
            if not any(tool.mcp for tool in route.settings.tools):
                self._count_call(route.task.turns.main, asker, row_json, steps)  # type: ignore[attr-defined]
            return _Unknown.NOT_RUN
        return self._count_call(route, asker, row_json, steps) if route.prompt else _Unknown.NOT_RUN

    def _count_call(self, route: Route, asker: Asker, row_json: str, steps: dict[str, Any] | None) -> Any:
        assert route.prompt
        request, stored = self._replays.look_up(Question(route.prompt, steps), asker, row_json, self._done)
        if stored:
            output = _output_of(route, stored.text)
            if output is not _Unknown.NEW_REPLY:
                self.forecast.replayed += 1
                return output
        if request in self._paid_for and self._replays.dedupes:
            self.forecast.replayed += 1
        elif request:
            self._pay(request)
        elif steps is not None and (self._has_paid or not self._replays.may_find):
            self._pay(None)  # it reads a step's output that is not known yet, and no reply can fit
        elif steps is not None:
            self._is_open = True
        return _Unknown.NEW_REPLY

    def _pay(self, request: bytes | None) -> None:
        self._has_paid = True
        self.forecast.paid += 1
        if request in self._paid_for:
            self.forecast.repeats += 1
        elif request:
            self._paid_for.add(request)


def _output_of(route: Route, text: str | None) -> Any:
    if text is None:  # an agent's turn
        return _Unknown.NOT_RUN
    try:
        return jsontext.loads(route.acceptance.accept(text))
    except Failure:
        return _Unknown.NEW_REPLY
