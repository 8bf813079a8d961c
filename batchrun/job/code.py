"""Load the functions that a job names."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
import types
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UsageError, nearest
from .fingerprint import reloading
from .fingerprint.data_files import watch_files
from .fingerprint.imports import Imports, Module
from .setting_types import Code
from .spawning import share_with_spawned


def mirrored(path: Path, mirror: Path | None) -> Path:
    """Where another machine keeps its copy: at the same path, but under `mirror`."""
    return mirror / path.relative_to(path.anchor) if mirror else path


def located(code: Code, folder: Path) -> Code:
    """With a file's path in full, so that it means the same on another machine."""
    if not isinstance(code, str):
        return code
    target, _, name = code.rpartition(":")
    return f"{_file_of(target, folder) or target}:{name}"


def _file_of(target: str, folder: Path) -> Path | None:
    return (folder / Path(target).expanduser()).resolve() if target.endswith(".py") else None


def module_of(code: Code, folder: Path) -> types.ModuleType | None:
    if isinstance(code, str):
        return load_module(code.rpartition(":")[0], folder, code)
    return inspect.getmodule(getattr(code, "func", code))


def load_function(code: Code, folder: Path, where: str, mirror: Path | None = None) -> Callable[..., Any]:
    """With a `mirror`, `code` must be `located`."""
    if not isinstance(code, str):
        return code
    target, _, name = code.rpartition(":")
    found: Any = load_module(target, folder, where, mirror)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if callable(value)]
            hint = nearest(part, known) if known else "It defines no function."
            raise UsageError(f"{where}: {target} has no {part!r}. {hint}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{where}: {code} is a {type(found).__name__}, not a function.")
    return found  # type: ignore[no-any-return]


def load_module(target: str, folder: Path, where: str, mirror: Path | None = None) -> types.ModuleType:
    original = Path(target) if mirror and target.endswith(".py") else _file_of(target, folder)
    path, folder = original and mirrored(original, mirror), mirrored(folder, mirror)
    if path and not path.is_file():
        raise UsageError(f"{where}: there is no file {path}. Paths start from the job file's folder.")
    # Last on the path: a neighbour called email.py or csv.py must not replace the real one.
    if (home := str(path.parent if path else folder)) not in sys.path:
        sys.path.append(home)
    try:
        reloading.refresh(_own_modules(path or target, folder))
        module = _load(target, path, original)
        # Only now is every folder that the code adds to sys.path known, and with it every module.
        if reloading.refresh(_own_modules(path or target, folder)):
            sys.modules.pop(module.__name__, None)
            module = _load(target, path, original)
        return module
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(home)
        ]
        frames = [frame for frame in frames if frame.filename != __file__]
        place = f" (line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""
        raise UsageError(
            f"{where}: {target} cannot be loaded{place}: {type(error).__name__}: {error}"
        ) from None


def modules_behind(code: str, folder: Path) -> dict[Path, Module]:
    """The user's own modules that a reference leads to, its own included."""
    target = code.rpartition(":")[0]
    return _own_modules(_file_of(target, folder) or target, folder)


def _own_modules(target: Path | str, folder: Path) -> dict[Path, Module]:
    imports = Imports(Path.cwd(), last=[target.parent if isinstance(target, Path) else folder])
    if isinstance(target, Path):
        imports.add_file(target)
    else:
        imports.add_name(target)
    return imports.modules


def _load(target: str, path: Path | None, original: Path | None) -> types.ModuleType:
    with watch_files(reloading.remember_files):
        return _run_file(path, original) if path and original else importlib.import_module(target)


def _run_file(path: Path, original: Path) -> types.ModuleType:
    """Named after its content, so one job's functions share a module and a notebook sees edits.

    A copy has its original's name, which is how a pickled argument finds its class.
    """
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(original) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        reloading.remember_file_module(path, name)
        share_with_spawned(name, path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may have names that are imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def takes_extra(function: Callable[..., Any], names: str, where: str) -> bool:
    """Whether a function wants the last of these arguments, as in `row, ctx`."""
    *required, extra = names.split(", ")
    try:
        signature = signature_of(function)
    except ValueError:  # a built-in
        return False

    def accepts(count: int) -> bool:
        try:
            signature.bind(*[None] * count)
        except TypeError:
            return False
        return True

    if accepts(len(required) + 1):
        # An optional one, as in `fn(row, model="small")`, is the function's own unless its name says so.
        return not accepts(len(required)) or list(signature.parameters)[len(required) :][:1] == [extra]
    if accepts(len(required)):
        return False
    raise UsageError(
        f"{where}: the function takes {signature}; it must take ({', '.join(required)}) or ({names})."
    )


def label(code: Code) -> str:
    """A function's short name."""
    if isinstance(code, str):
        return code.rpartition(":")[2]
    return getattr(getattr(code, "func", code), "__name__", type(code).__name__).strip("<>")


def source_text(code: Code, folder: Path) -> str:
    """The file behind a reference, or the function's own source; empty where there is none."""
    subject = module_of(code, folder) if isinstance(code, str) else code
    try:
        if isinstance(subject, types.ModuleType):
            return importlib.util.decode_source(Path(subject.__file__ or "").read_bytes())
        return inspect.getsource(subject) if subject else ""
    except OSError, TypeError, AttributeError, SyntaxError, ValueError:
        return ""
