"""`steps`: named steps in a row, each of which sees the outputs before it."""

from typing import Any

from .. import jsontext
from ..job.task_settings import TaskSettings
from .call import Call
from .for_each import run_for_each
from .steps import Place, Planner, Step, Steps, Workflow


class SequenceWorkflow(Workflow):
    def __init__(self, settings: TaskSettings, place: Place, planner: Planner) -> None:
        super().__init__(settings, place, planner)
        self.steps: dict[str, Step] = {}
        for written in settings.steps:
            own = place._replace(label=written.name, earlier=list(self.steps))
            self.steps[written.name] = planner.written_step("step", written, own, optional=written.optional)
        self.allowed_empty = self.steps[settings.steps[-1].name].main.allowed_empty

    async def run(self, call: Call, steps: Steps) -> Any:
        outputs: dict[str, Any] = {}
        for name, step in self.steps.items():
            if step.for_each:
                outputs[name] = await run_for_each(step, call, steps, outputs)
            else:
                result = await steps.run(step, name, basis=jsontext.digest(outputs), outputs=dict(outputs))
                outputs[name] = None if result.failed else result.value
        return outputs[name]
