"""The error types that every layer shares."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

OUTAGE_TYPES = frozenset({"Timeout", "Connection", "Server"})
TRANSIENT_TYPES = OUTAGE_TYPES | {"Transient", "RateLimit"}
REJECTED_TYPES = frozenset({"Empty", "Invalid"})
UNREPEATABLE_TYPES = frozenset({"Truncated", "TooLong", "Refused", "Limit"})
SETUP_TYPES = frozenset({"Auth", "Quota", "ModelNotFound", "Fatal"})
ROW_TYPES = frozenset({"BadRequest", "Permanent", "BadRow", "CommandFailed", "Crash"})
# The row waits for a person's word. No retry, fallback or model touches it.
PERSON_TYPES = frozenset({"InDoubt", "Repeat", "NeedsApproval"})
ERROR_TYPES = TRANSIENT_TYPES | REJECTED_TYPES | UNREPEATABLE_TYPES | SETUP_TYPES | ROW_TYPES | PERSON_TYPES


class Skip(Exception):
    """Raise in a task to leave this row undone on purpose; the message is the reason."""


class TransientError(Exception):
    """Raise in a task when another attempt may work."""


class PermanentError(Exception):
    """Raise in a task when this row can never work."""


class FatalError(Exception):
    """Raise in a task when no row can work: the batch stops and this row stays pending."""


class UsageError(Exception):
    """Bad usage, job or input. Nothing was run."""


class FileError(UsageError):
    """The job's file, or one that an option names, cannot be opened. The command itself may be right."""


class JobLocked(Exception):
    """Another run holds this job."""

    # None where the holder is no run: a command that hangs, or a process that an earlier run has left.
    held_since: float | None = None


class WriteError(Exception):
    """The checkpoint or a result file could not be written."""

    remedy = "Make room or fix the permissions"


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. `batch` holds what was finished, if a batch had been started."""

    def __init__(self, signal: int, batch: Any = None) -> None:
        super().__init__()
        self.signal = signal
        self.batch = batch


@dataclass(eq=False)
class Failure(Exception):
    """A classified error: what rules match, and what a retry or a fallback finds in `ctx.error`."""

    type: str
    message: str
    status: int | None = None
    retry_after: float | None = None
    # Every class name of the exception behind it, for `when`.
    classes: tuple[str, ...] = ()
    traceback: str | None = None
    exception: BaseException | None = field(default=None, repr=False)
    # No connection was made, so nothing can have happened.
    unsent: bool = False
    # It was cut off, so its side effect may or may not have happened.
    uncertain: bool = False
    # A rate limit on how many calls run at once.
    crowded: bool = False
    # Seconds until the limit that it has met lifts, where it says.
    resets_in: float | None = None
    # The step or tool that it came from.
    step: str | None = None
    # The answer that was turned down, as text.
    answer: str | None = field(default=None, repr=False)
    # The end of a failed command's stdout, which is not stored.
    printed: str = field(default="", repr=False)

    @property
    def all_that_was_said(self) -> str:
        """A command may name its trouble on stdout, while its message is some warning from stderr."""
        return f"{self.message}\n{self.printed}" if self.printed else self.message

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"

    def __reduce__(self) -> tuple[Any, ...]:
        # The exception stays behind: many, such as the SDKs' own, do not survive pickling.
        return Failure, (self.type, self.message), {**self.__dict__, "exception": None}


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the likely intended choice, or all of them."""
    known = {choice.casefold(): choice for choice in choices}
    if close := difflib.get_close_matches(word.casefold(), known, n=1):
        return f"Did you mean {known[close[0]]!r}?"
    names = list(known.values())
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
