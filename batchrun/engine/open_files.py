"""The limit on open files, which bounds how many calls can go at once."""

import contextlib
import resource

from ..events import Listener
from ..limits.concurrency import AUTO_CEILING
from .plan import Plan

# Open files that are kept for the checkpoint, the loop and imports.
OWN_FILES = 48


def _allow_open_files(wanted: int) -> int:
    """Returns how many of them may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= soft < wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def fit_open_files(plan: Plan, listener: Listener) -> None:
    """Raise the limit on open files, and where it will go no higher, make fewer calls at once."""
    endpoints = [endpoint for endpoint in plan.endpoints if endpoint.takes_slot or endpoint.is_model]
    # A socket and one that is closing; or three pipes and a process.
    per_slot = sum(2 if endpoint.is_model else 4 for endpoint in endpoints)
    chosen = plan.job.settings.limits.concurrency
    limit = _allow_open_files(per_slot * (chosen or AUTO_CEILING) + 1024)
    most = max((limit - OWN_FILES) // per_slot, 1)
    for endpoint in endpoints:
        endpoint.pacer.ceiling = most
    if chosen and most < chosen:
        listener.say(f"{most:,} calls at once, not {chosen:,}: `ulimit -n` allows {limit:,} open files")
