"""`try`: a few rows through the real policy, in a checkpoint that is thrown away."""

import contextlib
import random
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoint.batches import find_batches, source_plugins
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.history import History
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
class Rehearsal:
    summary: Summary
    stories: list[Story]
    # For every row of the input that would run; None where unknown.
    rows: int
    concurrency: int
    seconds: float | None
    cost_usd: float | None
    tokens: int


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


def rehearse(
    plan: Plan, data: Data, real: JobFolder, selection: Selection, inject: Mapping[str, float]
) -> Rehearsal:
    _check_injections(inject)
    stand_ins: list[_StandIn] = []

    @contextlib.contextmanager
    def with_stand_ins() -> Iterator[None]:
        for route in plan.routes:
            route.task = task = _StandIn(route, inject if route.place.is_required else {})
            stand_ins.append(task)
        yield

    plan.while_running(with_stand_ins)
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
    finished = sum(story["status"] != "pending" for story in stories)
    rows = finished + summary["counts"]["pending"]
    # A row's time includes its check and its workspace. That of an action which was held back says nothing.
    has_run = any(task.calls for task in stand_ins)
    busy = sum(item["seconds"] or 0 for item in items) if has_run else 0
    return _project(
        plan, stand_ins, summary | {"job": real.name}, stories, rows, rows / max(finished, 1), busy
    )


def _project(
    plan: Plan,
    stand_ins: list[_StandIn],
    summary: Summary,
    stories: list[Story],
    rows: int,
    scale: float,
    busy: float,
) -> Rehearsal:
    """`busy` is the seconds that the tried rows' calls took in all."""
    limits = plan.job.settings.limits
    first = plan.routes[0].endpoint
    concurrency = limits.concurrency or (PYTHON_CONCURRENCY if first.is_model else first.pacer.concurrency)
    tokens = scale * (summary["tokens"]["input"] + summary["tokens"]["output"])
    seconds = max(
        scale * busy / max(min(concurrency, rows), 1),
        scale * max(task.calls for task in stand_ins if task.is_required) * 60 / limits.rpm
        if limits.rpm
        else 0,
        tokens * 60 / limits.tpm if limits.tpm else 0,
    )
    if any(route.packer for route in plan.routes):
        # A request of a few rows says nothing of how long a full one takes.
        seconds = 0
    cost = summary["cost_usd"] and scale * summary["cost_usd"] * (
        BATCH_RATE if plan.job.settings.task.via == "batch" else 1
    )
    return Rehearsal(summary, stories, rows, concurrency, seconds or None, cost, round(tokens))
