"""`resolve`: turn a person's word on rows into a message for the job's writer. Nothing is written here."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .. import jsontext
from ..checkpoint import batches, identities, input_rows, outcomes, versions
from ..checkpoint.actions import Action, ActionState, ActionStore
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.inbox import Ruling, Word
from ..checkpoint.resolutions import Target, targets
from ..errors import Failure, UsageError
from ..job.storable import storable
from .answers import judge_for

_SAID = {
    Word.ANSWER: "answered by a person",
    Word.UNDO: "back with the task's own outcome",
    Word.DONE: "marked done",
    Word.SKIP: "marked skipped",
}


def word_for(done: bool | None, output: Any, undo: bool) -> Word:
    match None if done is None else bool(done), output is not None, bool(undo):
        case (None, True, False):
            return Word.ANSWER
        case (None, False, True):
            return Word.UNDO
        case (True, _, False):
            return Word.DONE
        case (False, False, False):
            return Word.SKIP
    raise UsageError("Give one of --output with your answer, --done, --skip and --undo.")


def rulings_on(
    db: Checkpoint,
    batch: StoredBatch,
    keys: Collection[str],
    errors: Collection[str],
    word: Word,
    output: Any,
) -> tuple[list[Ruling], list[str]]:
    """For the rows that match every choice that is made. Also returns what to say of it."""
    given = _checked(db, batch, output) if output is not None else None
    chosen, store = _chosen(db, batch, keys, errors, word), _actions_of(db, batch)
    rulings, unfinished = [], []
    for target in chosen:
        actions = store.actions(target.row)
        if word is Word.ANSWER:
            actions = _not_waiting(actions)
        # To call a result done is to vouch for it.
        if word is Word.DONE and (answer := given or target.output):
            rulings.append(_ruling(db, target, actions, Word.ANSWER, answer))
            continue
        if word is Word.DONE and target.status == "pending" and not actions:
            # There is no action on record to mark as done, so a redo would carry it out.
            raise UsageError(
                f"Key {target.key!r} has not run yet. Give its result with --output, or use --skip. "
                "Nothing was recorded."
            )
        rulings.append(_ruling(db, target, actions, word, given))
        if word is Word.DONE and any(_is_open(target, each) and each.kind != "task" for each in actions):
            unfinished.append(target.key)
    subject = f"{chosen[0].key} is" if len(chosen) == 1 else f"{len(chosen):,} rows are"
    notes = [f"{subject} {_SAID[Word.ANSWER if given else word]}."]
    if unfinished:
        choices = shlex.join(part for key in unfinished for part in ("--key", key))
        notes.append(
            f"Steps after the action have not run. To run them, but not the action: batchrun retry {choices}"
        )
    return rulings, notes


def rulings_for_answers(db: Checkpoint, batch: StoredBatch, outputs: Mapping[int, str]) -> list[Ruling]:
    """`outputs` are by row, as JSON that has been checked."""
    store = _actions_of(db, batch)
    return [
        _ruling(db, target, _not_waiting(store.actions(target.row)), Word.ANSWER, outputs[target.row])
        for target in targets(db, batch, "row", outputs)
    ]


def _not_waiting(actions: Sequence[Action]) -> list[Action]:
    """An answer alone leaves an approval open. Only `--done` says that the action was done by hand."""
    return [each for each in actions if each.state not in (ActionState.ASKED, ActionState.APPROVED)]


def _actions_of(db: Checkpoint, batch: StoredBatch) -> ActionStore:
    input_rows.use_batch(db, batch)
    identities.link_rows(db, batches.lineage_of(db, batch).name, batch.layout)
    return ActionStore(db)


def _checked(db: Checkpoint, batch: StoredBatch, output: Any) -> str:
    try:
        text = storable(output)
    except Failure as failure:
        raise UsageError(f"--output: {failure.message}.") from None
    if problem := judge_for(versions.answer_terms(db, batch.version).schema)(jsontext.loads(text)):
        raise UsageError(f"--output does not fit task.output: {problem}. Nothing was recorded.")
    return text


def _chosen(
    db: Checkpoint, batch: StoredBatch, keys: Collection[str], errors: Collection[str], word: Word
) -> list[Target]:
    chosen = _by_key(db, batch, keys, word) if keys else targets(db, batch, "error_type", errors)
    if errors:
        chosen = [each for each in chosen if each.status == "failed" and each.error_type in errors]
    if not chosen:
        raise UsageError(
            f"No such row of batch {batch.name} has failed as {' or '.join(errors)}. "
            "`batchrun failures` lists the types."
        )
    for target in chosen:
        if word is Word.UNDO and not target.given_by:
            raise UsageError(
                f"Key {target.key!r} has no answer by a person to take back. To run it again, use "
                "`batchrun retry --key`."
            )
    return chosen


def _by_key(db: Checkpoint, batch: StoredBatch, keys: Collection[str], word: Word) -> list[Target]:
    found = defaultdict(list)
    for target in targets(db, batch, "key", keys):
        found[target.key].append(target)
    for key in keys:
        if key not in found:
            raise UsageError(
                f"Key {key!r} is not in batch {batch.name}. `batchrun failures` lists the failed ones."
            )

    def is_meant(target: Target) -> bool:
        """An input may repeat a key."""
        return bool(target.given_by) if word is Word.UNDO else target.status == "failed"

    return [next(filter(is_meant, found[key]), found[key][0]) for key in dict.fromkeys(keys)]


def _ruling(
    db: Checkpoint, target: Target, actions: Sequence[Action], word: Word, output: str | None
) -> Ruling:
    if word is Word.DONE and target.error_type == "Repeat":
        output = _earlier_result(db, actions)
    if word is Word.SKIP:
        changed = _skipped(target, actions)
    elif word is Word.UNDO:
        changed = _reopened(target, actions)
    elif target.output is None:
        answer = output if word is Word.ANSWER else None
        changed = (each._replace(answer=answer) for each in _done(target, actions, output))
    else:
        changed = (_with_answer(each, output) for each in _settled_by_answer(target, actions))
    return Ruling(target.row, word, output, target.finished_at, list(changed))


def _is_asked(target: Target, action: Action) -> bool:
    is_this_rows = action.work_id == target.work_id and target.error_type == "NeedsApproval"
    return action.state is ActionState.ASKED and is_this_rows


def _is_open(target: Target, action: Action) -> bool:
    return action.state is ActionState.INTENDED or _is_asked(target, action)


def _done(target: Target, actions: Sequence[Action], output: str | None) -> Iterator[Action]:
    for action in _now_done(target, actions):
        if action.kind == "task":
            yield action._replace(state=ActionState.CONFIRMED, output=output)
        elif action.state is ActionState.HELD:
            yield action._replace(state=ActionState.WAIVED)
        else:  # the person's output is the item's, and so no tool's or step's
            yield action._replace(state=ActionState.CONFIRMED)


def _settled_by_answer(target: Target, actions: Sequence[Action]) -> list[Action]:
    return [each for each in actions if target.given_by and each.answer == target.output]


def _with_answer(action: Action, answer: str | None) -> Action:
    """A task's action has the answer as its output too, and must not give the earlier one again."""
    return action._replace(answer=answer, output=answer if action.kind == "task" else action.output)


