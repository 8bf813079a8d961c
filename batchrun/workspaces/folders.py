"""What both kinds of workspace have in common."""

import contextlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import jsontext
from ..errors import WriteError
from ..job.task_settings import WorkspaceKind

# In the job's state folder, while a run is on.
ROOT = "workspaces"
# A hook sets these, and they would lead git to the user's repository from any folder.
REPOSITORY_VARIABLES = (
    b"GIT_DIR",
    b"GIT_WORK_TREE",
    b"GIT_INDEX_FILE",
    b"GIT_COMMON_DIR",
    b"GIT_OBJECT_DIRECTORY",
)


class Workspaces(ABC):
    """Those of one run. A snapshot is bytes, and is empty where nothing has been done."""

    kind: WorkspaceKind
    # The commit that they start from.
    commit: str | None = None
    # It holds them, under the names of their rows.
    root: Path
    # Whether one of the job's templates reads a row's `path`.
    task_reads_path = False

    @contextlib.contextmanager
    def opened(self, root: Path) -> Iterator[None]:
        self.root = root
        try:
            try:
                root.mkdir(exist_ok=True)
                # Git stops its search for a repository here, and so never finds the user's further up.
                (root / ".git").write_text("gitdir: this workspace has no repository\n")
                self._prepare()
            except OSError as error:
                raise WriteError(f"{root} cannot be written: {error.strerror or error}.") from None
            yield
        finally:
            remove(root)

    def _prepare(self) -> None:  # noqa: B027
        pass

    def working_folder(self, top: Path) -> Path:
        """Where a row's commands run."""
        return top

    def files_of(self, top: Path) -> list[Path]:
        """What is to be removed once the row has ended."""
        return [top]

    def take_scripts(self, scripts: Iterable[Path]) -> set[Path]:
        """Before the run: returns those of the job's scripts that each workspace will have a copy of."""
        return set()

    def check_row(self, row_json: str) -> None:  # noqa: B027
        """Raises Failure if the row is about a file that its workspace would lack."""

    def notes(self) -> list[str]:
        return []

    @abstractmethod
    async def create(self, top: Path, snapshot: bytes) -> None:
        """`top` does not exist yet. Raises OSError."""

    @abstractmethod
    async def fits(self, snapshot: bytes) -> bool:
        """Whether `create` can take this snapshot from an earlier run."""

    @abstractmethod
    async def snapshot(self, top: Path) -> bytes:
        """Raises OSError."""


def name_for(key: str) -> str:
    """A file name that no other key has, even on a file system that ignores case."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,79}", key):
        return key
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", key).lstrip("_.-")[:80]
    return f"{readable or 'row'}+{jsontext.digest(key)[:12]}"


def paths_in(top: Path) -> set[str]:
    """All that a workspace holds, but for the insides of a repository."""
    found: set[str] = set()
    for folder, folders, files in os.walk(top):
        found.update(os.path.join(folder, name) for name in (*folders, *files))
        folders[:] = [name for name in folders if name != ".git"]
    return found


def remove(*paths: Path | str) -> None:
    """Files or folders, as far as they can be. Links are not followed."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
            if os.path.exists(path):  # Some tools, such as Go's, make their folders read-only.
                _make_writable(path)
                shutil.rmtree(path, ignore_errors=True)


def _make_writable(folder: Path | str) -> None:
    with contextlib.suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _make_writable(entry.path)
