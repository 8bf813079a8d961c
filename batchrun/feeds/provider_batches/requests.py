"""Writing one submission's file of requests."""

import asyncio
from collections.abc import Iterable
from typing import IO, NamedTuple

from ... import jsontext
from ...checkpoint import outcomes, submissions
from ...checkpoint.calls import Asker
from ...checkpoint.submissions import Entry
from ...errors import Failure
from ...job.row import Row
from ...job.task_settings import TOKEN_CAPS
from ...models.batch_apis import BatchApi
from ...models.forms import Form
from ...models.prices import BATCH_RATE, Usage
from ...tasks.prompt.replies import Question, request_digest
from ...tasks.prompt.task import PromptTask
from ..run_state import RunState


class Written(NamedTuple):
    entries: list[Entry]
    # The rows that need no request: they have a stored reply, or fail before any call.
    local: set[int]
    # With `dedupe`, the rows whose request another row has made.
    repeats: set[int]


async def write_requests(
    file: IO[bytes], rows: Iterable[int], token: str, run: RunState, task: PromptTask, api: BatchApi
) -> Written:
    """For as many of the rows as the provider and the budget allow."""
    db, batch, replies, params = run.db, run.batch, run.replies, run.job.settings.task.params or {}
    _recall_form(run, task)
    _, dearest, longest = submissions.proven(db, batch, run.journal.version)
    longest = min([2 * longest, *(params[name] for name in params.keys() & TOKEN_CAPS)])
    (opening, between, closing), money_left = api.framing, run.budget.limit - run.budget.spent
    written, requests_out = Written([], set(), set()), submissions.requests_out(db, batch)
    for row in rows:
        work_id, key, text = outcomes.input_at(db, batch, row)
        try:
            body, _ = task.request(Row(jsontext.loads(text)))
            sent = task.model.as_sent(body)
        except Failure:
            written.local.add(row)
            continue
        request = request_digest(replies.scope, task, body)
        if _has_reply(run, task, Asker(key, "task", row, work_id), text):
            written.local.add(row)
            continue
        if replies.dedupes and request in requests_out:
            written.repeats.add(row)
            continue
        line = jsontext.encode(api.entry(f"{token}-{work_id}", sent))
        cost = task.model.pricing.cost(Usage(len(line) // 3, longest)) or 0.0
        estimate = max(cost * BATCH_RATE, dearest)
        money_left -= estimate
        if money_left < 0 or (written.entries and file.tell() + len(line) > api.most_bytes):
            break
        file.write((between if written.entries else opening) + line)
        written.entries.append(Entry(work_id, request, estimate))
        requests_out.add(request)
        if len(written.entries) % 500 == 0:
            await asyncio.sleep(0)
    file.write(closing)
    return written


def _recall_form(run: RunState, task: PromptTask) -> None:
    """Live calls learn what form the server takes, and a later run may make none before it submits."""
    model, place = task.model, (run.db, str(task.model.transport.url), run.journal.version)
    if model.form != Form():
        submissions.set_request_form(*place, jsontext.as_text(model.form[:2]))
    elif stored := submissions.request_form(*place):
        format, left_out = jsontext.loads(stored)
        model.form = Form(max(min(format, len(model.wire.formats) - 1), 0), frozenset(left_out))


def _has_reply(run: RunState, task: PromptTask, asker: Asker, row_json: str) -> bool:
    replies = run.replies
    if replies.is_empty or not (stored := replies.look_up(Question(task), asker, row_json).stored):
        return False
    if not replies.dedupes:
        run.journal.reuse_call(stored.id, asker)
    return True
