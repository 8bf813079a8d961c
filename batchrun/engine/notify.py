"""`notify`: tell someone when a run stops or has new failures."""

import json
import os
import subprocess
from collections.abc import Mapping
from typing import Any

from ..executors.children import start_apart
from ..executors.processes import kill_group
from ..job import command_line
from ..job.load import Job

TIMEOUT = 60.0


def is_news(summary: Mapping[str, Any]) -> bool:
    return bool(summary["state"] == "stopped" or summary["new_failures"])


def notify(job: Job, summary: Mapping[str, Any]) -> str | None:
    """Returns what went wrong, which is never the batch's concern."""
    assert job.settings.notify
    words = command_line.split(job.settings.notify, "notify")
    try:
        with start_apart(
            words, os.environ, stdin=subprocess.PIPE, stdout=2, cwd=job.source.folder
        ) as process:
            try:
                process.communicate(json.dumps(summary, indent=2).encode() + b"\n", TIMEOUT)
            finally:
                if process.returncode is None:
                    kill_group(process.pid)
    except OSError as error:
        return f"notify: {words[0]} cannot be started: {error.strerror}."
    except subprocess.TimeoutExpired:
        return f"notify: {words[0]} was ended after {TIMEOUT:.0f}s."
    return f"notify: {words[0]} ended with exit {process.returncode}." if process.returncode else None
