"""`resolve --from`: the output cells that a person has changed, as answers that fit the schema."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from .. import jsontext
from ..checkpoint import outcomes, versions
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import Failure, UsageError
from ..job.input_settings import InputSettings
from ..job.row import find_column
from ..text import one_line, plural
from .cell_values import AnswerReader, is_respelled
from .edited_file import CellChange, EditedFile, EditedRow

_PROBLEMS_LISTED = 20


@dataclass
class Corrections:
    # JSON, by row.
    outputs: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Problem(Exception):
    """Why a line cannot be taken as it is, and what to do about it."""


def _out_of_date(row: EditedRow) -> _Problem:
    what = "input" if row.has_new_input else "answer"
    return _Problem(f"its {what} has changed since the export, so this line is out of date. Export it again.")


def read_corrections(
    db: Checkpoint, batch: StoredBatch, path: Path, settings: InputSettings, *, as_typed: bool
) -> Corrections:
    """Raises UsageError, naming the lines, unless every edit can be taken."""
    file, problems = EditedFile(db, batch, path, settings), []
    reader = _Reader(db, batch, file, as_typed)
    for row in file.rows():
        try:
            reader.take(row)
        except _Problem as problem:
            problems.append(f"  line {row.line}, {one_line(row.item.key, 80)}: {problem}")
    if problems:
        more = len(problems) - _PROBLEMS_LISTED
        lines = [*problems[:_PROBLEMS_LISTED], *([f"  and {more:,} more"] if more > 0 else ())]
        start = (
            f"Nothing was recorded. Fix or delete {plural(len(problems), 'line')} of {path}, and try again:"
        )
        raise UsageError("\n".join([start, *lines]))
    found = reader.found
    if reader.stale:
        found.notes.append(
            f"{plural(len(reader.stale), 'row')} left out, with a newer input or answer than at the export: "
            f"{one_line(', '.join(reader.stale), 200)}."
        )
    if reader.mangled_inputs:
        found.notes.append(
            f"{plural(len(reader.mangled_inputs), 'input cell')} changed as a spreadsheet would change them, "
            f"as in {reader.mangled_inputs[0]}. The input stays as it was."
        )
    found.notes += file.notes()
    found.notes.append(
        f"{plural(len(found.outputs), 'row')} answered by a person."
        if found.outputs
        else f"{path.name} has no new answer."
    )
    return found


class _Reader:
    def __init__(self, db: Checkpoint, batch: StoredBatch, file: EditedFile, as_typed: bool) -> None:
        self._db, self._batch, self._file, self._as_typed = db, batch, file, as_typed
        schema = versions.answer_terms(db, batch.version).schema
        self._answers = AnswerReader(schema, lambda name: outcomes.example_of(db, batch, name))
        self.found, self.stale, self.mangled_inputs = Corrections(), list[str](), list[CellChange]()

    def take(self, row: EditedRow) -> None:
        edits = self._real_edits(row)
        is_stale = row.has_new_input or row.has_new_answer
        try:
            output = self._output(row, edits) if edits else None
        except Failure as failure:
            raise _out_of_date(row) if is_stale else _Problem(f"{one_line(failure.message, 400)}.") from None
        if is_stale:
            if output:
                raise _out_of_date(row)
            self.stale.append(row.item.key)
        if not row.has_new_input:
            self._check_inputs(row, has_answer=bool(output))
        if row.status is not None and not (output and row.status == "succeeded"):
            raise _Problem(
                f"_status is {row.status!r}, and a file cannot set it. Put {row.item.status!r} back, and "
                "fill in an answer or use `resolve KEY --done`, `resolve KEY --skip` or `retry --key KEY`."
            )
        if output:
            self._check_unstamped(row, edits)
            self.found.outputs[row.item.row] = output
            self.found.notes += (f"{row.item.key}: {edit}" for edit in edits)

    def _real_edits(self, row: EditedRow) -> list[CellChange]:
        edits = []
        for change in row.answers:
            if change.is_deliberate or self._as_typed:
                edits.append(change)
            elif not is_respelled(row.item.output, change):
                self.found.notes.append(f"{row.item.key}: {change.mangled_note}")
        return edits

    def _output(self, row: EditedRow, edits: list[CellChange]) -> str | None:
        """None if the cells only say in other words what the row has already. Raises Failure."""
        output = self._answers.edited(row.item.output, edits)
        was, now = (jsontext.canonical(jsontext.loads(text)) for text in (row.item.output or "null", output))
        return None if was == now else output

    def _check_inputs(self, row: EditedRow, *, has_answer: bool) -> None:
        for change in row.inputs:
            if not change.is_deliberate:
                self.mangled_inputs.append(change)
            elif find_column(change.of, self._batch.layout.hidden):
                self.found.notes.append(f"{row.item.key}: {change} is not applied: it is an ignored input.")
            elif self._file.is_failure_file and not has_answer:
                self.found.notes.append(f"{row.item.key}: {change} is left for `retry --from`.")
            else:
                raise _Problem(
                    f"{change} changes the input, and `resolve` takes only answers. Put it back or delete "
                    "that column; to change a row, edit the input and run again."
                )

    def _check_unstamped(self, row: EditedRow, edits: list[CellChange]) -> None:
        """With no stamp, a cell that differs is an edit only if the row has had no other answer."""
        if row.stamp or self._as_typed or (self._file.is_failure_file and not row.item.output):
            return
        if row.item.key in self._answered_twice:
            raise _Problem(
                f"{edits[0]} may be an older answer and no edit, which only `_stamp` could tell. Export the "
                "row again with --where, or add --as-typed if the answer is yours."
            )

    @cached_property
    def _answered_twice(self) -> set[str]:
        return outcomes.keys_with_earlier_answers(self._db)
