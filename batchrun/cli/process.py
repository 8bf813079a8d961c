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
from ..streams import guard_streams, outlet, restore_stderr, warn

JOB_LOCKED = 75


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, _interrupt)
        guard_streams(stdout_holds_data=True)
        # The words are looked at, as a command with a bad option never gets to read its --json.
        wants_json, stdout = "--json" in ctx.args, outlet(os.dup(1), holds_data=False)
        try:
            code = super().invoke(ctx) or 0
        except click.UsageError as error:
            if wants_json:
                _say_error_json(UsageError(error.format_message()), stdout)
            raise
        except UsageError as error:
            warn([f"Error: {error}"])
            if wants_json:
                _say_error_json(error, stdout)
            code = 2
        except WriteError as error:
            warn([f"Error: {error} {error.remedy}, and run it again."])
            code = 3
        except JobLocked as error:
            warn([f"Error: {error}"])
            code = JOB_LOCKED
        except KeyboardInterrupt as interrupt:
            code = signal_exit_code(interrupt)
        except Exception:
            restore_stderr()  # for its traceback
            raise
        _bound_the_exit(code)
        ctx.exit(code)


def _say_error_json(error: UsageError, stdout: TextIO) -> None:
    from ..review.summary import error_summary

    say_json(error_summary(error), stdout)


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