def _reopened(target: Target, actions: Sequence[Action]) -> Iterator[Action]:
    """Once the answer is taken back, nobody says that its actions have happened, nor that they have not."""
    for action in _settled_by_answer(target, actions):
        state = ActionState.HELD if action.state is ActionState.WAIVED else ActionState.INTENDED
        yield _with_answer(action, None)._replace(state=state)


def _earlier_result(db: Checkpoint, actions: Sequence[Action]) -> str | None:
    for action in reversed(actions):
        if action.has_happened:
            output = action.output if action.kind == "task" else outcomes.output_of(db, action.work_id)
            if output is not None:
                return output
    return None


def _now_done(target: Target, actions: Sequence[Action]) -> Iterator[Action]:
    """The actions that a later run of this row must take for done."""
    finished = {action.name for action in actions if action.has_happened}
    for action in actions:
        is_this_rows = action.work_id == target.work_id
        match action.state:
            case ActionState.INTENDED:
                # The person has seen the row as it is now, so an edit since the doubt asks nothing more.
                yield action._replace(row=target.input, row_digest=target.digest)
            case ActionState.HELD if target.error_type == "Repeat":
                yield action
            case ActionState.ASKED if _is_asked(target, action):
                yield action
            case ActionState.NOT_DONE | ActionState.APPROVED if is_this_rows and action.name not in finished:
                yield action
            case ActionState.DONE if is_this_rows and action.kind == "task":  # its output was rejected
                yield action


def _skipped(target: Target, actions: Sequence[Action]) -> Iterator[Action]:
    """A doubt stays on record, since skipping does not say whether it happened."""
    for action in actions:
        if action.state is ActionState.HELD and target.error_type == "Repeat":
            yield action._replace(state=ActionState.DECLINED)
        elif _is_asked(target, action):
            yield action._replace(state=ActionState.DENIED)
    yield from _reopened(target, actions)
