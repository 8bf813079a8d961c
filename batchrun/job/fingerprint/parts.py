"""What shapes a task's answers, and nothing else."""

import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...jsontext import digest
from ...plugin_guard import guard_of
from .. import command_line
from ..code import label, source_text
from ..includes import included_files
from ..kinds import load_kind
from ..task_settings import PluginTaskSettings, TaskSettings
from .format_1 import describe_function
from .reached import Reach
from .scripts import named_scripts

_INCOMPARABLE = "which cannot be compared"


def task_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """A digest for each part of the task, under the name that a person knows it by."""
    named = {name: digest(value) for name, value in _parts(task, folder, "task") if _is_data(value)}
    named |= _included_parts(task, folder)
    return named | _reached_parts(task, folder, named)


def comparable_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """Without those that are different in every run."""
    return {name: part for name, part in task_parts(task, folder).items() if _INCOMPARABLE not in name}


def format_1_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """What a checkpoint of format 1 knows the task by, so these names and digests must never change."""
    return {
        name: digest(describe_function(value, folder) if callable(value) else value)
        for name, value in _parts(task, folder, "task")
        if value is not None
    }


def _is_data(value: Any) -> bool:
    return value is not None and not callable(value)


def _included_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    parts = {}
    for where, value in _parts(task, folder, "task"):
        if isinstance(value, str | tuple) and where.endswith(
            (".prompt", ".system", ".embed", ".attachments", ".command", ".check")
        ):
            for source in [value] if isinstance(value, str) else value:
                for name, text in included_files(source, folder, where).items():
                    parts[f"{where} ({name})"] = digest(text)
    return parts


def _reached_parts(task: TaskSettings, folder: Path, taken: Collection[str]) -> dict[str, str]:
    """A digest for each piece of the user's own code, and each value, that the named parts lead to."""
    found: dict[tuple[str, str], list[str | None]] = {}
    for where, name, value in Reach(task, folder).parts(task, "task"):
        found.setdefault((where, name), []).append(value)
    parts = {}
    for (where, name), digests in found.items():
        if None in digests:
            # No earlier run has this digest, so the user is asked before any result is reused.
            parts[f"{where} ({name}, {_INCOMPARABLE})"] = os.urandom(8).hex()
        elif f"{where} ({name})" in taken:
            parts[f"{where} (another {name})"] = digest(digests)
        else:
            parts[f"{where} ({name})"] = digest(digests)
    return parts


def _parts(task: TaskSettings, folder: Path, where: str) -> Iterator[tuple[str, Any]]:
    """Those that the task names itself."""
    yield from (
        (f"{where}.{key}", getattr(task, key)) for key in ("prompt", "system", "model", "params", "output")
    )
    yield f"{where}.embed", task.embed
    yield f"{where}.messages", task.messages
    if task.samples > 1:
        yield f"{where}.samples", task.samples
        yield f"{where}.vote_on", sorted(task.vote_on) or None
    yield f"{where}.attachments", task.attachments or None
    yield f"{where}.steps", [step.name for step in task.steps] or None
    yield (
        f"{where}.tools",
        [[tool.name, tool.description, tool.mcp and tool.mcp.only] for tool in task.tools] or None,
    )
    yield from ((f"{step.where}.for_each", step.for_each) for step in task.steps)
    yield f"{where}.workspace", task.workspace
    for key, code in task.functions.items():
        if isinstance(code, str):
            yield f"{where}.{key}", label(code)
            yield f"{where}.{key} ({Path(code.rpartition(':')[0]).name})", source_text(code, folder)
        else:
            yield f"{where}.{key}", code
    if isinstance(task, PluginTaskSettings):
        yield f"{where}.{task.plugin}", [task.options]
        kind = load_kind(task.plugin)
        with guard_of(kind).watching("fingerprint"):
            fingerprint = digest(kind.fingerprint(task.options, folder))
        yield f"{where}.{task.plugin} (its code)", fingerprint
    for key, command in task.commands.items():
        yield from _program(command_line.split(command, f"{where}.{key}"), folder, f"{where}.{key}")
    if task.reflect:
        yield from _parts(task.reflect, folder, f"{where}.reflect")
    for part in (*task.steps, *task.tools):
        yield from _parts(part.task, folder, part.where)
    for tool in task.tools:
        # A server's address is no part of the task, just as a model's is not.
        if tool.mcp and tool.mcp.command:
            yield from _program(tool.mcp.command, folder, f"{tool.where}.mcp")


def _program(words: tuple[str, ...], folder: Path, where: str) -> Iterator[tuple[str, Any]]:
    yield where, words
    for word in named_scripts(words, folder):
        yield f"{where} ({Path(word).name})", hashlib.sha256((folder / word).read_bytes()).hexdigest()
