"""Tell the user's own code and files from what is installed."""

import functools
import os
import sys
import types
from pathlib import Path

_PACKAGE_FOLDERS = {"site-packages", "dist-packages", "node_modules"}
_LIBRARIES = (Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[2])
_SYSTEM_FOLDERS = {"bin", "dev", "etc", "lib", "nix", "opt", "proc", "run", "sbin", "snap", "sys", "usr"}


@functools.lru_cache(4096)
def is_own_source(file: str | Path) -> bool:
    """Whether Python code is outside the standard library, installed packages and batchrun."""
    if str(file).startswith("<"):
        return not str(file).startswith("<frozen")
    path = Path(os.path.realpath(file))
    return _PACKAGE_FOLDERS.isdisjoint(path.parts) and not any(map(path.is_relative_to, _LIBRARIES))


def is_own_file(path: Path, folder: Path) -> bool:
    """Whether a script or data file is the user's, and not the system's, an environment's or a tool's."""
    shared = Path(os.path.commonpath([path, folder]))
    below = [parent for parent in (path, *path.parents) if not shared.is_relative_to(parent)]
    is_environment = (
        os.path.exists(parent / marker) for parent in below for marker in ("pyvenv.cfg", "conda-meta")
    )
    if not is_own_source(path) or any(is_environment):
        return False
    if shared == folder and folder != folder.parent:
        return True
    # Tools keep their files in hidden folders, but people put their own scripts in ~/.local/bin.
    if any(parent.name.startswith(".") and parent.name != ".local" for parent in below):
        return False
    # A project may itself be somewhere like /opt/shop, and then the rest of that project is the user's.
    return len(shared.parts) > 2 or _SYSTEM_FOLDERS.isdisjoint(path.parts[1:2])


def is_own_module(module: types.ModuleType) -> bool:
    names = vars(module)
    if file := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return is_own_source(file)
    package = names.get("__name__", "").partition(".")[0]
    if sys.modules.get(package, module) is not module:
        return is_own_module(sys.modules[package])
    return package not in sys.stdlib_module_names


def is_own_function(value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    return is_own_source(value.__globals__.get("__file__") or value.__code__.co_filename)


def is_own_class(kind: type) -> bool:
    members = vars(kind)
    is_compiled = isinstance(members.get("__new__"), types.BuiltinFunctionType)
    if is_compiled or not isinstance(members.get("__module__"), str):
        return False
    # A class that is made by `exec`, `make_dataclass` or the like names one of these as its module.
    if kind.__module__ in ("builtins", "types", "abc"):
        return getattr(sys.modules[kind.__module__], kind.__name__, None) is not kind
    name = kind.__module__
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return module is None or is_own_module(module)
