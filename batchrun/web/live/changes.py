"""What the page's buttons do. Each is a command, which is put to the person before it is started."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ... import jsontext
from ...checkpoint import outcomes
from ...checkpoint.inbox import Word
from ...checkpoint.search import results_at
from ...engine.rulings import rulings_on
from ...errors import PERSON_TYPES, UsageError
from ...review.live import live_status
from ...sinks.failures import write_failures
from ...sinks.results import Result
from ...text import one_line, plural
from .rows import answer_form, input_cells, rows_now
from .visit import ROWS_SHOWN, BatchVisit

# The seconds that a request waits for its command, so that a refusal comes while the form is still there.
PATIENCE = 2


@dataclass
class Change:
    # As on a button: `Retry 3 rows`.
    title: str
    # What it will cost or do. None if it does neither, and so needs no second thought.
    warning: str | None
    # The command's name and arguments, and its standard input.
    words: list[str]
    given: str = ""
    rows: Sequence[Result] = ()
    notes: Sequence[str] = ()
    # The holder of the job's lock, where the change is meant for one run alone.
    run: str | None = None
    patience: float = PATIENCE

    @property
    def digest(self) -> str:
        """A person's yes is for exactly what they were shown."""
        shown = [(row.row, row.status, row.error) for row in self.rows]
        return jsontext.digest([self.title, shown, self.notes, self.run])


def carry_out(at: BatchVisit) -> web.Response:
    name, form = at.visit.path["change"], at.visit.given
    if name not in _CHANGES:
        raise web.HTTPNotFound()
    with at.db.transaction():
        change = _CHANGES[name](at)
    back = form.get("back", "")
    back = back if re.fullmatch(r"/jobs/[!-~]*", back) else at.url()

    def ask(status: int, problem: str) -> web.Response:
        return at.page(
            "confirm.html",
            status,
            name=name,
            change=change,
            rows=change.rows[:ROWS_SHOWN],
            form={name: value for name, value in form.items() if name not in ("confirmed", "screens")},
            # How far back in the browser's history the form is.
            screens=at.visit.number("screens", 0) + 1,
            back=back,
            problem=problem,
        )

    if change.warning and "confirmed" not in form:
        return ask(200, "")
    if change.warning and form["confirmed"] != change.digest:
        return ask(409, "Things have changed since you were asked, so nothing was done. Look again.")
    command = at.visit.site.commands.start(at.folder, change.title, change.words, change.given)
    command.ended.wait(change.patience)
    if command.was_refused:
        at.visit.site.commands.dismiss(command.number)
        return ask(409, command.output)
    return web.Response(status=303, headers={"Location": back})


def _chosen(at: BatchVisit, is_fit: Callable[[Result], bool], needs: str) -> list[Result]:
    """Of the one row that the form names, or else of those that match its filter."""
    numbers = [at.visit.number("row", 0)] if "row" in at.visit.given else rows_now(at)
    if chosen := list(filter(is_fit, results_at(at.db, at.batch, numbers))):
        return chosen
    raise UsageError(f"No such row {needs} now, so nothing was done.")


def _one(at: BatchVisit, is_fit: Callable[[Result], bool], needs: str) -> Result:
    if "row" not in at.visit.given:
        raise UsageError("This is done for one row at a time. Open the row first.")
    return _chosen(at, is_fit, needs)[0]


def _named(rows: Sequence[Result]) -> str:
    return f"1 row ({one_line(rows[0].key, 40)})" if len(rows) == 1 else plural(len(rows), "row")


_COSTS = "The job runs as it is now. Its calls may cost money, and its actions are real."
_AS_DONE = "You are saying that it has happened. It will not be run again."


def _retry(at: BatchVisit) -> Change:
    """Failed rows, with the cells that the form has changed. The file pins down which rows they are."""
    is_one = "row" in at.visit.given
    rows = _chosen(
        at,
        # A row that could not be read fails again unless it is edited.
        lambda row: (
            row.status == "failed" and row.error_type not in PERSON_TYPES and (is_one or row.step != "input")
        ),
        "has a failure that a retry could mend",
    )
    edited, notes = rows, []
    if is_one:
        values = jsontext.loads(rows[0].input)
        for number, (name, was) in enumerate(input_cells(at.batch, rows[0].input).items()):
            now = at.visit.given.get(f"cell.{number}", was).replace("\r\n", "\n")
            if now != was:
                values[name] = now
                notes.append(f"{name} becomes: {now}")
        edited = [rows[0]._replace(input=jsontext.dumps(values))]
    file = io.StringIO()
    write_failures(file, edited, at.batch.layout)
    words = ["retry", "--from=-", "--as-typed", at.reference]
    return Change(f"Retry {_named(rows)}", _COSTS, words, file.getvalue(), rows, notes)


