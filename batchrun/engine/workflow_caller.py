"""A call of a workflow. It needs no permit: each of its steps gets its own."""

from ..errors import Failure
from ..job.storable import storable
from ..jsontext import Stored
from ..limits.control import RunStopped
from ..limits.endpoint import EndpointDown
from ..tasks.call import Call
from ..tasks.steps import Workflow
from .caller import Caller
from .failed_call import FailedCall
from .outcome import Success
from .recorded_steps import RecordedSteps, RunStep
from .step_run import StepRun


class WorkflowCaller(Caller):
    way: Workflow

    def __init__(
        self, step_run: StepRun, workflow: Workflow, error: Failure | None, run_step: RunStep
    ) -> None:
        super().__init__(step_run, workflow, error)
        self._run_step = run_step

    async def _result_without_call(self) -> Success | None:
        for endpoint in self.way.shared_endpoints:
            if endpoint.outage:
                raise EndpointDown(endpoint.outage)
        return await self.finished_action(None)

    async def _next_call(self) -> Call:
        if self.item.control.stop:
            raise RunStopped
        return self.new_call(self.item.control.now())

    def succeeded(self, call: Call, output: Stored) -> Success:
        success = super().succeeded(call, output)
        success.agreement = call.agreement
        return success

    def failed(self, call: Call, failure: Failure) -> FailedCall:
        failed = super().failed(call, failure)
        if failed.rule.then == "pause":
            self._hold_for_limit(failed, was_probe=False)
        return failed

    async def make(self, call: Call) -> str:
        return storable(await self.way.run(call, RecordedSteps(call, self._run_step)))
