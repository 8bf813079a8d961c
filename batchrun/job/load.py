"""From a job file, or the same settings as flags, to a validated Job."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import jsontext
from ..errors import FileError, UsageError, nearest
from . import command_line
from . import values as v
from .code import label
from .fingerprint.parts import format_1_parts, task_parts
from .inheritance import resolve_fallbacks, resolve_task
from .kinds import name_clashes
from .prompt_mistakes import refuse_file_name
from .settings import Settings, check_table_settings
from .stored import NOT_STORED, map_sensitive, refuse_missing_secrets
from .task_keys import RESERVED_KEYS
from .task_parts import every_task, parts_of
from .task_settings import FallbackSettings
from .yaml_text import parse_yaml

# `--set` takes these as typed: as YAML, `Classify: {{ text }}` would be a mapping and `007` a number.
_TEXT_KEYS = {
    *("skip_if", "delimiter", "key", "path", "sheet", "records", "query", "table", "to"),
    *("prompt", "messages", "system", "embed", "model", "name"),
}
_SHORTHANDS = {"key": "input.key", "concurrency": "limits.concurrency"}


@dataclass(frozen=True)
class JobSource:
    """Where a job's settings come from. A batch keeps this, so `resume` reads the job as it is then."""

    folder: Path
    name: str
    file: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    # The settings of a job with no file, or the last ones seen in a file that may be gone.
    written: dict[str, Any] = field(default_factory=dict)
    # A program has handed it over, and `name` is only a default, which other jobs may have too.
    is_unnamed: bool = False

    @classmethod
    def from_file(cls, path: Path) -> JobSource:
        if not path.is_file():
            raise FileError(f"There is no job file {path}. `batchrun init` writes one.")
        return cls.at(path)

    @classmethod
    def at(cls, path: Path) -> JobSource:
        """The file need not be there."""
        return cls(path.absolute().parent.resolve(), job_name(path.stem), path.absolute())

    @classmethod
    def of(cls, job: Any, input_path: Path | None) -> JobSource:
        """From a job file, its settings or a function. A job with no file is named after its input."""
        if isinstance(job, JobSource):
            return job
        if isinstance(job, str | os.PathLike):
            return cls.from_file(Path(job).expanduser())
        if callable(job):
            return cls(Path.cwd(), job_name(label(job)), written={"task": {"python": job}}, is_unnamed=True)
        stem = "job" if input_path is None else "stdin" if str(input_path) == "-" else input_path.stem
        return cls(
            Path.cwd(), job_name(stem), written=v.mapping(job, "The job"), is_unnamed=input_path is None
        )

    def with_settings(self, settings: Mapping[str, Any]) -> JobSource:
        """Apply keywords. A section such as `retry={...}` changes only the keys that it has."""
        overrides: dict[str, Any] = {}
        for name, value in settings.items():
            if isinstance(value, Mapping) and "." not in name and name != "fallback" and name != "errors":
                overrides |= {f"{name}.{key}": entry for key, entry in value.items()}
            else:
                overrides[_SHORTHANDS.get(name, name)] = value
        return self.overridden(overrides)

    def overridden(self, overrides: Mapping[str, Any]) -> JobSource:
        earlier = {key: value for key, value in self.overrides.items() if key not in overrides}
        return dataclasses.replace(self, overrides={**earlier, **overrides})

    @classmethod
    def from_json(cls, text: str) -> JobSource:
        saved = jsontext.loads(text)
        return cls(
            **{**saved, "folder": Path(saved["folder"]), "file": saved["file"] and Path(saved["file"])}
        )

    def with_commands(self) -> JobSource:
        """A batch does not store the commands of a job file. This has them as the file does now."""
        in_file: dict[str, Any] = {}
        if self.file and NOT_STORED in str(self.written):
            with contextlib.suppress(UsageError):
                map_sensitive(_read_file(self.file), lambda value, where: in_file.setdefault(where, value))
        written = map_sensitive(self.written, lambda value, where: in_file.get(where, value))
        return dataclasses.replace(self, written=written)


@dataclass(frozen=True)
class Job:
    name: str
    source: JobSource
    settings: Settings
    fallbacks: tuple[FallbackSettings, ...]

    def renamed(self, name: str) -> Job:
        other = dataclasses.replace(self, name=name)
        # What has been worked out about the task holds for both.
        vars(other).update({key: value for key, value in vars(self).items() if key != "name"})
        return other

    @property
    def is_unnamed(self) -> bool:
        return self.source.is_unnamed and not self.settings.name

    @cached_property
    def parts(self) -> dict[str, str]:
        """Worked out once, before any row runs: a task may change the values that it reads."""
        return task_parts(self.settings.task, self.source.folder)

    @cached_property
    def fingerprint(self) -> str:
        # In a list, so that it is never the same as a version from format 1.
        return jsontext.digest([self.parts])[:12]

    @cached_property
    def format_1_parts(self) -> dict[str, str]:
        return format_1_parts(self.settings.task, self.source.folder)

    @property
    def model(self) -> str | None:
        """Or the models, where its steps use several."""
        models = dict.fromkeys(
            part.model for part in parts_of(self.settings.task) if part.model and not part.steps
        )
        return ", ".join(models) or None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """Of a row's result, which in a sequence is the last step's."""
        task = self.settings.task
        return task.output or (task.steps[-1].task.output if task.steps else None)

    @property
    def has_attachments(self) -> bool:
        return any(part.attachments for part in parts_of(self.settings.task))

    @property
    def description(self) -> str:
        """The task in a few words. A command's arguments are left out, as they may hold a secret."""
        task = self.settings.task
        if task.steps:
            return f"steps {', '.join(step.name for step in task.steps)}"
        if task.python:
            return task.python if isinstance(task.python, str) else f"function {label(task.python)}"
        if task.command:
            return f"command {command_line.split(task.command, 'task.command')[0]}"
        return f"prompt, {task.samples} samples" if task.samples > 1 else task.kind

    @cached_property
    def approval_rules(self) -> str:
        """A digest of its `approve` settings, which are no part of the task."""
        return jsontext.digest([task.approve for task in every_task(self.settings.task, self.fallbacks)])

    @cached_property
    def signature(self) -> str:
        """Changes with any setting at all."""
        return jsontext.digest([self.fingerprint, re.sub(r" at 0x\w+", "", ascii(self.settings))])


