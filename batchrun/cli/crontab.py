"""A crontab line that does what the same words do in this terminal."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.folder import find_state
from ..errors import UsageError
from ..job import command_line
from ..job.load import Job, JobSource, load_job, salvage
from ..job.locations import is_url
from ..job.request_headers import VARIABLE
from ..job.task_parts import every_task
from ..job.task_settings import PluginTaskSettings
from ..models.providers import variables_read
from ..review.targets import Kept, check_target, inputs, job_files
from ..sources.registry import path_for_naming
from . import options

_FIELDS = {
    "minute": (0, 59),
    "hour": (0, 23),
    "day of the month": (1, 31),
    "month": (1, 12),
    "weekday": (0, 7),
}
_NAMES = {
    "month": "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    "weekday": "mon|tue|wed|thu|fri|sat|sun",
}
_WORDS = ("@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually", "@reboot")
_CRONS_PATH = ("/usr/bin", "/bin")
LONGEST_COMMAND = 990


def crontab_line(
    schedule: str, words: Sequence[str], flags: dict[str, Any], log_file: str | None
) -> tuple[str, list[str]]:
    """`flags` are `words` as `run` reads them. Returns the line, and advice."""
    paths, env_file = flags["paths"], flags["env_file"]
    if "-" in paths:
        raise UsageError("cron has no standard input to read rows from. Name a file.")
    source, data = options.take_job(flags)
    job = load_job(source)
    if not (data or job.settings.input.path):
        raise UsageError("There is no input. Name a file after the job, or set input.path.")
    # The input need not be there yet.
    rows = path_for_naming(data) if data else source.folder / (job.settings.input.path or "")
    state = find_state(flags["state"], source.folder if source.file else rows.parent)
    log = Path(log_file or job.source.folder / f"{job.name}.log").absolute()
    kept = [*inputs(rows), *job_files(job.source)]
    for name in ("output", "log"):
        if flags[name] not in (None, "-"):
            check_target(Path(flags[name]), f"--{name}", kept)
    check_log_file(log, job.source, data, env_file, flags["output"])
    if not log.parent.is_dir():
        raise UsageError(f"--log-file {log} is in a folder that does not exist, so cron would run nothing.")
    named = {*paths, env_file, flags["output"], flags["log"], flags["state"]} - {None, "-"}
    arguments = [os.path.abspath(word) if word in named and not is_url(word) else word for word in words]
    arguments += [] if flags["state"] else ["--state", str(state)]
    arguments += ["--log-file", str(log)]
    script = Path(sys.executable).with_name("batchrun")
    program = [str(script)] if script.is_file() else [sys.executable, "-m", "batchrun"]
    homes = [home for home in dict.fromkeys(_program_homes(job)) if home not in _CRONS_PATH]
    search = f"PATH={shlex.quote(':'.join([*homes, *_CRONS_PATH]))} " if homes else ""
    command = f"cd {shlex.quote(os.getcwd())} && {search}{shlex.join([*program, 'run', *arguments])}"
    # cron mails whatever is printed, which is to be only trouble.
    if flags["as_json"] or flags["output"] == "-":
        command += f" >> {shlex.quote(str(log))}"
    if re.search(r"[\x00-\x1f\\]", command) or len(command) > LONGEST_COMMAND:
        raise UsageError(
            f"cron cannot take line breaks, backslashes or over {LONGEST_COMMAND} characters. Move "
            "settings into the job file."
        )
    advice = ["Add that line with `crontab -e`."]
    tasks = list(every_task(job.settings.task, job.fallbacks))
    needed = {name for task in tasks if task.model for name in variables_read(task)}
    needed.update(*(task.variables for task in tasks if isinstance(task, PluginTaskSettings)))
    for recipient in job.settings.notify:
        needed.update(VARIABLE.findall(" ".join([recipient.url, *recipient.command])))
    needed.update(
        VARIABLE.findall(f"{data or job.settings.input.path} {flags['output'] or job.settings.results.to}")
    )
    if not job.settings.notify:
        advice.append("Trouble goes only to cron's mail. If nobody reads that, give the job a `notify`.")
    if not env_file and (keys := sorted(needed)):
        advice.append(
            f"cron will not have {', '.join(keys)}. Put NAME=value in a file, and add --env-file FILE."
        )
    # To cron, a bare % ends the command.
    return f"{_checked(schedule)} " + command.replace("%", r"\%"), advice


def check_log_file(
    log: Path, source: JobSource, data: str | None, env_file: str | None, output: str | None
) -> None:
    """The job may be broken, which is for the log to record."""
    written = {key: salvage(source, key) for key in ("input", "task", "fallback", "errors")}
    kept = [*inputs(data), *job_files(dataclasses.replace(source, written=written))]
    for option, path in (("--env-file", env_file), ("--output", output)):
        if path:
            kept.append(Kept(Path(path), f"the {option}"))
    check_target(log, "--log-file", kept)


def _checked(schedule: str) -> str:
    fields = schedule.split()
    if schedule.strip() in _WORDS:
        return schedule.strip()
    if len(fields) != len(_FIELDS):
        raise UsageError(
            f"--schedule {schedule!r} needs five fields, in quotes, as in '0 2 * * *' for 02:00 each night."
        )
    for text, (name, (low, high)) in zip(fields, _FIELDS.items(), strict=True):
        value = rf"(\d\d?|{_NAMES.get(name, '(?!)')})"
        entry = rf"({value}|(\*|{value}-{value})(/[1-9]\d?)?)"
        numbers = map(int, re.findall(r"(?<![/\d])\d+", text))
        if not re.fullmatch(rf"{entry}(,{entry})*", text, re.IGNORECASE) or not all(
            low <= n <= high for n in numbers
        ):
            raise UsageError(f"--schedule has {text!r} for the {name}, which goes from {low} to {high}.")
    return " ".join(fields)


def _program_homes(job: Job) -> Iterator[str]:
    tasks = list(every_task(job.settings.task, job.fallbacks))
    commands = [each.command for each in job.settings.notify] + [task.command for task in tasks]
    commands += [task.api_key_command for task in tasks]
    commands += [tool.mcp.command for task in tasks for tool in task.tools if tool.mcp]
    for command in filter(None, commands):
        program = command_line.split(command, "command")[0]
        if "/" not in program and (found := shutil.which(program)):
            yield os.path.dirname(os.path.abspath(found))
