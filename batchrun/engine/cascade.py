"""Join a cascade's feed to a run."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence

from .. import jsontext
from ..checkpoint.queue import Queue, QueuedItem
from ..errors import Failure
from ..feeds.cascade.feed import CascadeFeed
from ..feeds.cascade.guess import Guess, Guesser
from ..feeds.cascade.model_guesser import ModelGuesser
from ..feeds.run_state import RunState
from .first_model_calls import ask_first_model
from .item import Item
from .plan import Plan
from .run import Run
from .step_run import StepRun

# A `check` may be a command, and each of those is a process.
CHECKS_AT_ONCE = 8


def cascade_feed(queue: Queue, state: RunState, plan: Plan, run: Callable[[], Run]) -> CascadeFeed:
    """`run` gives the run, which is made once it has this feed."""
    settings, task = plan.job.settings.task.cascade, plan.step.prompt
    assert settings and task

    async def ask_first(rows: Sequence[QueuedItem]) -> list[Guess | None]:
        return await ask_first_model(run(), rows)

    @functools.cache
    def fits_schema(output: str) -> bool:
        """Fields that are guessed one by one may make a whole that the schema rules out."""
        try:
            plan.step.acceptance.accept(jsontext.loads(output))
        except Failure:
            return False
        return True

    async def accepts(guesses: Sequence[tuple[QueuedItem, str]]) -> list[bool]:
        verdicts = [fits_schema(output) for _, output in guesses]
        to_check = [index for index, fits in enumerate(verdicts) if fits and plan.step.check]
        for some in itertools.batched(to_check, CHECKS_AT_ONCE, strict=False):
            passed = await asyncio.gather(*(_passes_check(run(), *guesses[index]) for index in some))
            for index, has_passed in zip(some, passed, strict=True):
                verdicts[index] = has_passed
        return verdicts

    guesser: Guesser
    if settings.is_local:
        from ..feeds.cascade.local_guesser import LocalGuesser

        guesser = LocalGuesser(state, settings, task.templates)
    else:
        guesser = ModelGuesser(state, ask_first)
    return CascadeFeed(queue, state, task, guesser, accepts)


async def _passes_check(run: Run, queued: QueuedItem, output: str) -> bool:
    if run.control.stop:
        return False
    try:
        await StepRun(Item(queued, run), run.plan.step).check(output)
    except Failure:
        return False
    return True
