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
from .children import Children
from .execution import Execution

# A call, and the processes of its run.
Caller = tuple[Execution, Children]
# The one that this thread or coroutine works for.
current: ContextVar[Caller | None] = ContextVar("call", default=None)


def abandon(call: Execution, children: Children) -> None:
    """Count a call that was cut off as running until its thread, and then its programs, have ended.

    They are not killed before the run ends, since one may be a server or a browser that other rows use.
    In a workspace they are the row's own, and are killed at once.
    """
    thread_ended = call.abandoned
    if not (call.mark or thread_ended):
        return
    over = call.abandoned = asyncio.get_running_loop().create_future()

    ended = children.end if call.ends_programs else children.ended

    def await_programs(_: object = None) -> None:
        if call.mark:
            ended(call.mark).add_done_callback(lambda _: over.set_result(None))
        else:
            over.set_result(None)

    if thread_ended:
        if call.mark and call.ends_programs:  # The thread is most likely waiting for one of them.
            children.end(call.mark)
        thread_ended.add_done_callback(await_programs)
    else:
        await_programs()


@functools.cache
def wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_marked(process: subprocess.Popen[Any], /, *arguments: Any, **options: Any) -> None:
        if not (caller := current.get()):
            return start(process, *arguments, **options)
        call, children = caller
        if children.is_over:
            raise OSError("the run that made this call has ended, so it can start no more programs")
        mark = call.mark = call.mark or children.new_mark()
        # `env` is the eleventh parameter, and cannot be given twice.
        if len(arguments) < 11:
            given = os.environ if options.get("env") is None else options["env"]
            options["env"] = {os.fsdecode(name): value for name, value in given.items()}
            options["env"].update(children.variable(mark))
        start(process, *arguments, **options)
        marks.set_limit(process.pid, mark)
        if children.is_over:  # the run ended while it was starting
            process.kill()
        return None

    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign, assignment]
