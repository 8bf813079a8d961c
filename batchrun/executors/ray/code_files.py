"""The job's code as it travels to a Ray node: Python files and nothing else, so no state, key or input."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from ...errors import UsageError
from ...job.code import mirrored
from ...sources.folder import STATE_MARKER

SIZE_LIMIT = 50_000_000
_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "node_modules"}
# Of a virtual environment, a conda environment and a state folder.
_MARKERS = {"pyvenv.cfg", "conda-meta", STATE_MARKER}


def pack(folder: Path, modules: Iterable[ModuleType]) -> dict[str, bytes]:
    """By path, what is under the job's folder and the folders that these modules were imported from."""
    files: dict[str, bytes] = {}
    size = 0
    for root in {folder, *filter(None, map(_import_root, modules))}:
        for path in _python_files(root):
            if str(path) not in files:
                size += len(files.setdefault(str(path), path.read_bytes()))
            if size > SIZE_LIMIT:
                raise UsageError(
                    f"executor: ray would copy over {SIZE_LIMIT // 1_000_000} MB of Python files from "
                    f"{root}. Move the job and its code to a folder of their own."
                )
    return files


def unpack(files: dict[str, bytes], mirror: Path) -> None:
    for name, source in files.items():
        path = mirrored(Path(name), mirror)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)


def _import_root(module: ModuleType) -> Path | None:
    """None for an installed module, which the nodes must have too."""
    name, file = module.__name__, getattr(module, "__file__", None)
    if not file or name.partition(".")[0] in sys.stdlib_module_names:
        return None
    path = Path(file).resolve()
    if _LIBRARY_FOLDERS.intersection(path.parts):
        return None
    if path.name == "__init__.py" and hasattr(module, "__path__"):
        path = path.parent
    return path.parents[name.count(".")]


def _python_files(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        if parent != str(root) and _MARKERS.intersection([*folders, *names]):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _LIBRARY_FOLDERS]
        paths = (Path(parent, name) for name in names if name.endswith(".py") and name[0] != ".")
        yield from (path for path in paths if path.is_file() and os.access(path, os.R_OK))
