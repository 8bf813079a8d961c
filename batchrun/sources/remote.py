"""Input at a URL. A file is downloaded for each run, and a folder's files only when they have changed."""

import functools
import os
import posixpath
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import tenacity
from tqdm import tqdm

from .. import jsontext
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..job.locations import Url
from ..layout import PATH_COLUMN
from ..sinks.atomic import replacing
from ..sinks.file_systems import OBJECT_STORES, explaining, http_spelling, http_status, open_file_system
from .copies import Copier, InputCopy, RemoteInput
from .folder import WILDCARD, FileSet, FolderSource, file_content, file_line, is_hidden, split_pattern

_AT_ONCE = 8
# What backends call a file's version, with those that follow its content first.
_VERSION_FIELDS = (
    *("etag", "md5hash", "blob_id", "generation"),
    *("lastmodified", "last-modified", "last_modified", "mtime", "modify", "updated", "created"),
)
# A larger file may be fetched in several requests, which could meet different versions of it.
_ONE_REQUEST_BYTES = 4_000_000
# Every copy is dated 2000-01-01. Another date shows that a task has written to it.
_COPY_DATE = 946_684_800
_NAME_BYTES = 200
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)\b", re.IGNORECASE)
_ADVICE = "Check the URL and the credentials, or run again later."


class _RemoteFile(NamedTuple):
    # As the row has it.
    name: str
    # As its file system has it.
    path: str
    # What the listing says of it.
    info: dict[str, Any]


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own lock is one of multiprocessing's, which starts a process to watch over it.
    _lock = threading.RLock()
    monitor_interval = 0


class Remote:
    """The file, the folder or the pattern that a URL names."""

    def __init__(self, url: Url) -> None:
        self._url = url
        with self._explaining():
            self._files, self._path = open_file_system(url)
            self._root, self._pattern = self._find_pattern()

    @property
    def is_one_file(self) -> bool:
        return not self._pattern

    def _explaining(self, name: str = "") -> Any:
        subject = f"{name} in {self._url}" if name else self._url
        return explaining(self._url, f"{subject} cannot be read", UsageError, _ADVICE)

    def _find_pattern(self) -> tuple[str, tuple[str, ...]]:
        """What exists is no pattern, whatever characters its name has."""
        if self._url.is_http:
            # No request is made to find out, since a signed URL allows only the download itself.
            if "?" in self._path or not (self._path.endswith("/") or "*" in self._path):
                return self._path, ()
            root, pattern = split_pattern(self._path, re.compile(r"\*"))
            return root, tuple(map(unquote, pattern))
        root, pattern = split_pattern(self._path)
        try:
            is_folder = self._files.info(self._path)["type"] == "directory"
        except FileNotFoundError:
            if not WILDCARD.search(self._path):
                raise
            return root, pattern
        return self._path.rstrip("/"), ("**",) if is_folder else ()

    @contextmanager
    def downloaded(self, settings: InputSettings) -> Iterator[Path]:
        """The one file, under its own name."""
        with tempfile.TemporaryDirectory(prefix="batchrun-") as scratch:
            local = Path(scratch, _local_name(self._url.file_name))
            with self._explaining():
                self._download(self._path, local, {} if self._url.is_http else self._files.info(self._path))
            if self._url.is_http and not settings.format:
                self._refuse_web_page(local)
            # A recent date would be taken for a sign that the file is still being written.
            os.utime(local, (_COPY_DATE, _COPY_DATE))
            yield local

    def _refuse_web_page(self, local: Path) -> None:
        """Servers answer with one, and status 200, for a sign-in, a sharing link or a folder."""
        with local.open("rb") as file:
            if _WEB_PAGE.match(file.read(1024)):
                raise UsageError(
                    f"{self._url} gives a web page, and no rows. Use the file's direct download link, which "
                    "needs no sign-in. For a folder, end the URL with a slash."
                )

    def cached(self, cache: Path, *, progress: bool) -> Iterator[tuple[str, Path, str | None]]:
        """Each file's name, its copy, and why that is missing if it is, in the order of the names."""
        with self._explaining():
            listed = self._listing()
        # The other file systems may have one connection, which threads cannot share.
        pool = ThreadPoolExecutor(_AT_ONCE if self._files.async_impl or self._url.scheme == "hf" else 1)
        try:
            copies = pool.map(functools.partial(self._cached, cache), listed, buffersize=4 * _AT_ONCE)
            # With None, tqdm draws only on a terminal.
            disable = None if progress else True
            yield from _Bar(
                copies, "Downloading", len(listed), leave=False, unit="file", disable=disable, delay=1
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _listing(self) -> list[_RemoteFile]:
        depth = None if "**" in self._pattern else len(self._pattern)
        found = list(
            self._linked_files(self._root, depth) if self._url.is_http else self._stored_files(depth)
        )
        wanted = FileSet(Path(), self._pattern)
        listed = [file for file in found if wanted.holds(tuple(file.name.split("/")))]
        if not listed and any(FileSet(Path(), ("*",)).holds((file.name,)) for file in found):
            raise UsageError(f"No file matches {self._url} (hidden ones aside). Check the URL.")
        # In a bucket, a folder that has been mistyped looks just like an empty one.
        if not listed and (self._url.is_http or not self._files.isdir(self._root)):
            raise UsageError(f"{self._url} has no files. Check the URL.")
        return sorted(listed, key=lambda file: file.name)

    def _stored_files(self, depth: int | None) -> Iterator[_RemoteFile]:
        if self._url.scheme in OBJECT_STORES and depth is None:
            entries = self._files.find(self._root, detail=True).values()
        else:
            # Unless it is told otherwise, fsspec takes a folder that it cannot list for an empty one.
            levels = self._files.walk(self._root, depth, detail=True, on_error="raise")
            entries = (info for _, _, files in levels for info in files.values())
        for info in entries:
            # A key that ends in a slash only marks a folder.
            if info["type"] == "file" and not (path := info["name"]).endswith("/"):
                yield _RemoteFile(path.lstrip("/").removeprefix(f"{self._root.strip('/')}/"), path, info)

    def _linked_files(self, folder: str, depth: int | None) -> Iterator[_RemoteFile]:
        """A folder on a web server is its index page. Links that sort it or lead out of it are no files."""
        for link in sorted(set(self._files.ls(f"{folder}/", detail=False))):
            name = link.removeprefix(f"{folder}/").removeprefix("./")
            if not re.fullmatch(r"[^/?#]+/?", name) or re.match(r"\w+:", name) or is_hidden(unquote(name)):
                continue
            path = http_spelling(f"{folder}/{name}")
            if not name.endswith("/"):
                yield _RemoteFile(unquote(path.removeprefix(f"{self._root}/")), path, {})
            elif depth != 1:
                yield from self._linked_files(path.removesuffix("/"), depth and depth - 1)

    def _cached(self, cache: Path, file: _RemoteFile) -> tuple[str, Path, str | None]:
        info = file.info
        if self._url.is_http:
            with suppress(OSError):  # The download will report the cause.
                info = self._files.info(file.path)
        version = _version_of(info)
        # Each version has a folder to itself, so no name can lead elsewhere or replace what a batch has read.
        folder = jsontext.digest([self._url.scheme, re.sub(r"//[^/]*@", "//", file.path), version])
        local = cache / folder / _local_name(file.name)
        if version and local.is_file() and local.stat().st_mtime == _COPY_DATE:
            return file.name, local, None
        _wait_out_second(info)
        try:
            with replacing(local) as temporary, self._explaining(file.name):
                self._download(file.path, Path(temporary.name), info)
        except UsageError as error:
            # A file that is gone or forbidden fails its row. Other trouble is no row's fault.
            if not _is_refusal(error.__context__):
                raise
            return file.name, local, str(error)
        os.utime(local, (_COPY_DATE, _COPY_DATE))
        return file.name, local, None

    def _download(self, path: str, local: Path, info: dict[str, Any]) -> None:
        size = info.get("size")
        is_watched = not self._url.is_http and (size or 0) > _ONE_REQUEST_BYTES
        # The clouds' own libraries retry by themselves.
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not _is_refusal(e)),
            stop=tenacity.stop_after_attempt(3 if self._url.is_http else 1),
            wait=tenacity.wait_exponential(multiplier=0.25),
            reraise=True,
        ):
            with attempt:
                before = is_watched and self._version_now(path)
                self._files.get_file(path, str(local))
                if size not in (None, local.stat().st_size) or (
                    is_watched and self._version_now(path) != before
                ):
                    raise OSError("it changed or broke off while it was downloaded")

    def _version_now(self, path: str) -> str | None:
        self._files.invalidate_cache()
        return _version_of(self._files.info(path))


