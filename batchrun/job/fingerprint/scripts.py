"""Find the user's own scripts that a command runs, and those that they run in turn."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..command_line import JINJA_TAG
from .credentials import is_credential_file
from .data_files import file_digest
from .imports import Imports
from .ownership import is_own_file
from .python_source import parse_source
from .reloading import remove_stale_bytecode

# Checkpoints of format 1 know a command by the scripts that this finds, so it must never change.
_NAMED = re.compile(r".*\.(awk|bash|jq|js|lua|mjs|php|pl|py|r|rb|sh|sql|ts)", re.IGNORECASE)
_SUFFIX = re.compile(r"\.(awk|bash|[cm]?js|jl|jq|ksh|lua|php|pl|pm|py|r|rb|sed|sh|sql|ts|zsh)", re.IGNORECASE)
_PYTHON = re.compile(r"python[\d.]*|pypy[\d.]*")
# The first file after one of these is a script, whatever it is called.
_RUNNER = re.compile(rf"\.|source|(ba|da|k|z)?sh|{_PYTHON.pattern}|node|perl|ruby|php|lua|Rscript")
# These take a script after -f.
_FILTER = re.compile(r"[gmn]?awk|sed|jq|psql|make")
# What follows one of these is written, so it changes as the command runs.
_OUTPUT = re.compile(r">+|-o|--out(put|file)?(-file)?|--log(-?file)?")
_WRITERS = {"tee", "touch", "rm"}
_COPIERS = {"cp", "mv"}
# The program is the first word after any of these.
_PREFIX = re.compile(r"\w+=.*|-.*|\d.*|env|exec|time|timeout|nice|nohup|xargs|sudo|if|then|else|do|while|!")
_COMMENT = re.compile(r"^[ \t]*#.*|[ \t]# [^\"'\n]*$", re.MULTILINE)
_SEPARATORS = {";", "|", "&", "(", ")", "`", "\n"}
_WORD = re.compile(r""">+|[;|&()`\n<]|[^\s;|&()`<>"'\\,]+""")
_QUOTE = re.compile(r"""\\*["']""")
_OWN_FOLDER = re.compile(r"\$\(dirname [^()]*\)|`dirname [^`]*`")
_QUOTED = re.compile(r"""(?=(["'])(.+?)\1)""", re.DOTALL)
# A larger file is a program or a dump, and its words are not looked at.
_LARGEST_SCRIPT = 200_000


def named_scripts(words: Sequence[str], folder: Path) -> Iterator[str]:
    """The words of a command that are plainly scripts."""
    for index, word in enumerate(words):
        is_script = _NAMED.fullmatch(word) or (index == 0 and word.startswith("."))
        if is_script and len(word) < 255 and (folder / word).is_file():
            yield word


def scripts_behind(words: Sequence[str], folder: Path) -> dict[Path, str]:
    """A digest for each script and module. Logs, databases, inputs and outputs are left out."""
    search = _Search(folder)
    search.command([JINJA_TAG.sub("$_", word) for word in words], None)
    return {path: digest for path, digest in search.found.items() if path not in search.written}


def scripts_started(commands: Iterable[Sequence[str]], folder: Path) -> dict[Path, str]:
    """The same for the commands that Python code starts, each a list of words or one line for a shell."""
    found: dict[Path, str] = {}
    for words in filter(None, commands):
        found |= scripts_behind(words, folder)
    return found


