"""Watch one run from its start to its end, decide what is news, and have it sent."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.night import Night, night_of
from ..engine.session import Ending
from ..errors import Interrupted, JobLocked, UsageError, WriteError
from ..events import Listener
from ..job.notify_settings import NotifySettings
from ..review.summary import Summary, error_summary, no_batch_summary
from ..streams import ATTENDED, has_terminal, warn
from . import troubles
from .ledger import FailedStart, Ledger, Memory, Message, Told
from .outbox import Outbox
from .recipients import NotDelivered, Recipient
from .troubles import Trouble

# Trouble that goes on is told of again after this. It is under a day, so that each bad night is heard of.
REMIND_AFTER = 20 * 3600
# Runs overlap now and then. It is news once the earlier one has held the job for this long.
LONG_RUN = 6 * 3600


def is_attended() -> bool:
    """Whether a person sees the error for themselves: at a terminal, in a notebook or on the live page."""
    return has_terminal() or "ipykernel" in sys.modules or ATTENDED in os.environ


def is_brief_overlap(error: BaseException) -> bool:
    held_since = error.held_since if isinstance(error, JobLocked) else None
    return held_since is not None and time.time() - held_since < LONG_RUN


def setup_problems(notify: Sequence[NotifySettings], home: Path, *, is_thorough: bool) -> Iterator[str]:
    for recipient in (Recipient(settings, home) for settings in notify):
        try:
            recipient.check(is_thorough=is_thorough)
        except NotDelivered as problem:
            yield f"{recipient.name} {problem}"


class Watch(Listener):
    def __init__(
        self, job: str, folder: JobFolder | None, notify: Sequence[NotifySettings], home: Path, command: str
    ) -> None:
        """`home` is where the job's commands run, and `command` is run, resume or retry."""
        self._job, self._notify, self._home, self._command = job, notify, home, command
        self._state = folder.path.parent if folder else None
        self._ledger = Ledger(folder)
        self._outbox = Outbox(self._ledger, [Recipient(settings, home) for settings in notify])
        self._has_started = False
        # The headlines that this run has raised, and what has gone wrong in telling of them.
        self.news: list[str] = []
        self.problems: list[str] = []

    @contextlib.contextmanager
    def holding(self, folder: JobFolder) -> Iterator[None]:
        """Hold the job's lock. Messages go out once it is free, so that a command may start a run."""
        try:
            with folder.locked(), self._ledger.marking_run():
                self._warn(setup_problems(self._notify, self._home, is_thorough=False))
                self._tell_of_repeated_deaths()
                yield
        except BaseException as error:
            self.failed(error)
            raise
        self._warn(self._outbox.send())

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        self._has_started = True
        with self._ledger.changing() as memory:
            memory.failed_start = None

    def finished(self, db: Checkpoint, ending: Ending, summary: Summary) -> None:
        counts = summary["counts"]
        if summary["fallbacks"] or counts["skipped"] or counts["failed"]:
            night = night_of(db, ending.batch, ending.run_id)
        else:  # so that a good night's rows are not read again
            night = Night(counts["succeeded"] + counts["retried"], 0, 0, 0, None, {})
        found = []
        if summary["state"] == "interrupted" and ending.signals and ending.signals[0] != signal.SIGINT:
            found.append(troubles.of_signal(ending.signals[0]))
        with self._ledger.changing() as memory:
            memory.failed_start = None
            found += troubles.of_run(summary, night, memory.fallback_share, self._command)
            if night.results >= troubles.FEWEST_ROWS:
                memory.fallback_share = night.fallbacks / night.results
            self._put(memory, found, summary)
            # Trouble that has passed is news when it comes back.
            memory.told = {trouble.key: memory.told[trouble.key] for trouble in found}

    def failed(self, error: BaseException) -> None:
        """The run has ended with no summary of its own."""
        if not self._is_trouble(error):
            return
        is_seen = is_attended() and not self._has_started and not isinstance(error, Interrupted)
        if is_seen and not self._ledger.exists():
            return  # A first try that fails leaves no folder behind.
        summary = (
            no_batch_summary(error) if isinstance(error, Interrupted | WriteError) else error_summary(error)
        )
        with self._ledger.changing() as memory:
            if isinstance(error, Interrupted):
                trouble = troubles.of_signal(error.signal)
            elif isinstance(error, JobLocked) and error.held_since:
                trouble = troubles.of_overlap(error.held_since)
            else:
                message = error_summary(error)["error"]
                trouble = troubles.of_error(message, has_started=self._has_started)
                if not self._has_started:
                    memory.failed_start = FailedStart(time.time(), message)
            if is_seen:
                return
            self._put(memory, [trouble], summary)
        self._warn(self._outbox.send())

    def _is_trouble(self, error: BaseException) -> bool:
        if isinstance(error, Interrupted):
            return error.signal != signal.SIGINT
        if not isinstance(error, Exception) or is_brief_overlap(error):
            return False
        # `retry` is typed by a person, who may well name a row that is not there.
        is_mistyped = self._command == "retry" and isinstance(error, UsageError)
        return self._has_started or not is_mistyped

    def _tell_of_repeated_deaths(self) -> None:
        """A death is told of when the next run ends. That never comes if every run dies."""
        with self._ledger.changing() as memory:
            if len(memory.deaths) < 2:
                return
            trouble, memory.deaths = troubles.of_deaths(memory.deaths, "deaths"), []
            self._put(memory, [trouble], {"state": "error", "error": trouble.headline})
        warn(self.news)
        self._warn(self._outbox.send())

    def _put(self, memory: Memory, found: list[Trouble], summary: Summary) -> None:
        now, news = time.time(), []
        if memory.deaths:
            found, memory.deaths = [*found, troubles.of_deaths(memory.deaths, f"death {now}")], []
        for trouble in found:
            told = memory.told.get(trouble.key)
            # Rows that wait for a person are told of once, as other failed rows are.
            if not told or trouble.size > told.size or (not trouble.size and now - told.at > REMIND_AFTER):
                news.append(trouble)
                told = Told(now, 0)
            memory.told[trouble.key] = Told(told.at, trouble.size)
        self.news = [trouble.headline for trouble in news]
        is_done = summary["state"] in ("complete", "partial")
        is_success = is_done and not any(trouble.is_of_this_run for trouble in found)
        memory.recipients = self._outbox.recipient_ids
        if self._notify:
            message = Message(now, troubles.describe(self._job, self._state, found, summary), summary)
            self._outbox.put(message, is_news=bool(news), is_success=is_success)

    def _warn(self, problems: Iterator[str]) -> None:
        for problem in problems:
            if not any(problem.startswith(earlier) for earlier in self.problems):
                self.problems.append(problem)
                warn([problem])
