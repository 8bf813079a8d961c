"""What each function and command of a task leads to, beyond what the task names itself."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .. import command_line
from ..code import load_function, module_of, modules_behind
from ..output import ClassSchema
from ..task_parts import every_task
from ..task_settings import TaskSettings
from .credentials import is_credential_file
from .data_files import file_digest
from .imports import Module
from .objects import Digest, object_parts
from .own_state import OwnState
from .ownership import is_own_file
from .reloading import files_opened_by
from .scripts import named_scripts, scripts_behind, scripts_started


class Reach:
    def __init__(self, task: TaskSettings, folder: Path) -> None:
        self._task, self._folder = task, folder

    @functools.cached_property
    def _state(self) -> OwnState:
        """One function may read what another counts, so the state is that of all of them."""
        codes = (code for task in every_task(self._task) for code in (*task.functions.values(), task.confirm))
        return OwnState(load_function(code, self._folder, "task") for code in codes if code)

    def parts(self, task: TaskSettings, where: str) -> Iterator[tuple[str, str, Digest]]:
        """The place in the job, the name and the digest of each."""
        for key, code in task.functions.items():
            if isinstance(code, str):
                yield from ((f"{where}.{key}", *part) for part in self._reference(code))
            else:
                yield from ((f"{where}.{key}", *p) for p in object_parts(code, self._folder, self._state))
        if isinstance(task.output, ClassSchema):
            # Its validators shape the results, and are no part of its schema.
            model = task.output.model
            yield from ((f"{where}.output", *p) for p in object_parts(model, self._folder, self._state))
        for key, command in task.commands.items():
            words = command_line.split(command, f"{where}.{key}")
            yield from ((f"{where}.{key}", *part) for part in self._command(words))
        if task.reflect:
            yield from self.parts(task.reflect, f"{where}.reflect")
        for inner in (*task.steps, *task.tools):
            yield from self.parts(inner.task, inner.where)
        for tool in task.tools:
            if tool.mcp and tool.mcp.command:
                yield from ((f"{tool.where}.mcp", *part) for part in self._command(tool.mcp.command))

    def _command(self, words: tuple[str, ...]) -> list[tuple[str, str]]:
        named = named_scripts(words, self._folder)
        covered = {Path(os.path.normpath(self._folder / word)) for word in named}
        scripts = scripts_behind(words, self._folder)
        return sorted((self._label(path), scripts[path]) for path in scripts.keys() - covered)

    def _reference(self, code: str) -> list[tuple[str, str]]:
        named = getattr(module_of(code, self._folder), "__file__", None)
        modules = modules_behind(code, self._folder)
        commands = (words for module in modules.values() for words in module.source.commands)
        files = dict(self._data(modules)) | scripts_started(commands, self._folder)
        parts = [(self._label(path), files[path]) for path in files.keys() - modules.keys()]
        parts += [(module.label, module.source.digest) for p, module in modules.items() if str(p) != named]
        return sorted(parts)

    def _data(self, modules: Mapping[Path, Module]) -> Iterator[tuple[Path, str]]:
        """The files that were read on import, but for those that the code keeps its own records in."""
        opened = [file for path in modules for file in files_opened_by(path)]
        written = {file.path for file in opened if file.is_written}
        written |= {Path(os.path.abspath(p)) for module in modules.values() for p in module.source.writes}
        for file in opened:
            if file.path in written or is_credential_file(file.path):
                continue
            if not is_own_file(file.path, self._folder) and not is_own_file(file.path, file.module.parent):
                continue
            is_state = (
                self._state.has_object(file.variables.get(name))
                for name in modules[file.module].source.names_set_at(file.line)
            )
            if not any(is_state) and (digest := file_digest(file.path)):
                yield file.path, digest

    def _label(self, path: Path) -> str:
        return str(path.relative_to(self._folder)) if path.is_relative_to(self._folder) else path.name
