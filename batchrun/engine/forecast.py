"""`--dry-run`: how many model calls a run would pay for, and how many it would replay."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from .. import jsontext
from ..checkpoint.calls import Asker
from ..errors import Failure
from ..tasks.prompt.replies import Question, StoredReplies
from ..tasks.sequence import SequenceWorkflow
from ..tasks.steps import Route, Step, Workflow
from .plan import Plan

if TYPE_CHECKING:
    from ..tasks.samples.workflow import SamplesWorkflow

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


def forecast_calls(plan: Plan, replies: StoredReplies, rows: Iterable[tuple[str, str]]) -> CallForecast:
    """`rows` gives the key and the JSON of each row that is to run."""
    counter = _Counter(replies)
    if any(route.endpoint.is_model and not route.place.is_fallback for route in plan.routes):
        for key, row_json in rows:
            counter.count_row(plan.step.main, key, row_json)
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
    def __init__(self, replies: StoredReplies) -> None:
        self._replies, self.forecast = replies, CallForecast()
        self._paid_for: set[bytes] = set()

    def count_row(self, main: Route | Workflow, key: str, row_json: str) -> None:
        self._is_open = self._has_paid = False
        self._done: set[str] = set()
        if isinstance(main, SequenceWorkflow):
            outputs: dict[str, Any] = {}
            for name, step in main.steps.items():
                output = self._count_step(step, key, row_json, dict(outputs))
                if not isinstance(output, _Unknown):
                    outputs[name] = output
        elif main.settings.samples > 1:
            self._count_samples(cast("SamplesWorkflow", main), key, row_json)
        else:
            self._count(main, Asker(key, "task"), row_json, None)
        if self._is_open:
            self.forecast.open_rows += 1

    def _count_samples(self, samples: SamplesWorkflow, key: str, row_json: str) -> None:
        """The fewest that the row can do with, given the answers that are stored."""
        vote = samples.new_vote()
        while needed := vote.needed:
            outputs = []
            for number in range(vote.asked + 1, vote.asked + needed + 1):
                step, name = samples.sample(number)
                assert isinstance(step.main, Route)
                outputs.append(self._count_call(step.main, Asker(key, name), row_json, None, number))
            if any(isinstance(output, _Unknown) for output in outputs):
                self._is_open = needed < vote.left
                return
            for output in outputs:
                vote.add(output)

    def _count_step(self, step: Step, key: str, row_json: str, outputs: dict[str, Any]) -> Any:
        def count(name: str, given: dict[str, Any]) -> Any:
            output = self._count(step.main, Asker(key, name), row_json, given)
            self._done.add(name)
            return output

        if not step.for_each:
            return count(step.name, outputs)
        try:
            each = step.for_each.outputs_for_each(step.name, row_json, outputs)
        except Failure:  # most likely it reads a step's output that is not known yet
            self._is_open = True
            return _Unknown.NOT_RUN
        values = [count(given.element.name_under(step.name), given) for given in each]
        return next((value for value in values if isinstance(value, _Unknown)), values)

    def _count(self, way: Route | Workflow, asker: Asker, row_json: str, steps: dict[str, Any] | None) -> Any:
        """Returns the output, where it is known."""
        if isinstance(way, Route):
            self._is_open = self._is_open or way.settings.is_metered
            return self._count_call(way, asker, row_json, steps) if way.prompt else _Unknown.NOT_RUN
        # Only an agent's first turn is known, and not even that until an MCP server lists its tools.
        self._is_open = True
        if way.first_step and not any(tool.mcp for tool in way.settings.tools):
            self._count(way.first_step.main, asker, row_json, steps)
        return _Unknown.NOT_RUN

    def _count_call(
        self, route: Route, asker: Asker, row_json: str, steps: dict[str, Any] | None, sample: int = 1
    ) -> Any:
        assert route.prompt
        question = Question(route.prompt, steps, sample=sample)
        request, stored = self._replies.look_up(question, asker, row_json, self._done)
        if stored and route.packer and steps is None:
            # No later step reads this vector, so it need not be printed.
            self.forecast.replayed += 1
            return _Unknown.NOT_RUN
        if stored:
            output = _output_of(route, stored.text)
            if output is not _Unknown.NEW_REPLY:
                self.forecast.replayed += 1
                return output
        if request in self._paid_for and self._replies.dedupes:
            self.forecast.replayed += 1
        elif request:
            self._pay(request)
        elif steps is not None and (self._has_paid or self._replies.is_empty):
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


def _output_of(route: Route, text: jsontext.Stored | None) -> Any:
    if text is None:  # an agent's turn
        return _Unknown.NOT_RUN
    if route.packer:
        return jsontext.loads(jsontext.of_stored(text))
    try:
        return jsontext.loads(route.acceptance.accept(text))
    except Failure:
        return _Unknown.NEW_REPLY
