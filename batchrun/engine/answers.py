"""Which of the answers that people have given hold for a batch."""

import time
from collections.abc import Callable
from typing import Any

from .. import jsontext
from ..checkpoint import answers, batches, input_rows, outcomes, versions
from ..checkpoint.answers import Match
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.journal import Journal
from ..events import Event, EventKind
from ..job.load import Job
from ..job.output import schema_problem
from ..layout import Layout
from ..text import one_line, plural


def judge_for(schema: dict[str, Any] | None) -> Callable[[Any], str | None]:
    """Gives a function that says what is wrong with an answer, if anything is."""
    if not schema:
        return lambda value: None
    from jsonschema.validators import validator_for

    validator = validator_for(schema)(schema)
    if words := schema.get(versions.IN_WORDS):
        return lambda value: None if validator.is_valid(value) else str(words)
    return lambda value: schema_problem(validator, value)


def carry_answers(
    db: Checkpoint, batch: StoredBatch, *, keeps: bool, journal: Journal | None = None
) -> tuple[list[int], list[str]]:
    """Give each unchanged row its answer. Returns the work that has got one, and what to tell the user.

    An answer that the task's schema does not allow is set aside and its row runs, unless the row has it
    already and the run `keeps` earlier results. It comes back with a schema that allows it.
    """
    if not answers.has_any(db):
        return [], []
    terms, scope = versions.answer_terms(db, batch.version), batches.lineage_of(db, batch).name
    problem_with, settled, kept, aside = judge_for(terms.schema), [], list[str](), list[str]()
    rows = input_rows.rows_of(batch)
    for match in answers.matches(db, scope, rows, batch.layout, by_likeness=not terms.has_attachments):
        work_id, _, _ = outcomes.input_at(db, batch, match.row)
        present = answers.output_of(db, work_id)
        if not (problem := problem_with(jsontext.loads(match.output))):
            answers.attach(db, batch, match.row, match.answer_id)
            settled.append(work_id)
        elif present and keeps:
            kept.append(f"{match.key}: {problem}")
        else:
            answers.set_aside(db, batch, work_id)
            aside.append(f"{match.key}: {problem}")
            if journal and (present or not outcomes.has_events(db, work_id)):
                journal.event(_set_aside(match, work_id, problem))
    return settled, [
        *_note(aside, "The task answers instead; `batchrun show KEY` has what the person said"),
        *_note(kept, "Like the other results of the earlier task, they are kept"),
    ]


def _set_aside(match: Match, work_id: int, problem: str) -> Event:
    said = one_line(f"a person's answer is set aside, as it does not fit: {problem}", 300)
    return Event(EventKind.RESOLVE, "task", said, time.time(), work_id, match.key, answer=match.output)


def _note(problems: list[str], then: str) -> list[str]:
    if not problems:
        return []
    first = one_line(problems[0], 200)
    return [
        f"task.output no longer allows a person's answer in {plural(len(problems), 'row')} ({first}). {then}."
    ]


def rows_answered(db: Checkpoint, job: Job, scope: str, layout: Layout) -> list[int]:
    """Among the rows in hand, for a forecast."""
    rows = "SELECT * FROM input_rows"
    found = answers.matches(db, scope, rows, layout, by_likeness=not job.has_attachments)
    problem_with = judge_for(job.output_schema if found else None)
    return [match.row for match in found if not problem_with(jsontext.loads(match.output))]