def _run_again(at: BatchVisit) -> Change:
    """One row, whatever became of it."""
    rows = [_one(at, lambda row: row.error_type != "NeedsApproval", "can be run again")]
    warning = f"It gets a fresh answer. {_COSTS}"
    if rows[0].error_type in PERSON_TYPES:
        warning = "This row may have acted already. If it has, its action is done a second time."
    words = ["retry", f"--key={rows[0].key}", at.reference]
    return Change(f"Run {_named(rows)} again", warning, words, rows=rows)


def _resume(at: BatchVisit) -> Change:
    pending = outcomes.totals(at.db, at.batch).counts["pending"]
    if not pending:
        raise UsageError("No row is pending now, so nothing was done.")
    return Change(f"Run {plural(pending, 'pending row')}", _COSTS, ["resume", at.reference])


def _stop(at: BatchVisit) -> Change:
    live = live_status(at.folder, at.batch.name)
    if live["rate"] is None:
        raise UsageError("No run is at work on this batch now, so nothing was done.")
    title, options = "Stop the run", []
    warning = "No new call starts, and those in flight get time to finish. The other rows can be run later."
    if "now" in at.visit.given:
        title, options = "Stop the run at once", ["--now"]
        warning = (
            f"The calls of {plural(len(live['in_flight']), 'row')} are cut off. "
            "They may have to be paid for again, and an action that is under way is left in doubt."
        )
    return Change(title, warning, ["stop", *options, "--", at.folder.name], run=at.folder.holder())


def _resolve(at: BatchVisit, word: Word, warning: str) -> Change:
    rows = _chosen(at, lambda row: row.status == "failed", "has failed")
    words = _resolve_words(at, rows, word)
    title = f"Mark {_named(rows)} as done" if word is Word.DONE else f"Skip {_named(rows)}"
    return Change(title, warning, words, rows=rows)


def _answer(at: BatchVisit) -> Change:
    row = _one(at, lambda row: True, "is in the batch")
    if at.visit.given.get("was") != jsontext.digest(row.output):
        raise UsageError("The row has changed since you opened it, so nothing was recorded. Reload it.")
    output = answer_form(at, row.output).output_from(at.visit.given)
    words = _resolve_words(at, [row], Word.ANSWER, output)
    title = f"Answer {_named([row])}"
    if row.error_type in PERSON_TYPES:
        return Change(
            title, _AS_DONE, words, rows=[row], notes=[f"The output becomes: {jsontext.dumps(output)}"]
        )
    # It has been checked and can be taken back, so the next row need not wait for it.
    return Change(title, None, words, patience=0)


def _undo(at: BatchVisit) -> Change:
    row = _one(at, lambda row: True, "is in the batch")
    return Change(f"Take back the answer for {_named([row])}", None, _resolve_words(at, [row], Word.UNDO))


def _resolve_words(at: BatchVisit, rows: Sequence[Result], word: Word, output: Any = None) -> list[str]:
    """Whatever `resolve` would refuse is refused here, while the form is still there."""
    keys = [row.key for row in rows]
    rulings, _ = rulings_on(at.db, at.batch, keys, (), word, output)
    if others := {ruling.row for ruling in rulings} - {row.row for row in rows}:
        raise UsageError(
            f"Row {min(others):,} has the same key and would get this instead, so nothing was recorded. "
            "Fix or skip that row first."
        )
    option = f"--output={jsontext.dumps(output)}" if word is Word.ANSWER else f"--{word.name.lower()}"
    return ["resolve", option, "--", *keys, at.reference]


def _decide(at: BatchVisit, verdict: str, warning: str) -> Change:
    rows = _chosen(at, lambda row: row.error_type == "NeedsApproval", "waits for approval")
    reason = at.visit.given.get("reason", "").strip() if verdict == "deny" else ""
    options = [f"--reason={reason}"] if reason else []
    words = [verdict, *options, "--", *(row.key for row in rows), at.reference]
    return Change(f"{verdict.capitalize()} {_named(rows)}", warning, words, rows=rows)


_CHANGES: dict[str, Callable[[BatchVisit], Change]] = {
    "retry": _retry,
    "again": _run_again,
    "resume": _resume,
    "stop": _stop,
    "answer": _answer,
    "undo": _undo,
    "done": lambda at: _resolve(at, Word.DONE, _AS_DONE),
    "skip": lambda at: _resolve(at, Word.SKIP, "It is left undone, and no longer counts as failed."),
    "approve": lambda at: _decide(
        at, "approve", "The action goes ahead: at once during a run, and otherwise when the batch is resumed."
    ),
    "deny": lambda at: _decide(
        at, "deny", "The action is not done. An agent is told and goes on; any other row is skipped."
    ),
}
