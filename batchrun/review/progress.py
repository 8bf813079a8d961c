"""Progress: a bar on a terminal, and a few plain lines in a log."""

import contextlib
import sys
import time
from collections import deque
from typing import Any, TextIO

from ..events import Event, EventKind, Listener, Status, WaitKind
from ..text import count_list, dollars, inert, plural
from .live import pace_text, rows_text

FIRST_LINE_AFTER = 10.0
LONGEST_SILENCE = 900.0
# Younger rows come and go too fast to read.
NAMED_AFTER = 1.0
ROWS_WIDTH_IN_LOG = 160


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
            self.say(self.heading(job, batch, total, to_do))

    def heading(self, job: str, batch: str, total: int, to_do: int) -> str:
        return f"{job}: batch {batch}, {to_do:,} of {plural(total, 'row')} to do"

    def event(self, event: Event) -> None:
        if event.kind in (EventKind.POOL, EventKind.PAUSE):
            cause = f". {event.error_type}: {event.message}" if event.error_type else ""
            self._news.append(inert(" ".join(f"{event.step}: {event.action}{cause}".split())))
        elif event.kind is EventKind.CASCADE:
            self._news.append(inert(f"cascade: {event.action}"))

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
        self._stream, self._gap = stream, FIRST_LINE_AFTER
        self._due = time.monotonic() + self._gap
        # A routine wait needs no line, and each pause has an event that says more.
        self._told = {WaitKind.ROUTINE, WaitKind.GUESSING, WaitKind.PAUSE}

    def status(self, status: Status) -> None:
        now, waiting = time.monotonic(), status.waiting
        if waiting and waiting.kind not in self._told:
            self._told.add(waiting.kind)
            self.say(_waiting(status))
        if now >= self._due:
            self._gap = min(2 * self._gap, LONGEST_SILENCE)
            self._due, pace = now + self._gap, pace_text(status.rate, status.seconds_left)
            rows = _in_flight(status, ROWS_WIDTH_IN_LOG)
            self.say(_joined(count_list(status.counts), _cost(status), pace, _waiting(status), rows))

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=self._stream, flush=True)


class Bar(Listener):
    """Three lines, so that the counts, the reason for a wait and the oldest rows fit in 80 columns."""

    def __init__(self, stream: TextIO, to_do: int) -> None:
        from tqdm import tqdm

        self._stream = stream
        common: dict[str, Any] = {"file": stream, "leave": False, "dynamic_ncols": True}
        layout = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} [{elapsed}{desc}"
        self._bar = tqdm(total=to_do, desc="]", bar_format=layout, **common)
        # A notebook cannot move its cursor up, so there all is on one line.
        positions = (1, 2) if stream.isatty() else ()
        self._lines = [tqdm(bar_format="{desc}", position=position, **common) for position in positions]

    def status(self, status: Status) -> None:
        pace = f", {pace_text(status.rate, status.seconds_left)}]"
        counts = _joined(_waiting(status), count_list({**status.counts, "pending": 0}), _cost(status))
        rows = _in_flight(status, self._bar.format_dict["ncols"] or 80)
        with contextlib.suppress(OSError):
            for line, text in zip(self._lines, (counts, rows), strict=False):
                line.set_description_str(text)
            self._bar.n, self._bar.total = status.finished, status.to_do
            self._bar.set_description_str(pace if self._lines else f"{pace} {_joined(counts, rows)}")

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._bar.write(text, file=self._stream)

    def ended(self) -> None:
        with contextlib.suppress(OSError):
            for line in (*reversed(self._lines), self._bar):
                line.close()


def _in_flight(status: Status, width: int) -> str:
    rows = status.in_flight
    return rows_text(rows, width) if rows and rows[0].seconds >= NAMED_AFTER else ""


def _waiting(status: Status) -> str:
    return inert(f"waiting: {status.waiting.text}") if status.waiting else ""


def _cost(status: Status) -> str:
    return dollars(status.cost_usd) if status.cost_usd else ""


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
