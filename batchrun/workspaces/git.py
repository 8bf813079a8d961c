"""`workspace: git`. Each row has a clone of the job's repository, and a snapshot is a patch.

`git worktree` would share branches, the stash and the config with the user's checkout. A shared clone borrows
only its objects. Patches are made in a further clone, the store, so nothing that an agent does to its own
repository affects them.
"""

import enum
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import jsontext
from ..errors import Failure, UsageError
from ..executors.command_process import run_command
from ..executors.execution import Execution
from ..job.storable import OUTPUT_LIMIT
from .folders import REPOSITORY_VARIABLES, Workspaces, remove

# Whatever the user's config says, the store may be used, an index is one file, and no daemon starts.
_SETTINGS = ("safe.bareRepository=all", "core.splitIndex=false", "core.fsmonitor=false")
_GIT = ("git", "--no-optional-locks", *(word for setting in _SETTINGS for word in ("-c", setting)))
_APPLY = ("apply", "--whitespace=nowarn")
_IDENTITY = {"user.name": "batchrun", "user.email": "batchrun@localhost"}
NAMES_SHOWN = 3


class Applied(enum.Enum):
    """How far a patch's change to a file has got in the user's repository."""

    UNCOMMITTED = enum.auto()
    # Like UNCOMMITTED, for a file that the patch creates.
    UNTRACKED = enum.auto()
    COMMITTED = enum.auto()


