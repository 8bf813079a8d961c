"""`try`: a few rows through the real policy, in a checkpoint that is thrown away. `compare` builds on it."""

import contextlib
import random
import re
import statistics
import tempfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoint.batches import find_batches, source_plugins
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.history import History, Record
from .checkpoint.queue import Selection
from .engine.admission import from_input
from .engine.choices import Choices
from .engine.plan import Plan
from .engine.session import Request, run_batch
from .errors import ERROR_TYPES, OUTAGE_TYPES, Failure, Interrupted, UsageError, nearest
from .events import Listener
from .executors.executors import PYTHON_CONCURRENCY
from .finish import finish
from .models.prices import BATCH_RATE
from .policy.classify import classify_reply
from .review.story import Story, story_of
from .review.summary import Summary
from .sources.copies import Data
from .sources.registry import refuse_lost_plugin
from .tasks.call import Call
from .tasks.steps import Route
from .tasks.task import Task


@dataclass(frozen=True)
class Projection:
    """For every row of the input that would run; None where unknown."""

    rows: int
    concurrency: int
    seconds: float | None
    cost_usd: float | None
    tokens: int


@dataclass(frozen=True)
class Rehearsal:
    summary: Summary
    stories: list[Story]
    projected: Projection


class _StandIn(Task):
    """Stands in for a route's task: it injects errors, holds back actions, and counts the rest."""

    def __init__(self, route: Route, inject: Mapping[str, float]) -> None:
        self._real, self._acts, self._inject = route.task, not route.settings.idempotent, inject
        self.templates = self._real.templates
        self.is_required = route.place.is_required
        self.calls = 0

    async def run(self, call: Call) -> Any:
        draw = random.random()
        for name, share in self._inject.items():
            if (draw := draw - share) < 0:
                raise _injected(name)
        if self._acts:
            raise Failure("Skip", f"not idempotent, so not run; it would {self._real.describe(call)}")
        self.calls += 1
        return await self._real.run(call)

    async def close(self) -> None:
        await self._real.close()


def _injected(name: str) -> Failure:
    if name.isdecimal():
        return classify_reply(int(name), {}, "injected", time.time())
    return Failure(name, "injected", classes=(name,), uncertain=name in OUTAGE_TYPES)


def _check_injections(inject: Mapping[str, float]) -> None:
    for name in inject:
        if name not in ERROR_TYPES and not re.fullmatch(r"[45]\d\d|\w+(Error|Exception)", name):
            raise UsageError(
                f"--inject {name}: no error type, HTTP status or exception class. "
                f"{nearest(name, ERROR_TYPES)}"
            )
    if not all(share >= 0 for share in inject.values()) or sum(inject.values()) > 1 + 1e-9:
        raise UsageError("--inject takes shares from 0 to 1 that add up to 1 at most, as in Timeout=0.5.")


def hold_back_actions(plan: Plan, inject: Mapping[str, float]) -> None:
    """Once the plan has been opened, as only then are an MCP server's tools known."""

    @contextlib.contextmanager
    def with_stand_ins() -> Iterator[None]:
        for route in plan.routes:
            route.task = _StandIn(route, inject if route.place.is_required else {})
        yield

    plan.while_running(with_stand_ins)


def rehearse(
    plan: Plan, data: Data, real: JobFolder, selection: Selection, inject: Mapping[str, float]
) -> Rehearsal:
    _check_injections(inject)
    hold_back_actions(plan, inject)
    request = Request("try", Choices(), selection)
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_checkpoint(Path(scratch, "checkpoint.db"), write=True) as db,
        open_checkpoint(real.checkpoint) as earlier,
    ):
        refuse_lost_plugin(data, plan.job.settings.input, source_plugins(earlier))
        candidate = from_input(db, plan, data, request.choices)
        folder = JobFolder(Path(scratch))
        with run_batch(folder, db, plan, candidate, request, Listener(), earlier) as ending:
            summary = finish(folder, db, ending)
        history = History(db, find_batches(db)[0])
        items = history.touched_items()
        stories = [story_of(history, item) for item in items]
    if ending.signals:
        raise Interrupted(ending.signals[0])
    finished = [item for item in items if item["status"] != "pending"]
    projected = project(plan, finished, len(finished) + summary["counts"]["pending"])
    return Rehearsal(summary | {"job": real.name}, stories, projected)


def project(
    plan: Plan,
    finished: Sequence[Record],
    rows: int,
    without_cost: Container[int] = (),
    without_seconds: Container[int] = (),
    share_paid_for: float = 1.0,
) -> Projection:
    """From the rows that a plan with stand-ins has finished, to so many rows.

    `without_cost` and `without_seconds` have the ids of work for which that is not known.
    `share_paid_for` is the share of the calls that `dedupe` leaves.
    """
    stand_ins = [route.task for route in plan.routes if isinstance(route.task, _StandIn)]
    priced = [item for item in finished if item["work_id"] not in without_cost]
    timed = [item for item in finished if item["work_id"] not in without_seconds]

    def for_all_rows(column: str, items: Sequence[Record]) -> float:
        return rows * share_paid_for * statistics.fmean(item[column] or 0 for item in items) if items else 0

    tokens = for_all_rows("input_tokens", priced) + for_all_rows("output_tokens", priced)
    cost = None
    if any(item["cost_usd"] is not None for item in priced):
        cost = for_all_rows("cost_usd", priced) * (BATCH_RATE if plan.job.settings.task.via == "batch" else 1)

    limits, first = plan.job.settings.limits, plan.routes[0].endpoint
    concurrency = limits.concurrency or (PYTHON_CONCURRENCY if first.is_model else first.pacer.concurrency)
    # A row's time includes its check and its workspace. That of an action which was held back says nothing.
    busy = for_all_rows("seconds", timed) if any(task.calls for task in stand_ins) else 0
    calls = max((task.calls for task in stand_ins if task.is_required), default=0)
    seconds = max(
        busy / max(min(concurrency, rows), 1),
        calls * rows * share_paid_for / max(len(finished), 1) * 60 / limits.rpm if limits.rpm else 0,
        tokens * 60 / limits.tpm if limits.tpm else 0,
    )
    if any(route.packer for route in plan.routes):
        # A request of a few rows says nothing of how long a full one takes.
        seconds = 0
    return Projection(rows, concurrency, seconds or None, cost, round(tokens))
