"""`--log`: each event as a line of JSON."""

from pathlib import Path

from ..errors import UsageError, WriteError
from ..events import Event, Listener
from .story import event_line


class EventLog(Listener):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise UsageError(
                f"--log {path} cannot be written: {error.strerror}. Choose another path."
            ) from None

    def event(self, event: Event) -> None:
        try:
            self._file.write(event_line(event._asdict()))
        except OSError as error:
            raise WriteError(f"{self._path} cannot be written: {error.strerror}.") from None

    def close(self) -> None:
        self._file.close()
