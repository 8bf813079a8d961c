"""`retry --from`: the rows of an edited failure file, and the fixes to their input."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import jsontext
from ..checkpoint import answers
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.fixes import Edits, Fix
from ..errors import PERSON_TYPES, UsageError
from ..job.input_settings import InputSettings
from ..job.row import find_column
from ..text import plural
from .edited_file import EditedFile, EditedRow


def read_edits(
    db: Checkpoint, batch: StoredBatch, path: Path, settings: InputSettings, *, as_typed: bool
) -> Edits:
    edits, file, settled = Edits(), EditedFile(db, batch, path, settings), 0
    answered = answers.answered_rows(db, batch)
    for row in file.rows("failed"):
        item = row.item
        if item.status not in ("failed", "pending"):
            settled += 1
            edits.notes += _unapplied(row, has_persons_answer=item.row in answered)
            continue
        _refuse_outcomes(row, path)
        if item.error_type in PERSON_TYPES:
            ways = (
                "`approve` or `deny`" if item.error_type == "NeedsApproval" else "`resolve` or `retry --key`"
            )
            edits.notes.append(f"{item.key}: left out, as it is {item.error_type}. Use {ways}.")
        else:
            _take(row, batch, edits, as_typed)
    if settled:
        edits.notes.append(f"{plural(settled, 'row')} of {path.name} left out: no longer failed.")
    edits.notes += file.notes()
    return edits


def _unapplied(row: EditedRow, *, has_persons_answer: bool) -> Iterator[str]:
    """The edits to a row that is not to run."""
    key, status = row.item.key, row.item.status
    for change in row.inputs:
        if change.is_deliberate:
            yield f"{key}: {change} is not applied, as the row is {status}."
    if row.status is not None:
        yield f"{key}: _status {row.status!r} is not applied; use `resolve KEY --done` or `--skip`."
    if has_persons_answer and row.answers:
        yield f"{key}: keeps the answer that a person has given; only `resolve` changes it."
        return
    for change in row.answers:
        if change.is_deliberate:
            yield f"{key}: {change} is not applied; answers are for `resolve --from`."


def _refuse_outcomes(row: EditedRow, path: Path) -> None:
    """A run would pay for an answer that the person has just given."""
    place = f"{path}, line {row.line}"
    if answer := next((each for each in row.answers if each.is_deliberate), None):
        raise UsageError(
            f"{place}: {answer} changes an answer, and `retry` takes only changes to the input. Nothing was "
            f"run. To record the answers first: batchrun resolve --from {shlex.quote(str(path))}"
        )
    if row.status is not None:
        raise UsageError(
            f"{place}: _status is {row.status!r}, and a file cannot set it. Nothing was run. Delete that "
            "column, and use `resolve KEY --done` or `resolve KEY --skip`."
        )


def _take(row: EditedRow, batch: StoredBatch, edits: Edits, as_typed: bool) -> None:
    item, changes = row.item, []
    values, fixed = item.input_values(), jsontext.loads(item.input)
    for change in row.inputs:
        if find_column(change.of, batch.layout.hidden):
            edits.notes.append(f"{item.key}: {change} is not applied: input.ignore hides it from the task.")
        elif not as_typed and change.looks_mangled:
            edits.notes.append(f"{item.key}: {change.mangled_note}")
        else:
            fixed[change.of] = _typed(change.now, values.get(change.of or "", ""))
            changes.append(str(change))
    edits.notes += (f"{item.key}: {change}" for change in changes)
    if changes:
        if batch.layout.has_text_cells:  # A row that was too short gets its missing cells.
            shown = [name for name in batch.layout.columns if not find_column(name, batch.layout.hidden)]
            fixed = dict.fromkeys(shown, "") | fixed
        edits.fixes.append(Fix(item.row, item.key, jsontext.dumps(fixed), changes))
    if changes or item.step != "input":
        edits.rows.append(item.row)
    else:
        edits.notes.append(f"{item.key}: left out, as it could not be read and is not edited.")


def _typed(cell: str, was: Any) -> Any:
    """Where JSON input held a number, a list or the like, so does the fix."""
    if not isinstance(was, str):
        with contextlib.suppress(ValueError, RecursionError):
            return jsontext.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell or "null")
    return cell
