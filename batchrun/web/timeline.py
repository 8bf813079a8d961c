"""Progress over time. Runs stand side by side, without the idle time between them.

Places on the chart are percentages of its width and height.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..checkpoint import trends
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.trends import Run

STEPS = 240
# The part of the width that runs share equally, so that a short one can still be seen.
EQUAL_SHARE = 0.2
NARROWEST_BAND = 0.4


@dataclass
class Band:
    kind: str
    start: float
    end: float


@dataclass
class Panel:
    """One run."""

    run: Run
    left: float
    width: float
    finished: int = 0
    bands: list[Band] = field(default_factory=list)
    # Each is a place across, then the items finished and failed so far.
    points: list[tuple[float, int, int]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.run.end - self.run.start

    def place(self, moment: float) -> float:
        part = (moment - self.run.start) / self.seconds if self.seconds else 1
        return self.left + self.width * min(max(part, 0), 1)

    def extent(self, band: Band) -> tuple[float, float]:
        left = self.place(band.start)
        return left, max(self.place(band.end) - left, NARROWEST_BAND)

    def mark(self, kind: str, start: float, end: float, step: float) -> None:
        """Marks come in order. Those that nearly touch are one band."""
        last, end = self.bands[-1] if self.bands else None, max(min(end, self.run.end), start)
        if last and last.kind == kind and start <= last.end + step:
            last.end = max(last.end, end)
        else:
            self.bands.append(Band(kind, start, end))


class Timeline(NamedTuple):
    panels: list[Panel]
    finished: int
    failed: int
    seconds: float
    # The counts up the side; the last is the top of the chart.
    ticks: list[int]

    def line(self, panel: Panel, series: int) -> str:
        """For a polyline. Series 1 is the finished items, and 2 the failed ones."""
        top = self.ticks[-1]
        return " ".join(f"{point[0]:.2f},{100 - 100 * point[series] / top:.2f}" for point in panel.points)

    def held_up(self, kind: str) -> list[float]:
        return [band.end - band.start for panel in self.panels for band in panel.bands if band.kind == kind]


def timeline_of(db: Checkpoint, batch: StoredBatch) -> Timeline | None:
    runs = trends.runs_of(db, batch)
    step = max(sum(run.end - run.start for run in runs) / STEPS, 0.001)
    finishes, holdups = trends.finishes(db, batch, step), trends.holdups(db, batch, step)
    eventful = {run_id for run_id, *_ in [*finishes, *holdups]}
    if not (panels := _lay_out([run for run in runs if run.id in eventful])):
        return None
    for run_id, kind, start, end in holdups:
        panels[run_id].mark(kind, start, end, step)
    finished = failed = 0
    for panel in panels.values():
        panel.points.append((panel.left, finished, failed))
        for _, first, last, count, failures in (entry for entry in finishes if entry[0] == panel.run.id):
            panel.points.append((panel.place(first), finished, failed))  # level through a stall
            finished, failed = finished + count, failed + failures
            panel.points.append((panel.place(last), finished, failed))
            panel.finished += count
        panel.points.append((panel.left + panel.width, finished, failed))
    seconds = sum(panel.seconds for panel in panels.values())
    return Timeline(list(panels.values()), finished, failed, seconds, _ticks(finished))


def _lay_out(runs: list[Run]) -> dict[int, Panel]:
    if not runs:
        return {}
    gap = min(1.5, 15 / len(runs))
    room, total = 100 - gap * (len(runs) - 1), sum(run.end - run.start for run in runs)
    panels, left = {}, 0.0
    for run in runs:
        part = (run.end - run.start) / total if total else 1 / len(runs)
        panels[run.id] = Panel(run, left, room * (EQUAL_SHARE / len(runs) + (1 - EQUAL_SHARE) * part))
        left += panels[run.id].width + gap
    return panels


def _ticks(most: int) -> list[int]:
    most = max(most, 1)
    steps = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    step = next(step for step in steps if most <= 5 * step)
    return [step * index for index in range(math.ceil(most / step) + 1)]
