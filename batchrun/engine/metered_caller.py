"""A call of a function or a command that names a `model`, and so makes its model calls through batchrun."""

import asyncio

from ..errors import PERSON_TYPES, REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..jsontext import Stored
from ..limits.endpoints import STUCK_GRACE
from ..tasks.call import Call, Metering
from ..tasks.steps import Route
from .model_calls import ModelCalls
from .outcome import GaveUp, StepGaveUp
from .recorded_steps import RunStep
from .route_caller import RouteCaller
from .step_run import StepRun

# With these, the agent has not failed because of what the model said.
_NOT_THE_REPLIES_FAULT = TRANSIENT_TYPES | PERSON_TYPES | {"Skip", "Fatal", "Crash"}


class MeteredCaller(RouteCaller):
    # The call under way, and the model calls that its agent makes.
    _call: Call
    _calls: ModelCalls

    def __init__(self, step_run: StepRun, route: Route, error: Failure | None, run_step: RunStep) -> None:
        super().__init__(step_run, route, error)
        self._access, self._run_step = step_run.item.run.plan.model_access[route.place.where], run_step

    async def make(self, call: Call) -> Stored:
        """Run the agent. If it fails, decide whether its stored replies are of use to another attempt."""
        self._call = call
        try:
            return await self._run_agent(call)
        except Failure as failure:
            if failure.type in _NOT_THE_REPLIES_FAULT:
                raise
            if self._calls.last_error:
                # The model's error says more than the agent's exit, and its rule has been applied.
                raise StepGaveUp(self._calls.last_error) from None
            if failure.type in REJECTED_TYPES:
                self._calls.discard_replies()
                raise
            # An agent that crashes keeps its replies, as a mended one can use them. But where it has been
            # given another try, and they have led to a crash again, that was no new try.
            is_retried = call.attempt > 1 or self.item.queued.work_status == "failed"
            if not (is_retried and self._calls.has_only_replayed and self.way.settings.idempotent):
                raise
        self._calls.discard_replies()
        await self.item.control.committed()
        if self.item.workspace:
            await self.item.workspace.undo_call()
        return await self.make(call)

    async def _run_agent(self, call: Call) -> Stored:
        address = await self._access.gateway.start()
        # This has no time of its own. A model call that ends the attempt makes it expire at once.
        cut_off = asyncio.timeout(None)
        calls = self._calls = ModelCalls(call, self._access, self._run_step, lambda: cut_off.reschedule(0))
        try:
            async with cut_off:
                with self._access.gateway.token(calls.take) as token:
                    call.metering = Metering(
                        self._access.model.deployment.model,
                        self._access.base_url(address),
                        token,
                        self._access.environment(address, token),
                        calls.ask,
                        calls.finish,
                    )
                    output = await super().make(call)
                await calls.finish()
        except TimeoutError, Failure:
            if not calls.ending:
                raise
        finally:
            await calls.close()
        if not calls.ending:
            self.item.run.meter.has_agent_finished = True
            return output
        if call.abandoned:
            # A thread cannot be killed. It has just had an error, and is given time to end on that.
            with call.deadline_paused():
                await asyncio.wait([call.abandoned], timeout=STUCK_GRACE)
        raise calls.ending

    def end_with_inner_step(self, outcome: GaveUp) -> GaveUp:
        self._end_call(self._call, None, may_be_outage=False)
        return super().end_with_inner_step(outcome)
