"""Results at a URL. They are written here first, and then uploaded as one file."""

import functools
import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError, WriteError
from ..job.locations import Url
from .file_systems import OBJECT_STORES, explaining, open_file_system

# Always the same name, so that those who may write but not delete are left with only one.
_TRIAL_FILE = ".batchrun-write-test"


class UploadError(WriteError):
    remedy = "Check the connection and the credentials"


def check_writable(url: Url) -> None:
    """Write an empty file beside the target, which itself stays as it is."""
    advice = "Check the URL and the credentials."
    with (
        explaining(url, f"{url} cannot be written", UsageError, advice),
        tempfile.NamedTemporaryFile() as empty,
    ):
        files, path = _open_target(url)
        trial = posixpath.join(posixpath.dirname(path), _TRIAL_FILE)
        files.put_file(empty.name, trial)
        with suppress(Exception):
            files.rm_file(trial)


@contextmanager
def uploading(url: Url) -> Iterator[Path]:
    """A local path to write to. The target then changes all at once, or not at all."""
    failing = functools.partial(explaining, url, f"{url} cannot be written", UploadError)
    with failing():
        files, path = _open_target(url)
        scratch = tempfile.TemporaryDirectory(prefix="batchrun-")
    with scratch:
        yield (local := Path(scratch.name, url.file_name))
        with failing():
            if url.scheme in OBJECT_STORES:
                files.put_file(str(local), path)
            else:
                _put_and_rename(files, local, path)


def _put_and_rename(files: Any, local: Path, path: str) -> None:
    temporary = posixpath.join(posixpath.dirname(path), f".batchrun-{os.urandom(6).hex()}.tmp")
    try:
        files.put_file(str(local), temporary)
        files.mv(temporary, path)
    except BaseException:
        with suppress(Exception):
            files.rm_file(temporary)
        raise


def _open_target(url: Url) -> tuple[Any, str]:
    if url.is_http:
        raise UsageError(
            f"{url} cannot be written: plain HTTP is for input only. "
            "Name the place by its storage's own URL, such as s3://bucket/results.csv."
        )
    files, path = open_file_system(url)
    if url.scheme in OBJECT_STORES and "/" not in path.strip("/"):
        raise UsageError(
            f"{url} names a bucket and no file. Add one, as in {url.scheme}://bucket/results.csv."
        )
    if url.value.endswith("/") or files.isdir(path):
        raise UsageError(f"{url} is a folder. Name a file.")
    # An object store has no folders, and would make a bucket for a name that was mistyped.
    if url.scheme not in OBJECT_STORES:
        files.makedirs(posixpath.dirname(path), exist_ok=True)
    return files, path
