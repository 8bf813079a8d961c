"""Run the scheduler on a thread of its own, while this one takes signals, draws progress and syncs the disk.

So a notebook's running loop is no obstacle, and a task that blocks the loop cannot block Ctrl-C.
"""

import contextlib
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ..checkpoint.live import StopRequest
from ..errors import UsageError, WriteError
from ..events import Listener
from ..executors import children
from ..executors.threads import needing_a_thread
from ..job.values import show_duration
from ..policy.stop import Stop, StopReason
from ..tasks import plugin
from .clock import AwakeLoop
from .open_files import fit_open_files
from .scheduler import Scheduler
from .signals import note_request
from .watch import Watch

# How long a loop that was told to end at once is waited for.
ABORT_TIME = 1.5
SYNC_INTERVAL = 1.0
STATUS_INTERVAL = 0.15
# Each row in flight takes time to list, so the interval grows by this for each, up to the longest.
STATUS_INTERVAL_PER_ROW, LONGEST_STATUS_INTERVAL = 0.0005, 4.0
# How long the gateway may go unserved while an async function blocks.
GATEWAY_PATIENCE = 5.0
# Python looks for cycles after this many new objects. At its default of 700, every call in flight is looked
# at again and again, which takes an eighth of a fast run's time.
GC_THRESHOLD = 20_000


@contextlib.contextmanager
def _collecting_less_often() -> Iterator[None]:
    usual = gc.get_threshold()
    if not 0 < usual[0] < GC_THRESHOLD:
        yield
        return
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def new_loop() -> Iterator[AwakeLoop]:
    """The thread that runs it closes it. Should none get that far, it is closed here."""
    loop = AwakeLoop()
    try:
        yield loop
    finally:
        if not loop.has_thread:
            loop.close()


@_collecting_less_often()
def drive(
    loop: AwakeLoop,
    scheduler: Scheduler,
    signals: list[int],
    stop_request: StopRequest,
    sync: Callable[[], None],
    listener: Listener,
) -> None:
    plan, control, errors = scheduler.run.plan, scheduler.run.control, list[BaseException]()
    fit_open_files(plan, listener)
    started = children.current()

    def serve() -> None:
        # An async function that blocks keeps this thread in the job's code after the run has ended.
        started.busy_threads.add(threading.get_native_id())
        try:
            with children.as_current(started), loop.clock.running():
                loop.run_until_complete(scheduler.run_to_end())
        except BaseException as error:
            errors.append(error)
        finally:
            started.busy_threads.discard(threading.get_native_id())
            loop.close()

    def tell(action: Callable[..., None], *arguments: Stop) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just ended.
            loop.call_soon_threadsafe(action, *arguments)

    watch, grace = Watch(scheduler), plan.job.settings.stop.grace
    note_request(stop_request, signals)
    if signals:  # It came while the run was being set up, so no row is to start.
        control.halt(Stop(StopReason.INTERRUPTED, ""))
    thread = threading.Thread(target=serve, name="batchrun-loop", daemon=True)
    with needing_a_thread():
        thread.start()
    loop.has_thread = True
    synced_at = gateway_answered_at = status_due = time.monotonic()
    abort_at = None
    try:
        while thread.is_alive():
            thread.join(0.1)
            plan.executors.blocking.look(thread.ident or 0)
            now = time.monotonic()
            if not (plan.gateway and plan.gateway.has_unanswered_caller):
                gateway_answered_at = now
            elif now - gateway_answered_at > GATEWAY_PATIENCE and (hint := plan.executors.blocking.hint):
                # It waits for the gateway, which waits for the event loop that it holds.
                raise UsageError(f"{hint} In async code, call ctx.base_url with the SDK's async client.")
            tell(watch.answer)
            if scheduler.is_over and watch.seconds_blocked > plugin.CLOSING_TIME + ABORT_TIME:
                _warn_of_blocked_close(thread)
                errors += filter(None, [scheduler.error])
                break
            note_request(stop_request, signals)
            if now >= status_due:
                listener.status(status := watch.status(has_signal=bool(signals)))
                interval = STATUS_INTERVAL + STATUS_INTERVAL_PER_ROW * len(status.in_flight)
                status_due = now + min(interval, LONGEST_STATUS_INTERVAL)
            if signals and abort_at is None:
                abort_at = now + grace
                tell(control.halt, Stop(StopReason.INTERRUPTED, ""))
                listener.say(
                    f"Stopping: calls in flight get {show_duration(grace)}. A second signal ends them now."
                )
            if len(signals) > 1 or (abort_at and now > abort_at):
                break
            if now - synced_at > SYNC_INTERVAL:
                synced_at = now
                try:
                    sync()
                except WriteError as error:
                    tell(control.halt, Stop(StopReason.WRITE_FAILED, str(error)))
    finally:
        tell(scheduler.abort)
        thread.join(ABORT_TIME)
    if errors:
        raise errors[0]


def _warn_of_blocked_close(thread: threading.Thread) -> None:
    """A time limit on the event loop cannot end code that blocks it, so the run leaves that code behind."""
    if frame := sys._current_frames().get(thread.ident or 0):
        logging.getLogger("batchrun").warning(
            f"Clean-up after the last row did not end within {plugin.CLOSING_TIME:g}s: "
            f"`{frame.f_code.co_name}` blocks at {frame.f_code.co_filename}, line {frame.f_lineno}. "
            "The run ends without it."
        )
