"""`for_each`: one step, run for every element of a list. Each run is a recorded step of its own."""

from collections import deque
from typing import Any

from .. import jsontext
from .call import Call
from .steps import Step, Steps

# Of one row's elements. Each still needs a permit, so the job's limits hold.
MOST_AT_ONCE = 64


async def run_for_each(step: Step, call: Call, steps: Steps, outputs: dict[str, Any]) -> list[Any]:
    """The outputs, in the order of the list. Once an element has ended the row, no further one starts."""
    assert step.for_each
    waiting = deque(step.for_each.outputs_for_each(step.name, call.step.input, outputs))
    basis, values = jsontext.digest(outputs), [None] * len(waiting)
    # So the actions of one element are known to be no earlier version of another's.
    call.inner_steps |= dict.fromkeys(given.element.name_under(step.name) for given in waiting)

    async def work() -> None:
        try:
            while waiting:
                given = waiting.popleft()
                result = await steps.run(
                    step, given.element.name_under(step.name), basis=basis, outputs=given
                )
                values[given.element.number - 1] = None if result.failed else result.value
        finally:
            waiting.clear()

    # A row has one question for a person at a time, and one folder.
    at_once = 1 if step.for_each.acts or call.step.workspace else MOST_AT_ONCE
    await steps.together([work() for _ in range(min(at_once, len(waiting)))])
    return values
