"""Format 1 kept answers without their requests. Its task gives the requests back when it next runs."""

from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..checkpoint import calls, submissions
from ..checkpoint.calls import Asker
from ..checkpoint.database import Checkpoint
from ..job.resolve import parts_of
from ..tasks.sequence import SequenceTask
from .plan import Plan
from .replay import Question, request_of
from .routes import Route


def store_earlier_replies(db: Checkpoint, plan: Plan, version: str) -> None:
    """Of prompts and prompt steps. A request with attachments is not known, as the files may have changed."""
    parts = list(parts_of(plan.job.settings.task))
    if any(part.attachments for part in parts) or not any(part.prompt for part in parts):
        return
    for row in calls.rows_run_by(db, version):
        for route, name, steps, output in _outputs(db, plan.main, row):
            if not route.prompt:
                continue
            if not (request := request_of(row.scope, Question(route.prompt, steps), row.input)):
                continue
            if output is None:
                submissions.set_request(db, row.work_id, request)
            else:
                text = output if route.settings.output else jsontext.loads(output)
                asker = Asker(row.key, name, row.row, row.work_id)
                db.execute(calls.PUT_CALL, (request, *asker, row.run_id, text, None))


def _outputs(
    db: Checkpoint, main: Route, row: calls.EarlierRow
) -> Iterator[tuple[Route, str, dict[str, Any] | None, str | None]]:
    """Each route, its step's name, the outputs before it, and its own. A submitted row has no output."""
    if not isinstance(main.task, SequenceTask):
        if row.output or row.is_submitted:
            yield main, "task", None, row.output
        return
    outputs: dict[str, Any] = {}
    for name, state, output, fallback in calls.named_steps(db, row.work_id, row.version):
        if state == "done" and not fallback:
            yield main.task.chains[name].main, name, dict(outputs), output
        outputs[name] = jsontext.loads(output) if state == "done" else None
