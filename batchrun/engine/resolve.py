"""`resolve`: a person's word on failed rows."""

import shlex
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..checkpoint import batches, identities, input_rows, outcomes
from ..checkpoint.actions import Action, ActionState, ActionStore
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.history import History, Record
from ..checkpoint.journal import Journal
from ..errors import Failure, UsageError
from ..events import Event, EventKind
from ..job.storable import storable


def resolve_items(
    db: Checkpoint,
    batch: StoredBatch,
    keys: Collection[str],
    errors: Collection[str],
    *,
    done: bool,
    output: Any,
) -> list[str]:
    """Those that match every choice that is made. Returns what to say of it."""
    items, unfinished = _chosen(History(db, batch), batch, keys, errors), []
    try:
        given = None if output is None else storable(output)
    except Failure as failure:
        raise UsageError(f"--output: {failure.message}.") from None
    with db.transaction():
        input_rows.use_batch(db, batch)
        identities.link_rows(db, batches.lineage_of(db, batch).name, batch.layout)
        store = ActionStore(db)
        journal = Journal(db, batches.begin_run(db, batch, "resolve"), batch.version)
        for item in items:
            actions = store.actions(item["row"])
            if done:
                _mark_done(db, journal, item, actions, given)
            else:
                _mark_skipped(journal, item, actions)
            if done and given is None and any(_is_open(item, a) and a.kind != "task" for a in actions):
                unfinished.append(item["key"])
            action = f"marked {'done' if done else 'skipped'} by hand"
            journal.event(Event(EventKind.RESOLVE, "task", action, time.time(), item["work_id"], item["key"]))
        journal.commit()
        batches.end_run(db, journal.run_id)
    db.sync()
    subject = f"{items[0]['key']} is" if len(items) == 1 else f"{len(items):,} rows are"
    notes = [f"{subject} marked {'done' if done else 'skipped'}."]
    if unfinished:
        choices = shlex.join(word for key in unfinished for word in ("--key", key))
        notes.append(
            f"Steps after the action have not run. To run them, but not the action: batchrun retry {choices}"
        )
    return notes


def _is_asked(item: Record, action: Action) -> bool:
    is_this_rows = action.work_id == item["work_id"] and item["error_type"] == "NeedsApproval"
    return action.state is ActionState.ASKED and is_this_rows


def _is_open(item: Record, action: Action) -> bool:
    return action.state is ActionState.INTENDED or _is_asked(item, action)


def _chosen(
    history: History, batch: StoredBatch, keys: Collection[str], errors: Collection[str]
) -> list[Record]:
    failed = history.failed_items(keys)
    # An input may repeat a key. Its first failed row is the one that is meant.
    by_key = {item["key"]: item for item in reversed(failed)}
    for key in keys:
        if key not in by_key:
            items = history.items(key)
            state = f"is {items[0]['status']}, not failed" if items else f"is not in batch {batch.name}"
            raise UsageError(f"Key {key!r} {state}. `batchrun failures` lists the keys that can be resolved.")
    chosen = [by_key[key] for key in dict.fromkeys(keys)] if keys else failed
    if errors and not (chosen := [item for item in chosen if item["error_type"] in errors]):
        raise UsageError(
            f"No such row of batch {batch.name} has failed as {' or '.join(errors)}. "
            "`batchrun failures` lists the types."
        )
    return chosen


def _mark_done(
    db: Checkpoint, journal: Journal, item: Record, actions: Sequence[Action], given: str | None
) -> None:
    if given is None and item["error_type"] == "Repeat":
        given = _earlier_result(db, actions)
    for action in _now_done(item, actions):
        if action.kind == "task":
            journal.put_action(action._replace(state=ActionState.CONFIRMED, output=given))
        elif action.state is ActionState.HELD:
            journal.put_action(action._replace(state=ActionState.WAIVED))
        else:  # the person's output is the item's, and so no tool's or step's
            journal.put_action(action._replace(state=ActionState.CONFIRMED))
    status = "retried" if item["attempts"] > 1 else "succeeded"
    journal.good(
        item["work_id"], (item["attempts"], 0, 0, 0, None, None), status, given or "null", None, False
    )


def _earlier_result(db: Checkpoint, actions: Sequence[Action]) -> str | None:
    for action in reversed(actions):
        if action.has_happened:
            output = action.output if action.kind == "task" else outcomes.output_of(db, action.work_id)
            if output is not None:
                return output
    return None


def _now_done(item: Record, actions: Sequence[Action]) -> Iterator[Action]:
    """The actions that a later run of this row must take for done."""
    finished = {action.name for action in actions if action.has_happened}
    for action in actions:
        is_this_rows = action.work_id == item["work_id"]
        match action.state:
            case ActionState.INTENDED:
                # The person has seen the row as it is now, so an edit since the doubt asks nothing more.
                yield action._replace(row=item["input"], row_digest=item["digest"])
            case ActionState.HELD if item["error_type"] == "Repeat":
                yield action
            case ActionState.ASKED if _is_asked(item, action):
                yield action
            case ActionState.NOT_DONE if is_this_rows and action.name not in finished:
                yield action
            case ActionState.DONE if is_this_rows and action.kind == "task":  # its output was rejected
                yield action


def _mark_skipped(journal: Journal, item: Record, actions: Sequence[Action]) -> None:
    """A doubt stays on record, since skipping does not say whether it happened."""
    for action in actions:
        if action.state is ActionState.HELD and item["error_type"] == "Repeat":
            journal.put_action(action._replace(state=ActionState.DECLINED))
        elif _is_asked(item, action):
            journal.put_action(action._replace(state=ActionState.DENIED))
    reason = f"resolved by hand after {item['error_type']}"
    journal.no_result(
        item["work_id"], (item["attempts"], 0, 0, 0, None, None), "skipped", "Skip", reason, False
    )
