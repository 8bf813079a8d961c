"""The programs that a job's Python code starts inside batchrun's own process.

The system does not say which thread started a program, and a host program's other children must be left
alone. So `subprocess.Popen` is wrapped, and marks a program only if one of the job's calls is starting it.
"""

import asyncio
import functools
import os
import subprocess
from contextvars import ContextVar
from typing import Any

from .. import marks
from . import children
from .execution import Execution

# Those of the call that this thread or coroutine is making.
current: ContextVar["Programs | None"] = ContextVar("programs", default=None)


class Programs:
    """Surrounds one call. If that is cut off, it counts as running until its programs have ended.

    They are not killed before the run ends, since one may be a server or a browser that other rows use.
    """

    mark: int | None = None

    def __init__(self, call: Execution) -> None:
        self._call, self.children = call, children.current()

    def __enter__(self) -> None:
        current.set(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A coroutine that is thrown away is closed in whichever thread collects it.
        if kind is not GeneratorExit:
            current.set(None)
        if kind is not asyncio.CancelledError or not (self.mark or self._call.abandoned):
            return
        thread, over = self._call.abandoned, asyncio.get_running_loop().create_future()
        self._call.abandoned = over

        def await_programs(_: object = None) -> None:
            if self.mark:
                self.children.ended(self.mark).add_done_callback(lambda _: over.set_result(None))
            else:
                over.set_result(None)

        if thread:
            thread.add_done_callback(await_programs)
        else:
            await_programs()


@functools.cache
def wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_marked(process: "subprocess.Popen[Any]", /, *arguments: Any, **options: Any) -> None:
        if not (programs := current.get()):
            return start(process, *arguments, **options)
        if programs.children.is_over:
            raise OSError("the run that made this call has ended, so it can start no more programs")
        mark = programs.mark = programs.mark or programs.children.new_mark()
        # `env` is the eleventh parameter, and cannot be given twice.
        if len(arguments) < 11:
            given = os.environ if options.get("env") is None else options["env"]
            options["env"] = {os.fsdecode(name): value for name, value in given.items()}
            options["env"].update(programs.children.variable(mark))
        start(process, *arguments, **options)
        marks.set_limit(process.pid, mark)
        if programs.children.is_over:  # the run ended while it was starting
            process.kill()
        return None

    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign, assignment]
