"""One step, from start to end: attempts at its main way, and if those give up, at each fallback in turn.

A plain row is one step. So is each named step, model turn and tool call within a row.
"""

import dataclasses
import time
from collections.abc import Awaitable, Callable

from .. import jsontext
from ..errors import REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..events import EventKind
from ..job.task_settings import FallbackSettings
from ..job.values import show_duration
from ..limits.answer_breaker import AnswerBreaker
from ..policy.decide import AskPerson, Fail, FallBack, Skip
from ..tasks.steps import Route, Workflow
from .approvals import attempt_if_allowed
from .attempts import attempt_until_settled
from .caller import Caller
from .doubts import open_doubt
from .outcome import EndpointIsDown, GaveUp, Outcome, Success
from .packed_caller import PackedCaller
from .replay import PromptCaller, replay_or_attempt
from .route_caller import RouteCaller
from .step_run import StepRun
from .workflow_caller import WorkflowCaller


def run_step(step_run: StepRun) -> Awaitable[Outcome]:
    """Raises RunStopped if the run stops first."""
    if answer_breaker := step_run.step.answer_breaker:
        return _run_unless_answers_are_useless(step_run, answer_breaker)
    return _run_main_then_fallbacks(step_run)


def _caller(step_run: StepRun, way: Route | Workflow, error: Failure | None = None) -> Caller:
    if isinstance(way, Workflow):
        return WorkflowCaller(step_run, way, error, run_step)
    if way.settings.is_metered:
        from .metered_caller import MeteredCaller

        return MeteredCaller(step_run, way, error, run_step)
    if not way.prompt:
        return RouteCaller(step_run, way, error)
    return (PackedCaller if way.packer else PromptCaller)(step_run, way, error)


def _attempts(caller: Caller) -> Awaitable[Outcome]:
    if caller.way.approval or caller.item.run.action_rules.has_denials:
        return attempt_if_allowed(caller, _allowed_attempts)
    return _allowed_attempts(caller)


def _allowed_attempts(caller: Caller) -> Awaitable[Outcome]:
    if isinstance(caller, PromptCaller) and caller.may_replay:
        return replay_or_attempt(caller)
    return attempt_until_settled(caller)


async def _run_main_then_fallbacks(
    step_run: StepRun, on_main_outcome: Callable[[Outcome], None] | None = None
) -> Outcome:
    caller = _caller(step_run, step_run.step.main)
    outcome = await _attempts(caller)
    while isinstance(outcome, GaveUp) and isinstance(outcome.decision, EndpointIsDown):
        # The main way is down. The fallbacks get one try, and after that the row waits for it.
        if instead := await _fall_back_in_outage(step_run, caller, outcome):
            return instead
        outcome = await _attempts(caller)
    if on_main_outcome:
        on_main_outcome(outcome)
    if isinstance(outcome, Success) or isinstance(outcome.decision, AskPerson):
        return outcome
    if doubt := await open_doubt(caller, outcome.failure):
        return doubt
    if isinstance(outcome.decision, FallBack) and step_run.step.fallbacks:
        return await _fall_back(step_run, outcome.failure, skips_values=False)
    return outcome


async def _fall_back_in_outage(step_run: StepRun, caller: Caller, down: GaveUp) -> Outcome | None:
    """Returns None if the step is to wait for its main way."""
    step, step_run.has_tried_fallbacks_in_outage = step_run.step, True
    if step.fallbacks and caller.rule_for(down.failure).then == "fallback":
        if doubt := await open_doubt(caller, down.failure):
            return doubt
        outcome = await _fall_back(step_run, down.failure, skips_values=step.main.place.is_required)
        if not _all_have_failed(outcome):
            return outcome
    return None if step_run.waits_out_outage else down


