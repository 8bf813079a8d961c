"""`stop`: ask a job's run to end, and wait until it has."""

import time

from .checkpoint.folder import JobFolder, find_state
from .checkpoint.live import StopRequest
from .errors import JobLocked, UsageError
from .job.load import is_job_file
from .review.locate import State, find_jobs, locate

# How long a run is given to take the request, in seconds.
ANSWER_TIME = 30.0


def job_to_stop(reference: str | None, state: State) -> JobFolder:
    """A job whose first run is still reading its input has no batch yet, so it is not found through one."""
    jobs = find_jobs(reference, state)
    if not jobs:
        raise UsageError(f"There is no job in {find_state(state)}. Name a job file or --state.")
    if reference:
        is_found = len(jobs) == 1 and (jobs[0].name == reference or is_job_file(reference))
        return jobs[0] if is_found else locate(reference, state)[0]
    if len(jobs) > 1:
        names = (f"{job.name} (running)" if job.is_locked() else job.name for job in jobs)
        raise UsageError(f"There are several jobs here. Name one: {', '.join(names)}.")
    return jobs[0]


def stop_run(folder: JobFolder, *, now: bool = False, wait: bool = True) -> bool:
    """Returns whether there was a run. One that starts later is left alone."""
    if (holder := folder.holder()) is None:
        return False
    request, deadline = StopRequest(folder), time.monotonic() + ANSWER_TIME
    request.make(holder, "now" if now else "soon")
    while wait and folder.holder() == holder:
        if time.monotonic() > deadline and request.is_waiting:
            raise JobLocked(
                f"The run of job {folder.name!r} ({folder.describe(holder)}) has not answered in "
                f"{ANSWER_TIME:g}s. It may be suspended, or busy with its files. It stops as soon as it can."
            )
        time.sleep(0.05)
    return True
