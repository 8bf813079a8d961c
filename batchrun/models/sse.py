"""Streams of events: server-sent, or one JSON value a line."""

import re

_LINE_END = re.compile(rb"\r\n|\r|\n")


class LineParser:
    """Takes a stream in any pieces, and gives each whole line."""

    def __init__(self) -> None:
        self._line: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        *ended, rest = chunk.split(b"\n")
        if ended:
            ended[0], self._line = b"".join([*self._line, ended[0]]), []
        self._line.append(rest)
        return ended


class EventParser:
    """Takes a stream in any pieces, and gives the data of each whole event."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        # A CRLF that is split between two pieces is one line end.
        *ended, rest = _LINE_END.split(chunk.removeprefix(b"\n") if self._after_return else chunk)
        self._after_return = chunk.endswith(b"\r")
        events = []
        for line in ended:
            if self._line:
                line, self._line = b"".join([*self._line, line]), []
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        if rest:
            self._line.append(rest)
        return events