class GitWorkspaces(Workspaces):
    kind = "git"
    commit: str

    def __init__(self, folder: Path, own_files: Iterable[Path]) -> None:
        """`own_files` are read from the checkout, so they need not be committed. Raises UsageError."""
        if not shutil.which("git"):
            raise UsageError("task.workspace: git needs git, which is not on the PATH. Install it.")
        self._environment = {k: v for k, v in os.environb.items() if k not in REPOSITORY_VARIABLES}
        try:
            self._checkout = Path(self._text(folder, "rev-parse", "--show-toplevel"))
        except OSError as error:
            raise UsageError(
                f"task.workspace: git needs {folder} to be in a repository ({error}). "
                "Put the job file in one, or use `workspace: empty`."
            ) from None
        try:
            self.commit = self._text(folder, "rev-parse", "--verify", "HEAD")
        except OSError:
            raise UsageError(
                f"task.workspace: the repository {self._checkout} has no commit yet. Commit its files first."
            ) from None
        # Paths start from the job's folder, in a workspace as in the checkout.
        self._subfolder = folder.resolve().relative_to(self._checkout)
        self._own_files = {path.resolve() for path in own_files}
        self._scripts: set[Path] = set()

    def working_folder(self, top: Path) -> Path:
        return top / self._subfolder

    def take_scripts(self, scripts: Iterable[Path]) -> set[Path]:
        """A script may go by its own location to find the code, and must not find the user's checkout."""
        taken = {path for path in scripts if path.is_relative_to(self._checkout) and path.resolve() == path}
        self._scripts |= taken
        return taken

    def check_row(self, row_json: str) -> None:
        """An agent that does not find its file may well make one up, and succeed."""
        row = jsontext.loads(row_json) if self.task_reads_path else {}
        if "sha256" not in row or not isinstance(row.get("path"), str):
            return  # It is not from a folder.
        name = os.path.normpath(self._subfolder / row["path"])
        is_inside = not os.path.isabs(name) and not name.startswith("../")
        if is_inside and name not in self._blobs and self._checkout / name not in self._scripts:
            raise Failure("BadRow", f"{name} is not committed, so no workspace has it. Commit it, then retry")

    def notes(self) -> list[str]:
        status = self._text(self._checkout, "status", "--porcelain", "-z", "--no-renames", check=False)
        changed = [entry[3:] for entry in status.split("\0") if entry]
        names = [name for name in changed if self._checkout / name not in self._own_files | self._scripts]
        if not names:
            return []
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        return [
            f"Workspaces start from commit {self.commit[:7]}, without your uncommitted changes to "
            f"{', '.join(names[:NAMES_SHOWN])}{more}. Commit what the task needs."
        ]

    @property
    def _store(self) -> Path:
        return self.root / ".store"

    def _prepare(self) -> None:
        checkout, store = self._checkout, self._store
        self._text(checkout, "clone", "--bare", "--shared", ".", store)
        self._text(store, "read-tree", self.commit)
        exclude = checkout / self._text(checkout, "rev-parse", "--git-path", "info/exclude")
        # Python writes its caches merely for running a script, whether the repository ignores them or not.
        self._exclude = b"__pycache__/\n" + (exclude.read_bytes() if exclude.is_file() else b"")
        _write_exclude(store, self._exclude)
        self._identity = [
            f"{name}={self._text(checkout, 'config', name, check=False) or default}"
            for name, default in _IDENTITY.items()
        ]
        self._start = self._with_scripts()

    def _with_scripts(self) -> str:
        """The commit, or one on top of it that has the job's scripts as they are in the checkout."""
        store = self._store
        for script in self._scripts:
            add = ("--literal-pathspecs", "add", "--force", script)
            self._text(self._checkout, f"--git-dir={store}", "--work-tree=.", *add, check=False)
        tree = self._text(store, "write-tree")
        if tree == self._text(store, "rev-parse", f"{self.commit}^{{tree}}"):
            return self.commit
        # Agents put `git log` in their prompts, so it has to be the same commit in every run.
        person = "batchrun <batchrun@localhost> 946684800 +0000"
        header = f"tree {tree}\nparent {self.commit}\nauthor {person}\ncommitter {person}\n"
        text = f"{header}\nAdd the job's scripts\n"
        commit = self._text(store, "hash-object", "-t", "commit", "-w", "--stdin", given=text.encode())
        self._text(store, "update-ref", "HEAD", commit)
        return commit

    async def create(self, top: Path, snapshot: bytes) -> None:
        identity = (f"--config={setting}" for setting in self._identity)
        await self._run(
            self._store, "clone", "--shared", "--no-checkout", "-o", "origin", *identity, ".", top
        )
        await self._run(top, "remote", "remove", "origin")
        await self._run(top, "reset", "--hard", self._start)
        _write_exclude(top / ".git", self._exclude)
        # With the index's record of dates and sizes, a snapshot reads only the files that have changed.
        shutil.copy2(top / ".git/index", self._index(top))
        if snapshot:
            await self._run(top, *_APPLY, given=snapshot)
        self.working_folder(top).mkdir(parents=True, exist_ok=True)

    def _index(self, top: Path) -> Path:
        return self._store / f"{top.name}.index"

    async def fits(self, snapshot: bytes) -> bool:
        try:
            await self._run(self._store, *_APPLY, "--cached", "--check", given=snapshot)
        except OSError:
            return not snapshot
        return True

    async def snapshot(self, top: Path) -> bytes:
        index, options = self._index(top), (f"--git-dir={self._store}", "--work-tree=.")
        remove(f"{index}.lock")  # of a snapshot that was cut off
        await self._run(top, *options, "add", "--all", index=index)
        return await self._run(top, *options, "diff-index", "--cached", "--binary", self._start, index=index)

    def files_of(self, top: Path) -> list[Path]:
        return [top, self._index(top)]

    # For patches that were made from another commit

    def applies(self, patch: bytes, *options: str) -> bool:
        try:
            self._text(self._store, *_APPLY, "--cached", "--check", *options, given=patch)
        except OSError:
            return False
        return True

    def changed_since(self, commit: str) -> set[str]:
        """The files, as the job's folder and as the top of the repository would name them."""
        try:
            names = self._text(self._store, "diff-tree", "-r", "--name-only", "-z", commit, self.commit)
        except OSError:  # The commit is gone, so any file may have changed.
            names = self._text(self._store, "ls-files", "-z")
        changed = set(filter(None, names.split("\0")))
        return changed | {os.path.relpath(name, self._subfolder) for name in changed}

    def applied_files(self, patch: bytes) -> Iterator[tuple[Path, Applied]]:
        """Those that have the patch's change in the checkout, and no other change that is committed."""
        for part in re.split(rb"(?m)^(?=diff --git )", patch)[1:]:
            if not (blobs := re.search(rb"(?m)^index (\w+)\.\.(\w+)", part)):
                continue  # Only the file's mode changes.
            old, new = blobs[1].decode(), blobs[2].decode()
            try:
                listed = self._text(
                    self._checkout, *_APPLY, "--reverse", "--check", "--numstat", "-z", given=part
                )
            except OSError:
                continue
            name = listed.removesuffix("\0").split("\t", 2)[2]
            if not (blob := self._blobs.get(name)):
                if not old.strip("0"):
                    yield self._checkout / name, Applied.UNTRACKED
            elif blob.startswith(old):
                yield self._checkout / name, Applied.UNCOMMITTED
            elif blob.startswith(new):
                yield self._checkout / name, Applied.COMMITTED

    @functools.cached_property
    def _blobs(self) -> dict[str, str]:
        """The id of each file's content in the commit."""
        entries = self._text(self._checkout, "ls-tree", "-r", "-z", self.commit).split("\0")
        return {
            name: about.split()[2] for about, name in (entry.split("\t", 1) for entry in entries if entry)
        }

    def _text(self, folder: Path, *words: str | Path, given: bytes = b"", check: bool = True) -> str:
        """Run git before the event loop has started. Raises OSError."""
        done = subprocess.run(
            self._arguments(folder, words), env=self._environment, input=given, capture_output=True
        )
        if done.returncode and check:
            raise _error(done.stderr)
        return os.fsdecode(done.stdout).removesuffix("\n")

    async def _run(
        self, folder: Path, *words: str | Path, given: bytes = b"", index: Path | None = None
    ) -> bytes:
        """Run git on the event loop. Raises OSError."""
        environment = self._environment | ({b"GIT_INDEX_FILE": bytes(index)} if index else {})
        done = await run_command(Execution(0, 0), self._arguments(folder, words), environment, given)
        if done.code is None:
            raise OSError(f"the patch is over {OUTPUT_LIMIT:,} bytes; list what is built in .gitignore")
        if done.code:
            raise _error(done.stderr)
        return bytes(done.stdout)

    def _arguments(self, folder: Path, words: Iterable[str | Path]) -> list[str]:
        return [*_GIT, "-C", str(folder), *map(str, words)]


def _error(stderr: bytes) -> OSError:
    return OSError(f"git: {stderr.decode(errors='replace').strip()}")


def _write_exclude(repository: Path, patterns: bytes) -> None:
    (repository / "info").mkdir(exist_ok=True)
    (repository / "info/exclude").write_bytes(patterns)
