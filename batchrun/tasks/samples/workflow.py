"""Ask one row's samples until the majority is settled. Each is a recorded step, and a stored model call."""

import dataclasses
import math
from typing import Any

from ...errors import Failure
from ...job.task_settings import TaskSettings
from ..call import Call
from ..steps import Place, Planner, Step, StepResult, Steps, Workflow
from .comparison import Comparison
from .vote import Vote


class SamplesWorkflow(Workflow):
    def __init__(self, settings: TaskSettings, place: Place, planner: Planner) -> None:
        # `timeout` is for each call, and not for all of a row's together.
        super().__init__(dataclasses.replace(settings, timeout=math.inf), place, planner)
        self._step = self.first_step = planner.inner_step(
            "sample", dataclasses.replace(settings, samples=1), place
        )
        self._comparison = Comparison(settings.output, settings.vote_on)

    def new_vote(self) -> Vote:
        return Vote(self.settings.samples, self._comparison.answer_in)

    def sample(self, number: int) -> tuple[Step, str]:
        """The step, and the name that it is recorded under. They count from 1."""
        return dataclasses.replace(self._step, sample=number), f"sample {number}"

    async def run(self, call: Call, steps: Steps) -> Any:
        vote = self.new_vote()
        while vote.needed:
            # The first goes alone, so that a bad row costs one call, and the others find its prompt in the
            # provider's cache. `max_item_cost` needs each call's cost before it allows the next.
            at_once = 1 if not vote.asked or self.settings.max_item_cost else vote.needed
            numbers = range(vote.asked + 1, vote.asked + at_once + 1)
            for result in await steps.together([steps.run(*self.sample(number)) for number in numbers]):
                _count(result, vote, steps)
        call.agreement = vote.agreement
        return vote.output

    def notes(self) -> list[str]:
        where, params, notes = self.place.where, self.settings.params or {}, []
        alike = "so the samples will be nearly all the same, and `_agreement` will say little"
        if params.get("temperature") == 0:
            notes.append(f"{where}.params.temperature is 0, {alike}. Raise it, or remove {where}.samples.")
        if params.get("seed") is not None:
            notes.append(f"{where}.params.seed is fixed, {alike}. Remove it, or {where}.samples.")
        if self._comparison.has_several_texts:
            notes.append(
                f"Every field of {where}.output is free text, so samples agree only if all of them match. "
                f"Name the fields that are the answer, as in {where}.vote_on: [answer]."
            )
        return notes


def _count(result: StepResult, vote: Vote, steps: Steps) -> None:
    if not result.failed:
        vote.add(result.value)
        return
    vote.add_unusable()
    if vote.has_failed:
        message = f"most samples gave no usable answer: {result.value['error']}"
        steps.give_up(Failure(result.value["error_type"], message))
    if result.is_new:
        # The row goes on, but can no longer be a result at the first try.
        steps.count_retry()