async def _fall_back(
    step_run: StepRun, error: Failure, *, skips_values: bool, is_temporary: bool = False
) -> Outcome:
    """`skips_values` is for a main way that can still be waited for, which is better than any constant.

    `is_temporary` says that the main way may well work another day, whatever the error's type.
    """
    if blank := _nothing_to_ask(step_run):
        return blank
    message = error.message
    for fallback in step_run.step.fallbacks:
        if not isinstance(fallback, FallbackSettings):
            name, label = fallback.place.fallback_name, fallback.place.label
            outcome = await _attempts(_caller(step_run, fallback, error))
            # Code stands in for the task only until that is back. Another model's answer is paid for.
            is_guess = fallback.settings.idempotent and not fallback.settings.model
            if isinstance(outcome, Success) and is_guess and (is_temporary or error.type in TRANSIENT_TYPES):
                outcome.provisional = True
        elif skips_values and fallback.kind == "value":
            continue
        else:
            name = fallback.name
            label = f"{step_run.step.name}/{name}" if step_run.within else name
            outcome = await _value_or_cached(step_run, fallback, label)
        if isinstance(outcome, Success):
            cause = dataclasses.replace(error, traceback=None)
            step_run.note(EventKind.FALLBACK, label, "gave the result", cause)
            return outcome
        if isinstance(outcome.decision, Skip | AskPerson):
            return outcome
        message += f"; fallback {name}: {outcome.failure}"
    return GaveUp(dataclasses.replace(error, message=message), FallBack())


def _all_have_failed(outcome: Outcome) -> bool:
    """Of what `_fall_back` has returned."""
    return isinstance(outcome, GaveUp) and isinstance(outcome.decision, FallBack)


def _nothing_to_ask(step_run: StepRun) -> GaveUp | None:
    """A row that would be skipped for its blank prompt is skipped while its model is out of use too."""
    step = step_run.step
    if isinstance(step.main, Workflow) and step.main.first_step:
        step = step.main.first_step
    if prompt := step.prompt:
        try:
            prompt.request(step_run.row(), step_run.outputs, *step_run.arguments or ())
        except Failure as failure:
            if failure.type == "Skip":
                return GaveUp(failure, Skip())
    return None


async def _value_or_cached(step_run: StepRun, fallback: FallbackSettings, label: str) -> Outcome:
    run, step, value = step_run.item.run, step_run.step, fallback.value
    try:
        if fallback.cached is not None:
            name = step_run.name if step_run.within else None
            cached = run.last_good_output(step_run.key, name, time.time() - fallback.cached)
            if cached is None:
                age = show_duration(fallback.cached)
                raise Failure("Empty", f"this key has no good result from the last {age}")
            value = jsontext.loads(cached)
        output = step.acceptance.accept(value)
        await step_run.check(output)
    except Failure as failure:
        step_run.note(EventKind.FAILURE, label, "give up", run.plan.redactor.clean(failure), decision="fail")
        return GaveUp(failure, Fail())
    return Success(output, fallback.name, provisional=True)


async def _run_unless_answers_are_useless(step_run: StepRun, breaker: AnswerBreaker) -> Outcome:
    """A model whose answers are all rejected is passed over, but for a probe now and then."""
    item = step_run.item
    if cause := breaker.cause:
        if item.batch_reply or step_run.look_up_main().stored:
            return await _run_main_then_fallbacks(step_run)
        step_run.give_back_permit()
        if await breaker.passes_over(item):
            error = Failure(cause.type, f"the model gives no usable answers: {cause.message}")
            outcome = await _fall_back(step_run, error, skips_values=True, is_temporary=True)
            return await _run_main_then_fallbacks(step_run) if _all_have_failed(outcome) else outcome
    with breaker.asking(item.control, is_evidence=item.is_evidence) as tell_breaker:

        def on_main_outcome(outcome: Outcome) -> None:
            if isinstance(outcome, Success):
                tell_breaker(None)
            elif outcome.failure.type in REJECTED_TYPES:
                tell_breaker(outcome.failure if isinstance(outcome.decision, FallBack) else None)

        return await _run_main_then_fallbacks(step_run, on_main_outcome)