class _Search:
    def __init__(self, folder: Path) -> None:
        self.found: dict[Path, str] = {}
        self.written: set[Path] = set()
        self._folder = folder
        # Every folder that a name may start from. The search does not work out which applies where.
        self._folders = [folder]
        self._programs = [path for path in self._listed(os.environ.get("PATH", "")) if self._is_own(path)]
        self._packages = self._listed(os.environ.get("PYTHONPATH", ""))

    def command(self, words: Sequence[str], script: Path | None) -> None:
        """Follow one command's words. `script` is the file that they are in."""
        program, wants_script = "", False
        for index, word in enumerate(words):
            before = words[index - 1] if index else ""
            option, has_value, value = word.partition("=")
            if has_value:
                self._variable(option, value)
                before, name = option, value
            elif word.startswith("-f") and _FILTER.fullmatch(program):
                before, name = "-f", word[2:]
            else:
                name = word
            is_program = not program and not _PREFIX.fullmatch(word)
            if is_program:
                program = os.path.basename(word)
            is_copy = program in _COPIERS and index == len(words) - 1
            if _OUTPUT.fullmatch(before) or program in _WRITERS or is_copy:
                self.written.update(self._files(name, script))
            elif before in ("cd", "pushd", "-C", "--chdir", "--directory"):
                self._folders += [path for path in self._paths(name, script) if path not in self._folders]
            elif before == "-m":
                self._python(None, name=name)
            else:
                is_filter = before in ("-f", "--file", "--from-file") and bool(_FILTER.fullmatch(program))
                is_run = is_filter or (wants_script and before != "<" and not has_value)
                files = self._files(name, script)
                for path in files:
                    if is_run or _looks_like_script(path) or (is_program and self._is_program(path, word)):
                        self._script(path, is_python=is_run and bool(_PYTHON.fullmatch(program)))
                if not files and _WORD.findall(word) != [word]:
                    self.text(word, script)
            if _RUNNER.fullmatch(os.path.basename(word)) and (is_program or word not in (".", "source")):
                program, wants_script = os.path.basename(word), True
            elif not word.startswith("-") or word in ("-c", "-e", "-m"):
                wants_script = False

    def text(self, text: str, script: Path | None) -> None:
        """Follow a script in any language. Quotes are ignored, so a script within a script is read too."""
        text = _COMMENT.sub("", text).replace("\\\n", " ")
        words: list[str] = []
        for word in [*_WORD.findall(_QUOTE.sub("", _OWN_FOLDER.sub("$_", text))), "\n"]:
            if word not in _SEPARATORS:
                words.append(word)
            elif words:
                self.command(words, script)
                words = []
        for piece in [text, *(match[2] for match in _QUOTED.finditer(text))]:
            if "import " in piece:
                self._python(None, code=piece)
            elif " " in piece:
                for path in filter(_looks_like_script, self._files(piece, script)):
                    self._script(path)

    def _variable(self, name: str, value: str) -> None:
        if name == "PATH":
            self._programs += filter(self._is_own, self._listed(value))
        elif name == "PYTHONPATH":
            self._packages += self._listed(value)

    def _listed(self, value: str) -> list[Path]:
        return [path for entry in value.split(os.pathsep) if entry for path in self._paths(entry, None)]

    def _paths(self, name: str, script: Path | None) -> list[Path]:
        """What a name may mean. A folder that comes from a variable is taken for any that is known."""
        name = os.path.expanduser(re.sub(r"^\$\{?HOME\b\}?", "~", name))
        names = [re.sub(r"^.*\$(\{.*\}|\w+)/", "", name)]
        # This is what is left of "$(pwd)/lib.sh" once it has been split into words.
        if name.startswith("/") and not os.path.exists(name):
            names.append(name[1:])
        starts = [*self._folders, script.parent] if script else self._folders
        paths = (os.path.normpath(os.path.join(start, name)) for start in starts for name in names)
        return [Path(path) for path in dict.fromkeys(paths) if os.path.exists(path)]

    def _files(self, name: str, script: Path | None) -> list[Path]:
        paths = self._paths(name, script)
        if "/" not in name:
            paths += [folder / name for folder in self._programs]
        elif script and name.startswith("."):
            # JavaScript and Ruby leave the suffix out, as in require("./lib").
            paths += self._paths(name + script.suffix, script)
        return [path for path in paths if os.path.isfile(path) and self._is_own(path)]

    def _is_own(self, path: Path) -> bool:
        return is_own_file(path, self._folder) and not is_credential_file(path)

    def _is_program(self, path: Path, word: str) -> bool:
        """Whether this is a compiled program that the user keeps with the job."""
        is_called = "/" in word or path.parent in self._programs
        is_beside = path.is_relative_to(self._folder)
        return is_called and is_beside and os.access(path, os.X_OK) and b"\0" in _start(path)

    def _script(self, path: Path, is_python: bool = False) -> None:
        if path in self.found or not (digest := file_digest(path)):
            return
        start = _start(path)
        if is_python or path.suffix == ".py" or re.match(rb"#!.*(python|uv run)", start):
            self._python(path)
            return
        self.found[path] = digest
        if b"\0" not in start and path.stat().st_size <= _LARGEST_SCRIPT:
            self.text(path.read_text("utf-8", "replace"), path)

    def _python(self, path: Path | None, *, name: str = "", code: str = "") -> None:
        """Follow a Python file, the module of `python -m` or the code of `python -c`."""
        first = [path.resolve().parent] if path else self._folders
        imports = Imports(self._folder, first=[*first, *self._packages])
        if path:
            imports.add_file(path)
        elif name:
            imports.add_name(f"{name}.__main__")
        else:
            imports.add_code(parse_source(code.encode(errors="replace"), self._folder / "-"))
        for module in imports.modules.values():
            if module.path not in self.found:
                self.found[module.path] = module.source.digest
                remove_stale_bytecode(module.path)
                for words in module.source.commands:
                    self.command(words, module.path)


def _looks_like_script(path: Path) -> bool:
    return bool(_SUFFIX.fullmatch(path.suffix)) or _start(path).startswith(b"#!")


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(200)
    except OSError:
        return b""
