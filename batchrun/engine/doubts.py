"""Before a step goes on or ends, find out whether the actions that were cut off in it have happened."""

from ..errors import Failure
from . import actions
from .caller import Caller
from .failed_call import FailedCall
from .outcome import GaveUp, Outcome


async def account_for_actions(caller: Caller, failed: FailedCall) -> Outcome | None:
    """Returns None only if nothing that the failed call may have done stands in the way of another."""
    item, outcome = caller.item, None
    try:
        if item.has_actions and item.actions.repeat:
            raise item.actions.repeat
        if item.has_actions and actions.cut_off(item):
            failed.note("find out whether it happened")
            outcome = await caller.finished_action(failed.failure)
    except Failure as question:
        caller.count_attempt()
        return caller.give_up(question)
    if outcome:
        caller.count_attempt()
    return outcome


async def open_doubt(caller: Caller, cause: Failure | None) -> GaveUp | None:
    """A doubt about an action outranks any other ending, and no fallback may hide it."""
    if caller.item.has_actions or caller.item.was_in_doubt:
        try:
            await actions.settle_all(caller.item, cause, leaving=caller.step_run.name)
        except Failure as doubt:
            return caller.give_up(doubt)
    return None
