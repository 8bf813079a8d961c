"""The attempt loop: call, and after each failure carry out what policy/decide.py decides.

It is the same for a row, a named step, a model turn and a tool. The `Caller` knows how to make one call.
"""

import asyncio

from ..errors import Failure
from ..limits.control import RunStopped
from ..policy.decide import Pause, Reroute, Retry, WaitForEndpoint, decide
from ..tasks.call import Call
from .caller import Caller
from .doubts import account_for_actions, open_doubt
from .failed_call import FailedCall
from .item import Item
from .outcome import Outcome, StepGaveUp, Success


async def attempt_until_settled(caller: Caller) -> Outcome:
    """Raises RunStopped if the run stops first."""
    result = await _attempt(caller)
    if not isinstance(result, Retry):
        return result
    # Most rows succeed at once, so tenacity takes over only from the first failure.
    import tenacity

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda result: isinstance(result, Retry)),
        wait=lambda state: state.outcome.result().wait,  # type: ignore[union-attr]
        sleep=caller.item.sleep,
    )
    async for attempt in retrying:
        # Its first attempt is the one that has failed already.
        if attempt.retry_state.attempt_number > 1:
            result = await _attempt(caller)
        attempt.retry_state.set_result(result)
    assert not isinstance(result, Retry)
    return result


async def _attempt(caller: Caller) -> Outcome | Retry:
    call = caller.begin_at_once() or await caller.begin()
    if not isinstance(call, Call):
        # There is no call to make: an action has happened already, say, or the endpoint is down.
        return call
    try:
        output = await caller.step_run.timed(call, caller.make(call))
    except Failure as failure:
        return await recover(caller, caller.failed(call, failure))
    except StepGaveUp as inner:
        return caller.end_with_inner_step(inner.outcome)
    except RunStopped, asyncio.CancelledError:
        caller.abandon(call)
        raise
    success = caller.succeeded(call, output)
    if call.inner_steps or caller.item.has_actions:
        return await open_doubt(caller, None) or _with_inner_steps(caller.item, call, success)
    return success


def _with_inner_steps(item: Item, call: Call, success: Success) -> Success:
    """A result says so if any of its steps fell back."""
    records = filter(None, map(item.records.get, call.inner_steps))
    names = filter(None, [success.fallback, *item.fallbacks_behind(call)])
    is_provisional = any(each.provisional for each in records)
    return Success(success.output, ", ".join(names) or None, is_provisional, agreement=success.agreement)


async def recover(caller: Caller, failed: FailedCall) -> Outcome | Retry:
    """Gather the facts, have the decision made, and carry it out."""
    try:
        if outcome := await account_for_actions(caller, failed):
            return outcome
        health = await caller.endpoint_health(failed)
        still_runs = await failed.still_runs(health)
    except RunStopped:
        failed.note("left for the next run")
        raise
    now = caller.item.control.now()
    decision = decide(
        failed.failure,
        failed.rule,
        caller.tries_with(failed, health),
        health,
        now=now,
        chance=caller.chance(),
        is_fallback=caller.way.place.is_fallback,
        still_runs=still_runs,
    )
    caller.record(failed, decision, still_runs=still_runs)
    match decision:
        case Retry(wait):
            # The time that it has taken to gather the facts is part of the wait.
            return Retry(max(failed.ended + wait - now, 0))
        case WaitForEndpoint():
            # In an outage the next attempt waits for a permit, or ends with `EndpointIsDown` for a fallback.
            await caller.wait_for_endpoint()
            return Retry(0)
        case Pause(wait):
            await caller.wait_out_limit(failed.failure, wait)
            return Retry(0)
        case Reroute():
            return Retry(0)
        case _:
            return caller.end(failed.failure, decision)
