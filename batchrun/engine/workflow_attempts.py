"""One attempt at a sequence or an agent. It needs no permit: each of its steps gets its own."""

from ..errors import Failure
from ..job.storable import storable
from ..limits.control import RunStopped
from ..limits.endpoint import EndpointDown
from ..policy.decide import Fail
from ..tasks.call import Call
from ..tasks.steps import Workflow
from .attempts import Attempts
from .item import StepRun
from .outcome import GaveUp, Outcome
from .recorded_steps import RecordedSteps, RunStep


class WorkflowAttempts(Attempts):
    _way: Workflow

    def __init__(
        self, step_run: StepRun, workflow: Workflow, error: Failure | None, run_step: RunStep
    ) -> None:
        super().__init__(step_run, workflow, error)
        self._run_step = run_step

    async def _begin(self) -> Call | Outcome:
        workflow, control = self._way, self._item.control
        if workflow.disabled_by:
            return GaveUp(workflow.disabled_by, Fail())
        for endpoint in workflow.shared_endpoints:
            if endpoint.outage:
                raise EndpointDown(endpoint.outage)
        try:
            await self._finished_action(None)
        except Failure as doubt:
            self._count_as_tried()
            return self._give_up(doubt)
        if control.stop:
            raise RunStopped
        return self._new_call(control.now())

    async def _produce(self, call: Call) -> str:
        return storable(await self._way.run(call, RecordedSteps(call, self._run_step)))
