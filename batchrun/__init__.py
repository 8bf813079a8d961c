"""Run a prompt, a function or a command over every row of a file, and never pay for a finished row twice."""

from typing import TYPE_CHECKING, Any

from .errors import (
    Failure,
    FatalError,
    Interrupted,
    JobLocked,
    PermanentError,
    Skip,
    TransientError,
    UsageError,
)

if TYPE_CHECKING:
    from .api import Batch, Context, approve, compare, deny, load, resolve, resume, retry, run, stop

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Context",
    "Failure",
    "FatalError",
    "Interrupted",
    "JobLocked",
    "PermanentError",
    "Skip",
    "TransientError",
    "UsageError",
    "approve",
    "compare",
    "deny",
    "load",
    "resolve",
    "resume",
    "retry",
    "run",
    "stop",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and worker processes start quickly.
    if name in __all__:
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module 'batchrun' has no attribute {name!r}")
