"""Notice an `async def` that blocks. All rows share one event loop, so it holds up every one of them."""

import inspect
import site
import sys
import sysconfig
import traceback
from pathlib import Path

# The loop must be found on one line this many times in a row.
SIGHTINGS = 3
_NOT_THE_JOBS = (
    f"{Path(__file__).parents[1]}/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
)


class BlockingWatch:
    # What to tell the user, once such a function has been seen.
    hint: str | None = None

    def __init__(self) -> None:
        self._place: str | None = None
        self._sightings = 0

    @property
    def place(self) -> str | None:
        """The function and line that the loop was last seen in."""
        return self._place

    def look(self, loop_thread: int) -> None:
        """Another thread calls this several times a second, which costs the calls themselves nothing."""
        place = _line_running_in(loop_thread)
        self._sightings = self._sightings + 1 if place == self._place else 1
        self._place = place
        if place and self._sightings >= SIGHTINGS and not self.hint:
            self.hint = (
                f"The async function {place} blocks, which holds up every other row. "
                "Await what it waits for, or make it a plain `def`."
            )


def _line_running_in(thread: int) -> str | None:
    """The innermost line of the job's own async code."""
    if not (top := sys._current_frames().get(thread)):
        return None
    for frame, line in traceback.walk_stack(top):
        code = frame.f_code
        if code.co_flags & inspect.CO_COROUTINE and not code.co_filename.startswith(_NOT_THE_JOBS):
            return f"{code.co_name} ({Path(code.co_filename).name}, line {line})"
    return None
