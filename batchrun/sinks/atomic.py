"""Write a file so that it is never seen half done."""

import filecmp
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from ..errors import WriteError


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A file that would come out the same is left alone, so its date tells when it last changed."""
    target = path.resolve()
    stem = f".{target.name[:200]}"
    temporary = target.with_name(f"{stem}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _sweep(target.parent, stem)
        with open(temporary, "w", encoding="utf-8", newline="", opener=_readable) as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not (target.is_file() and filecmp.cmp(temporary, target, shallow=False)):
            temporary.replace(target)
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _readable(path: str, flags: int) -> int:
    """A writer may read back what it wrote. The mode "w+" would allow that too, but slows every write."""
    return os.open(path, flags & ~os.O_WRONLY | os.O_RDWR, 0o666)


def _sweep(folder: Path, stem: str) -> None:
    """Remove what killed writers of the same file have left."""
    for left in folder.glob(f"{glob.escape(stem)}.*.tmp"):
        try:
            os.kill(int(left.name[len(stem) + 1 : -len(".tmp")]), 0)
        except ProcessLookupError:
            left.unlink(missing_ok=True)
        except PermissionError, ValueError, OverflowError:
            pass
