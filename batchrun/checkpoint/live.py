"""Two small files through which a run and other processes talk: its status, and a request that it stop.

Each names the holder of the job's lock that it is from or for, so what a killed run has left means nothing.
"""

import contextlib
import json
import time
from typing import Any, Literal

from ..errors import UsageError
from ..events import Listener, Status
from .folder import JobFolder

# `soon` gives calls in flight their time, and `now` does not.
Urgency = Literal["soon", "now"]


class StatusFile(Listener):
    """It is not synced, and a run goes on without it where it cannot be written."""

    def __init__(self, folder: JobFolder) -> None:
        self._path, self._temporary = folder.path / "live.json", folder.path / ".live.json"
        self._folder, self._batch = folder, ""

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        self._batch = batch

    def status(self, status: Status) -> None:
        content = {
            "holder": self._folder.holder(),
            "batch": self._batch,
            "at": time.time(),
            "in_flight": status.in_flight,
            "waiting": status.waiting and status.waiting.text,
            "rate": status.rate,
            "seconds_left": status.seconds_left,
            "stopping": status.is_stopping,
            "counts": dict(status.counts),
            "cost_usd": status.cost_usd,
        }
        try:
            self._temporary.write_text(json.dumps(content))
            self._temporary.replace(self._path)
        except OSError:
            self.ended()

    def ended(self) -> None:
        for path in (self._path, self._temporary):
            with contextlib.suppress(OSError):
                path.unlink()

    def read(self) -> dict[str, Any] | None:
        """None unless the run that wrote it is alive."""
        try:
            content: dict[str, Any] = json.loads(self._path.read_bytes())
        except OSError, ValueError:
            return None
        return content if content["holder"] and content["holder"] == self._folder.holder() else None


class StopRequest:
    """Unlike a signal, it reaches a run in a thread or in another container, and can reach nothing else."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder, self._path = folder, folder.path / "stop"

    def make(self, holder: str, urgency: Urgency) -> None:
        try:
            self._path.write_text(json.dumps([holder, urgency]))
        except OSError as error:
            raise UsageError(
                f"{self._path} cannot be written: {error.strerror}. "
                f"Send SIGTERM to the run instead ({self._folder.describe(holder)})."
            ) from None

    @property
    def is_waiting(self) -> bool:
        return self._path.exists()

    def take(self) -> Urgency | None:
        """For the holder of the lock."""
        try:
            holder, urgency = json.loads(self._path.read_bytes())
            self._path.unlink()
        except OSError, ValueError:  # There is none, or it is not written yet.
            return None
        return urgency if holder == self._folder.holder() else None
