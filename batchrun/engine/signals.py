"""Ctrl-C, SIGTERM, a lost terminal and `batchrun stop`."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from ..checkpoint.live import StopRequest
from ..errors import Interrupted


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """The first two signals are only noted, so that calls can finish and the run can write its files."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        # One lost terminal is told twice, by the system and by the shell.
        if number != signal.SIGHUP or not received:
            received.append(number)
        if len(received) > 2:
            raise Interrupted(received[0])

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                before = signal.getsignal(number)
                if before is not None and (number, before) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                    signal.signal(number, note)
                    stack.callback(signal.signal, number, before)
        yield received


def note_request(request: StopRequest, received: list[int]) -> None:
    """It counts as SIGTERM. Asking twice is no second signal, since two people may each ask once."""
    if urgency := request.take():
        while len(received) < (2 if urgency == "now" else 1):
            received.append(signal.SIGTERM)
