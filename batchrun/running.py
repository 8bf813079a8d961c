"""A prepared run: take the job's lock, run the batch, write its files and tell of it."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .alerts.watch import Watch
from .batch import Batch
from .checkpoint import submissions
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder
from .delivery import Delivery
from .engine import admission, inbox_reader
from .engine.plan import Plan
from .engine.session import Request, run_batch
from .errors import Interrupted
from .events import Listener, Listeners
from .finish import finish
from .job.locations import Url
from .preparing import check_targets
from .review.event_log import EventLog
from .review.progress import Progress
from .review.targets import earlier_inputs
from .sinks.registry import check_sink
from .text import inert

if TYPE_CHECKING:
    pass


def work_on(
    folder: JobFolder,
    plan: Plan,
    command: str,
    find: Callable[[Checkpoint], tuple[admission.Candidate, Request]],
    frame: Any = None,
) -> Batch:
    watch = Watch(folder.name, folder, plan.job.settings.notify, plan.job.source.folder, command)
    with watch.holding(folder), open_checkpoint(folder.checkpoint, write=True) as db:
        inbox_reader.take_in(db)
        candidate, request = find(db)
        if request.output or request.log:
            check_targets(request, earlier_inputs(db))
        if request.output:
            check_sink(request.output, candidate.layout)
        delivery = None
        if request.table:
            delivery = Delivery(folder, request.table, plan.job.settings.breaker.give_up)
            delivery.check(db, candidate.layout)
        notes = [*candidate.notes, *(request.edits.notes if request.edits else ())]
        tell(notes if request.progress else ())
        with (
            _listening(request, watch, delivery) as listener,
            run_batch(folder, db, plan, candidate, request, listener) as ending,
        ):
            url = request.output if isinstance(request.output, Url) else None
            summary = finish(folder, db, ending, delivery=delivery, url=url)
            watch.finished(db, ending, summary)
        afterwards = ending.notes + [
            f"Batch {name} has rows with the provider. Collect them: batchrun resume {folder.name}/{name}"
            for name in submissions.left_behind(db, summary["batch"])
        ]
        tell(afterwards if request.progress else ())
        notes += afterwards
    batch = Batch(folder, summary, plan.job.source, notes + watch.problems)
    batch.news = watch.news
    if frame is not None or request.command == "run":
        batch._remember(frame)
    if ending.signals:
        raise Interrupted(ending.signals[0], batch)
    return batch


@contextlib.contextmanager
def _listening(request: Request, watch: Watch, delivery: Delivery | None) -> Iterator[Listener]:
    listeners: list[Listener] = [watch, Progress(sys.stderr)] if request.progress else [watch]
    listeners += [delivery] if delivery else []
    with contextlib.ExitStack() as stack:
        if request.log:
            listeners.append(stack.enter_context(contextlib.closing(EventLog(request.log))))
        yield Listeners(listeners)


def tell(lines: Iterable[str]) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.writelines(f"{inert(line)}\n" for line in lines)
