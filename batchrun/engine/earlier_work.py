"""Bring the record of earlier work up to date with what today's task says of it."""

import time
from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..checkpoint import actions, calls, submissions, versions
from ..checkpoint.actions import Action, ActionState, ActionStore, Identity
from ..checkpoint.calls import Asker
from ..checkpoint.database import Checkpoint
from ..checkpoint.keys import row_idempotency_key, step_idempotency_key
from ..job.task_parts import parts_of
from ..tasks.prompt.replies import Question, request_of
from ..tasks.sequence import SequenceWorkflow
from ..tasks.steps import Step
from .plan import Plan


def store_replies(db: Checkpoint, plan: Plan, version: str) -> None:
    """Format 1 kept answers without their requests. Its task gives those back when it next runs.

    That is for prompts and prompt steps. One with attachments is not known, as the files may have changed.
    """
    if not versions.is_from_format_1(db, version):
        return
    parts = list(parts_of(plan.job.settings.task))
    if any(part.attachments for part in parts) or not any(part.prompt for part in parts):
        return
    for row in calls.rows_run_by(db, version):
        for step, name, outputs, output in _outputs(db, plan.step, row):
            if not step.prompt:
                continue
            if not (request := request_of(row.scope, Question(step.prompt, outputs), row.input)):
                continue
            if output is None:
                submissions.set_request(db, row.work_id, request)
            else:
                text = output if step.main.settings.output else jsontext.loads(output)
                asker = Asker(row.key, name, row.row, row.work_id)
                db.execute(calls.PUT_CALL, (request, *asker, row.run_id, text, None, None))


def record_actions(db: Checkpoint, plan: Plan, version: str) -> bool:
    """A task or step that is marked `idempotent: false` only now has acted on the rows that it finished.

    Returns whether there were any.
    """
    marked = {
        step.name: step
        for step in plan.steps
        if step.kind in ("task", "step") and not step.main.settings.idempotent
        if not actions.is_on_record(db, step.kind, step.name, step.code_digest)
    }
    store, has_found = ActionStore(db), False
    for row in calls.rows_run_by(db, version) if marked else ():
        for step, name, _, output in _outputs(db, plan.step, row):
            if output is None or step.name not in marked:
                continue
            digest, _, occurrence = name.partition(":")[2].partition(":")
            key = None if row.key_column is None else row.key
            row_key = row_idempotency_key(plan.job.name, row.scope, key, row.digest, row.occurrence)
            identity = Identity(
                next(store.identity_ids),
                row.scope,
                key,
                row.key_column,
                row.content_id,
                row.occurrence,
                row_key,
            )
            action = Action(
                step.kind,
                step.name,
                step.name,
                digest,
                int(occurrence or 1),
                id=next(store.action_ids),
                identity_id=identity.id,
                work_id=row.work_id,
                at=row.finished_at or time.time(),
                state=ActionState.DONE,
                idempotency_key=step_idempotency_key(row_key, name),
                row_idempotency_key=row_key,
                row=row.input,
                row_digest=row.digest,
                output=output,
            )
            db.execute(actions.PUT_IDENTITY, identity)
            db.execute(actions.PUT_ACTION, action)
            has_found = True
    return has_found


def note_code(db: Checkpoint, plan: Plan) -> None:
    """What each action runs today is what it is known by if it is renamed tomorrow."""
    for step in plan.steps:
        if step.acts:
            actions.set_code(db, step.kind, step.name, step.code_digest)


def _outputs(
    db: Checkpoint, task: Step, row: calls.EarlierRow
) -> Iterator[tuple[Step, str, dict[str, Any] | None, str | None]]:
    """Each step, its name, the outputs before it, and its own. A submitted row has no output."""
    if not isinstance(task.main, SequenceWorkflow):
        if row.output or row.is_submitted:
            yield task, "task", None, row.output
        return
    outputs: dict[str, Any] = {}
    for name, state, output, fallback in calls.named_steps(db, row.work_id, row.version):
        if state == "done" and not fallback:
            yield task.main.steps[name.partition(":")[0]], name, dict(outputs), output
        outputs[name] = jsontext.loads(output) if state == "done" else None