def is_job_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def job_name(stem: str) -> str:
    return re.sub(r"[^\w .()+@=-]", "_", stem).lstrip(" .()+@=-")[:80] or "job"


def load_job(source: JobSource) -> Job:
    if source.file and source.file.is_file():
        source = dataclasses.replace(source, written=_read_file(source.file))
    try:
        raw: Any = source.written
        for path, value in source.overrides.items():
            raw = _with_value(raw, path.split("."), value, path)
        refuse_missing_secrets(raw)
        settings = v.check(Settings, raw, "")
        task = resolve_task(settings.task, raw.get("task") or {}, "task")
        settings = dataclasses.replace(settings, task=task)
        if settings.limits.tpm and not any(part.model for part in parts_of(task)):
            raise UsageError("limits.tpm needs a `model`: only then are tokens known. Use limits.rpm.")
        check_table_settings(settings)
        if settings.results.explode and task.output:
            _check_explode(settings.results.explode, task.output)
        fallbacks = resolve_fallbacks(settings.fallback, task, "fallback")
        for part in every_task(task, fallbacks):
            for key in ("prompt", "system", "embed"):
                if text := getattr(part, key):
                    refuse_file_name(text, key, source.folder)
    except UsageError as error:
        message = f"{error}{name_clashes(RESERVED_KEYS)}"
        raise UsageError(f"{source.file.name}: {message}" if source.file else message) from None
    return Job(settings.name or source.name, source, settings, fallbacks)


def _check_explode(name: str, schema: dict[str, Any]) -> None:
    """Against what the output's schema is sure to say."""
    lists = ["output"] if schema.get("type") == "array" else []
    if isinstance(each := schema.get("items"), dict):
        schema = each
    if "properties" not in schema and schema.get("type", "object") == "object":
        return
    fields = schema.get("properties", {}).items()
    lists += [
        key for key, field in fields if isinstance(field, dict) and "array" in field.get("type", "array")
    ]
    if name not in lists:
        hint = nearest(name, lists) if lists else "Give `output` a field such as `people: [string]`."
        raise UsageError(f"results.explode is {name!r}, which is no list in the task's output. {hint}")


def salvage(source: JobSource, key: str) -> Any:
    """What a job that may be broken has under one of its top keys; None if that cannot be read."""
    raw: Any = source.written
    if source.file and os.path.isfile(source.file):
        raw = {}
        with contextlib.suppress(OSError, UsageError):
            try:
                raw = _read_file(source.file)
            except UsageError:
                text = source.file.read_text("utf-8-sig", "replace")
                if section := re.search(rf"^{key}:\s.*(\n([ \t#-].*)?$)*", text, re.MULTILINE):
                    raw = parse_yaml(section[0], key)
    with contextlib.suppress(UsageError):
        for path, value in source.overrides.items():
            if path.partition(".")[0] == key:
                raw = _with_value(raw, path.split("."), value, path)
    return raw.get(key)


def parse_override(assignment: str) -> tuple[str, Any]:
    path, equals, text = assignment.partition("=")
    if not equals or not path:
        raise UsageError(f"--set {assignment} has no value. Write KEY=VALUE, as in --set limits.rpm=500.")
    if text == "null":
        return path, None
    parent, _, key = path.rpartition(".")
    if (key in _TEXT_KEYS and not parent.endswith("params")) or (key == "command" and text[:1] != "["):
        return path, text
    return path, parse_yaml(text, f"--set {path}")


def _with_value(node: Any, keys: list[str], value: Any, path: str) -> Any:
    if not keys:
        return value
    key, *rest = keys
    if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
        return [_with_value(e, rest, value, path) if i == int(key) else e for i, e in enumerate(node)]
    if node is not None and not isinstance(node, Mapping):
        raise UsageError(f"{path} cannot be set: what the job has in that place has no {key!r}.")
    merged = {**(node or {}), key: _with_value((node or {}).get(key), rest, value, path)}
    if value is None and not rest:  # `--set limits.rpm=null` brings the default back
        del merged[key]
    return merged


def _read_file(path: Path) -> dict[str, Any]:
    try:
        written = parse_yaml(path.read_text("utf-8-sig"), path.name)
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as a UTF-8 job file: {error}") from None
    if not isinstance(written, dict):
        raise UsageError(f"{path} is not a job file: it needs a `task:` section. `batchrun init` writes one.")
    return written
