"""The process around a command: its streams, its signals and its exit code."""

import atexit
import contextlib
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import click

from ..errors import Interrupted, JobLocked, UsageError, WriteError
from ..streams import guard_streams, outlet

_EXIT_CODES = {UsageError: 2, WriteError: 3, JobLocked: 75}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, _interrupt)
        guard_streams(stdout_holds_data=True)
        try:
            code = super().invoke(ctx) or 0
        except (UsageError, WriteError, JobLocked) as error:
            remedy = f" {error.remedy}, and run it again." if isinstance(error, WriteError) else ""
            say([f"Error: {error}{remedy}"], sys.stderr)
            code = _EXIT_CODES[type(error)]
        except KeyboardInterrupt as interrupt:
            code = signal_exit_code(interrupt)
        _bound_the_exit(code)
        ctx.exit(code)


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


def signal_exit_code(interrupt: KeyboardInterrupt) -> int:
    return 128 + int(getattr(interrupt, "signal", signal.SIGINT))


def _bound_the_exit(code: int) -> None:
    """Python waits for every thread that a task started, even one that is stuck."""
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
        timer = threading.Timer(2, os._exit, [code])
        timer.daemon = True
        timer.start()
        atexit.register(timer.cancel)


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Spare the garbage collector these modules, which would otherwise take a tenth of a small run's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def reserve_stdout() -> TextIO:
    """From here on, whatever a task or its children print goes to stderr. Returns the real stdout."""
    sys.stdout.flush()
    data = outlet(os.dup(1), holds_data=True)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.stderr.isatty():
        from tqdm.contrib import DummyTqdmFile

        sys.stdout = DummyTqdmFile(sys.stderr)  # prints go above the bar
    return data


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    from ..text import inert

    with contextlib.suppress(BrokenPipeError):
        click.echo(inert("\n".join(lines)), file=stream)


def say_json(value: Any, stream: TextIO | None = None) -> None:
    say([json.dumps(value, indent=2)], stream)
