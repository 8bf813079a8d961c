"""Progress: a bar on a terminal, and a few plain lines in a log."""

import contextlib
import sys
import time
from collections import deque
from typing import Any, TextIO

from ..events import Event, EventKind, Listener, Status, WaitKind
from ..job.values import show_duration
from ..text import count_list, dollars, inert, plural

FIRST_LINE_AFTER = 10.0
LONGEST_SILENCE = 900.0


class Progress(Listener):
    """Draws a bar or writes lines, once it is known that there is something to do."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._display = stream, Listener()
        # Events come on the loop's thread, and are said from the one that draws.
        self._news: deque[str] = deque()

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        if to_do:
            can_draw = self._stream.isatty() or "ipykernel" in sys.modules
            self._display = Bar(self._stream, to_do) if can_draw else Lines(self._stream)
            self.say(f"{job}: batch {batch}, {to_do:,} of {plural(total, 'row')} to do")

    def event(self, event: Event) -> None:
        if event.kind in (EventKind.POOL, EventKind.PAUSE):
            cause = f". {event.error_type}: {event.message}" if event.error_type else ""
            self._news.append(inert(" ".join(f"{event.step}: {event.action}{cause}".split())))

    def status(self, status: Status) -> None:
        self._say_news()
        self._display.status(status)

    def _say_news(self) -> None:
        while self._news:
            self.say(self._news.popleft())

    def say(self, text: str) -> None:
        self._display.say(text)

    def ended(self) -> None:
        self._say_news()
        self._display.ended()


class Lines(Listener):
    """Each gap is twice the last, so that a night's log stays short."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._began = time.monotonic()
        self._gap = FIRST_LINE_AFTER
        self._due = self._began + self._gap
        # A routine wait needs no line, and each pause has an event that says more.
        self._told = {WaitKind.ROUTINE, WaitKind.PAUSE}

    def status(self, status: Status) -> None:
        now, waiting = time.monotonic(), status.waiting
        if waiting and waiting.kind not in self._told:
            self._told.add(waiting.kind)
            self.say(f"waiting: {waiting.text}")
        if now >= self._due:
            self._gap = min(2 * self._gap, LONGEST_SILENCE)
            self._due, rate = now + self._gap, status.finished / (now - self._began)
            pace = f"{rate:,.1f} rows/s"
            if rate:
                pace += f", {show_duration((status.to_do - status.finished) / rate)} left"
            self.say(_joined(count_list(status.counts), _cost(status), pace, _waiting(status)))

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=self._stream, flush=True)


class Bar(Listener):
    """Two lines, so that the counts and the reason for a wait fit in 80 columns."""

    def __init__(self, stream: TextIO, to_do: int) -> None:
        from tqdm import tqdm

        self._stream = stream
        common: dict[str, Any] = {"file": stream, "leave": False, "dynamic_ncols": True}
        layout = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} [{elapsed}, {rate_fmt}, {remaining} left]"
        self._has_two_lines = stream.isatty()
        if not self._has_two_lines:  # a notebook cannot move its cursor up
            layout += " {desc}"
        self._bar = tqdm(total=to_do, unit="row", bar_format=layout, smoothing=0.05, mininterval=0, **common)
        self._counts = tqdm(bar_format="{desc}", position=1, **common) if self._has_two_lines else self._bar

    def status(self, status: Status) -> None:
        shown = count_list({**status.counts, "pending": 0})
        with contextlib.suppress(OSError):
            self._bar.total = status.to_do
            if status.finished > self._bar.n:
                self._bar.update(status.finished - self._bar.n)
            self._counts.set_description_str(_joined(_waiting(status), shown, _cost(status)))
            self._bar.refresh()

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._bar.write(text, file=self._stream)

    def ended(self) -> None:
        with contextlib.suppress(OSError):
            self._counts.close()
            self._bar.close()


def _waiting(status: Status) -> str:
    return f"waiting: {status.waiting.text}" if status.waiting else ""


def _cost(status: Status) -> str:
    return dollars(status.cost_usd) if status.cost_usd else ""


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
