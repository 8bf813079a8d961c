"""One request, with what every screen needs to answer it."""

import time
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from aiohttp import web

from ... import jsontext
from ...alerts.failed_starts import not_started, standing
from ...checkpoint.batches import StoredBatch
from ...checkpoint.database import Checkpoint
from ...checkpoint.folder import JobFolder, jobs_in
from ...checkpoint.inbox import Inbox
from ...checkpoint.search import RowFilter
from ...errors import UsageError
from ...review.causes import cause_id
from ...review.live import live_status, live_totals
from ...review.score_gold import remembered
from ...review.summary import Summary, saved_summary, summarize
from ..templating import assets, render
from .commands import Commands
from .scans import Reader, Scan, Scans, stamp_of

ASSETS = assets(["style.css", "live/style.css"], "live/script.js")
# The seconds that a screen waits for its scans, before it shows what there is.
PATIENCE = 0.2
ROWS_SHOWN = 50


class WrongFilter(NamedTuple):
    """The part of a filter that picks wrong rows."""

    gold: str
    # The field of the output.
    scored: str
    # A pair of classes, as `Pair` writes it.
    wrong: str


@dataclass
class Site:
    state: Path
    scans: Scans = field(default_factory=Scans)
    commands: Commands = field(default_factory=Commands)

    def jobs(self) -> list[JobFolder]:
        """Also those that have never got as far as a checkpoint."""
        return sorted({*jobs_in(self.state), *not_started(None, self.state)}, key=lambda job: job.name)

    def stamp(self, job: str | None) -> str:
        """While it stays the same, so does a screen of this job or of all. It is blank during a change."""
        folders = [folder for folder in self.jobs() if job in (None, folder.name)]
        stamps = [stamp_of(folder) for folder in folders]
        if None in stamps:
            return ""
        commands = [(command.number, command.code) for command in self.commands.shown]
        golds = list(map(remembered, folders))
        return jsontext.digest([stamps, list(map(notices_of, folders)), commands, golds])


@dataclass
class Visit:
    site: Site
    # The parts of the address's path, and its query or the form that was sent.
    path: Mapping[str, str]
    given: Mapping[str, str]
    stamp: str = ""
    # An open page is asking whether anything has changed.
    is_refresh: bool = False
    began: float = field(default_factory=time.monotonic)
    # Some scan has not caught up yet.
    is_behind: bool = False

    def start[T](self, folder: JobFolder, key: Hashable, read: Reader[T]) -> Scan[T]:
        return self.site.scans.get(folder, key, read, may_rest=self.is_refresh)

    def ready[T](self, folder: JobFolder, scan: Scan[T], patience: float = PATIENCE) -> Scan[T]:
        shown = scan.wait(self.began + patience)
        if not shown.is_complete or shown.stamp != stamp_of(folder):
            self.is_behind = True
        return shown

    def number(self, name: str, default: int) -> int:
        text = self.path.get(name) or self.given.get(name) or str(default)
        if not (text.isascii() and text.isdecimal() and len(text) < 12):
            raise UsageError(f"In this address, {name} is {text!r}, and has to be a whole number.")
        return int(text)

    def page(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        shared = {
            "assets": ASSETS,
            "link_to": link_to,
            "commands": self.site.commands.shown,
            "stamp": "" if self.is_behind else self.stamp,
            "batch": None,
            "page_size": ROWS_SHOWN,
        }
        text = render(f"live/{template}", **shared | values)
        return web.Response(text=text, status=status, content_type="text/html")


@dataclass
class BatchVisit:
    """A request for one batch's screen."""

    visit: Visit
    folder: JobFolder
    db: Checkpoint
    batch: StoredBatch

    @property
    def wanted(self) -> RowFilter:
        return RowFilter(*(self.visit.given.get(name, "") for name in RowFilter._fields))

    @property
    def wrong_filter(self) -> WrongFilter:
        return WrongFilter(*(self.visit.given.get(name, "") for name in WrongFilter._fields))

    @property
    def reference(self) -> str:
        """What a command calls this batch."""
        return f"{self.folder.name}/{self.batch.name}"

    def url(self, *path: object, **query: object) -> str:
        return link_to("jobs", self.folder.name, self.batch.name, *path, **query)

    def start[T](self, key: Hashable, read: Reader[T]) -> Scan[T]:
        # A pruned batch's id can be used again.
        return self.visit.start(self.folder, (self.batch.name, self.batch.created_at, key), read)

    def ready[T](self, scan: Scan[T], patience: float = PATIENCE) -> Scan[T]:
        return self.visit.ready(self.folder, scan, patience)

    def summary(self, patience: float = PATIENCE) -> Summary | None:
        def read(db: Checkpoint) -> Iterator[Summary]:
            with db.transaction():
                summary = summarize(self.folder, db, self.batch)
            yield summary

        return up_to_date(self.folder, self.batch, self.ready(self.start("summary", read), patience).value)

    def page(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        is_held = self.folder.is_locked()
        state = "interrupted" if self.batch.state == "running" and not is_held else self.batch.state
        live = live_status(self.folder, self.batch.name)
        shared = {
            "notices": notices_of(self.folder),
            "live": live,
            "in_flight": {row["row"]: row for row in live["in_flight"]},
            "job": self.folder.name,
            "batch": self.batch,
            "state": state,
            "is_held": is_held,
            "input_name": PurePath(self.batch.input_path or "").name,
            "url": self.url,
            "approval_cause": cause_id("NeedsApproval", ""),
            "wanted": self.wanted._asdict() | self.wrong_filter._asdict(),
        }
        if state == "partial" and (summary := values.get("summary")):
            shared["state"] = summary["state"]
        return self.visit.page(template, status, **shared | values)


def notices_of(folder: JobFolder) -> dict[str, Any]:
    """What is amiss with a job, and shows in none of its batches."""
    return standing(folder) | {"in_inbox": 0 if folder.is_locked() else len(Inbox(folder.path).files())}


def up_to_date(folder: JobFolder, batch: StoredBatch, counted: Summary | None) -> Summary | None:
    """Until the rows are counted, the last run's summary will do. During a run, its own counts are used."""
    if not (summary := counted or saved_summary(folder, batch)):
        return None
    # The scan's summary is changed in place, or the counts would go back when the run ends.
    summary |= live_totals(folder, batch.name)
    # These are part of a count, which may have fallen since.
    summary["fallbacks"] = min(summary["fallbacks"], summary["counts"]["retried"])
    summary["needs_approval"] = min(summary["needs_approval"], summary["counts"]["failed"])
    return dict(summary)


def link_to(*path: object, **query: object) -> str:
    """Blank parts of the query are left out."""
    place = "/" + "/".join(quote(str(part), safe="") for part in path)
    asked = urlencode({name: value for name, value in query.items() if value})
    return f"{place}?{asked}" if asked else place
