"""The commands that the page has started.

Each is a process of its own, with the job's lock, signals and exit code as if a person had typed it. It
depends on nothing of this process, and so goes on when the page is closed.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

from ...checkpoint.folder import JobFolder
from ...errors import UsageError
from ...streams import ATTENDED

OUTPUT_SHOWN = 4000


class Command:
    def __init__(self, number: int, folder: JobFolder, title: str, words: Sequence[str], given: str) -> None:
        self.number, self.job, self.title, self.name = number, folder.name, title, words[0]
        # The end of what it has printed, once it has ended.
        self.output = ""
        self.code: int | None = None
        self.ended = threading.Event()
        # -P keeps a file in the current folder from standing in for a module.
        line = [
            sys.executable,
            "-P",
            "-m",
            "batchrun",
            self.name,
            f"--state={folder.path.parent}",
            *words[1:],
        ]
        try:
            self._printed = tempfile.TemporaryFile()  # noqa: SIM115
            with tempfile.TemporaryFile() as stdin:
                stdin.write(given.encode())
                stdin.seek(0)
                self.process = subprocess.Popen(
                    line,
                    stdin=stdin,
                    stdout=self._printed,
                    stderr=self._printed,
                    start_new_session=True,
                    env={**os.environ, ATTENDED: "1"},
                )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"`batchrun {self.name}` cannot be started: {error}. Nothing was done."
            ) from None
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        code = self.process.wait()
        with self._printed as file:
            file.seek(max(file.seek(0, os.SEEK_END) - OUTPUT_SHOWN, 0))
            self.output = file.read().decode(errors="replace").strip()
        self.code = code
        self.ended.set()

    @property
    def is_running(self) -> bool:
        return self.code is None

    @property
    def has_failed(self) -> bool:
        """Exit code 1 says only that the batch has failed rows."""
        return self.code not in (None, 0, 1)

    @property
    def was_refused(self) -> bool:
        """It has done nothing: it was asked for something wrong, or another run holds the job."""
        return self.code in (2, 75)


class Commands:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        # Those that are running, those that have failed, and the latest, until a person dismisses them.
        self.shown: list[Command] = []
        self._lock = threading.Lock()

    def start(self, folder: JobFolder, title: str, words: Sequence[str], given: str) -> Command:
        command = Command(next(self._numbers), folder, title, words, given)
        with self._lock:
            self.shown = [*(one for one in self.shown if one.is_running or one.has_failed), command]
        return command

    def dismiss(self, number: int) -> None:
        with self._lock:
            self.shown = [one for one in self.shown if one.number != number or one.is_running]