class RemoteFolderSource(FolderSource):
    def __init__(self, remote: Remote) -> None:
        super().__init__()
        self._remote = remote

    def copy(self, data: RemoteInput, settings: InputSettings, job_folder: Path, copier: Copier) -> InputCopy:
        self.refuse_format(settings, copier.name)
        if (settings.key or "").casefold() == PATH_COLUMN:
            raise UsageError(
                f"input.key cannot be `path` for {data.url}: that is only where a copy is kept. Use `name`."
            )
        return copier.copy_chunks(self._lines(data, settings.encoding))

    def _lines(self, data: RemoteInput, encoding: str) -> Iterator[bytes]:
        for name, local, problem in self._remote.cached(data.make_cache(), progress=data.shows_progress):
            path = os.path.relpath(local, data.paths_from.resolve()) if data.paths_from else str(local)
            read = functools.partial(file_content, str(local), encoding)
            yield file_line(f"./{path}" if path.startswith("-") else path, name, read, problem)


def _is_refusal(error: BaseException | None) -> bool:
    return isinstance(error, FileNotFoundError | PermissionError) or http_status(error) in (401, 403, 410)


def _version_of(info: dict[str, Any]) -> str | None:
    """None where the server says nothing that would show a change."""
    fields = {name.lower(): value for name, value in info.items()}
    found = next((fields[name] for name in _VERSION_FIELDS if fields.get(name)), None)
    return found and f"{found} {info.get('size')}"


def _wait_out_second(info: dict[str, Any]) -> None:
    """A web server's dates are whole seconds, so a second edit within that second would never be seen."""
    with suppress(KeyError, ValueError):
        left = parsedate_to_datetime(info["Last-Modified"]).timestamp() + 1 - time.time()
        if 0 < left <= 1:
            time.sleep(left)


def _local_name(name: str) -> str:
    """The last part of a name, cut to what a disk can hold. Its end stays, for the extension."""
    last = posixpath.basename(name).replace("\0", "_").encode(errors="replace")[-_NAME_BYTES:]
    return last.decode(errors="ignore").lstrip(".") or "file"
