"""Progress: a bar on a terminal, and a few plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

from ..job.values import show_duration
from ..text import count_list, dollars, plural

FIRST_LINE_AFTER = 10.0
LONGEST_SILENCE = 900.0


class Progress:
    """Shows nothing."""

    def update(self, counts: Mapping[str, int], finished: int, waiting_for: str, cost: float | None) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass


def progress_for(stream: TextIO, job: str, batch: str, total: int, to_do: int) -> Progress:
    progress = Bar(stream, to_do) if stream.isatty() or "ipykernel" in sys.modules else Lines(stream, to_do)
    progress.say(f"{job}: batch {batch}, {to_do:,} of {plural(total, 'row')} to do")
    return progress


class Lines(Progress):
    """Each gap is twice the last, so that a night's log stays short."""

    def __init__(self, stream: TextIO, to_do: int) -> None:
        self._stream, self._to_do = stream, to_do
        self._began = time.monotonic()
        self._gap = FIRST_LINE_AFTER
        self._due = self._began + self._gap
        self._told: set[str] = set()

    def update(self, counts: Mapping[str, int], finished: int, waiting_for: str, cost: float | None) -> None:
        now, cause = time.monotonic(), waiting_for.partition(",")[0]
        if cause.startswith(("outage", "rate limit", "the provider")) and cause not in self._told:
            self._told.add(cause)
            self.say(f"waiting: {waiting_for}")
        if now >= self._due:
            self._gap = min(2 * self._gap, LONGEST_SILENCE)
            self._due, rate = now + self._gap, finished / (now - self._began)
            left = f", {show_duration((self._to_do - finished) / rate)} left" if rate else ""
            waiting = f"; waiting: {waiting_for}" if waiting_for else ""
            self.say(
                f"{count_list(counts)}; {dollars(cost) + '; ' if cost else ''}{rate:,.1f} "
                f"rows/s{left}{waiting}"
            )

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe must not end the run
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=self._stream, flush=True)


class Bar(Progress):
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

    def update(self, counts: Mapping[str, int], finished: int, waiting_for: str, cost: float | None) -> None:
        shown = count_list({**counts, "pending": 0})
        with contextlib.suppress(OSError):
            if finished > self._bar.n:
                self._bar.update(finished - self._bar.n)
            self._counts.set_description_str(
                "; ".join(
                    filter(
                        None,
                        [waiting_for and f"waiting: {waiting_for}", shown, dollars(cost) if cost else ""],
                    )
                )
            )
            self._bar.refresh()

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._bar.write(text, file=self._stream)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._counts.close()
            self._bar.close()
