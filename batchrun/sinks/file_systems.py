"""Reach the files behind a URL, through fsspec. Sources share this with sinks."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from ..errors import UsageError, WriteError
from ..job.locations import Url
from ..policy.secrets import Redactor
from ..text import one_line

_PACKAGE_OF_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "hf": "huggingface_hub",
}
# In these a file appears only once all of it has arrived.
OBJECT_STORES = frozenset(_PACKAGE_OF_SCHEME)
_SILENCE_SECONDS = 120


def open_file_system(url: Url) -> tuple[Any, str]:
    """The file system, and the URL's path in it. Call it inside `explaining`."""
    if re.search(r"::\w+://", url.value):
        raise UsageError(f"{url} is a chain of URLs, which batchrun does not open. Name the file by one URL.")
    try:
        import fsspec

        if url.scheme not in {*fsspec.available_protocols(), *fsspec.registry, *OBJECT_STORES}:
            raise UsageError(
                f"{url} has an unknown scheme, {url.scheme}. Use one of fsspec's, such as s3, gs or https."
            )
        if url.scheme in OBJECT_STORES:
            __import__(_PACKAGE_OF_SCHEME[url.scheme])
        fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        raise _missing_package(url, error) from None
    address = url.scheme + url.value[len(url.scheme) :]
    options: dict[str, Any] = {}
    if url.is_http:
        import aiohttp

        # aiohttp's own limit is five minutes for a whole download, however well it is going.
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        # A signature covers the exact spelling. fsspec's own retries would log the URL.
        options = {"encoded": True, "retries": 0, "client_kwargs": {"timeout": timeout, "trust_env": True}}
        address = http_spelling(address.partition("#")[0])
    # A file system that is shared would answer from the listings of a program's earlier runs.
    return fsspec.core.url_to_fs(address, skip_instance_cache=True, **options)  # type: ignore[no-any-return]


def http_spelling(address: str) -> str:
    """Escapes what a request cannot hold, such as a space, and leaves the rest exactly as it is."""
    return quote(address, safe="%/:?#[]@!$&'()*+,;=")


def _missing_package(url: Url, error: ImportError) -> UsageError:
    package = _PACKAGE_OF_SCHEME.get(url.scheme)
    if error.name == "fsspec":
        needs, package = "batchrun's `remote` extra", f"fsspec {package}" if package else "fsspec"
    elif package and error.name == package:
        needs = f"the package {package}"
    else:
        return UsageError(f"{url} needs a package that is missing or broken: {error}")
    return UsageError(f"{url} needs {needs}. Run `pip install {package}` in batchrun's environment.")


@contextmanager
def explaining(url: Url, what: str, kind: type[Exception] = UsageError, advice: str = "") -> Iterator[None]:
    """Each backend has its own errors. They become `kind`, with a message that starts with `what`."""
    try:
        yield
    except UsageError, WriteError:
        raise
    except Exception as error:
        raise kind(f"{what}: {_reason_for(error, url)}. {advice}".strip()) from None


def _reason_for(error: Exception, url: Url) -> str:
    """In words that hold nothing secret, although a library may quote any URL that it was sent on to."""
    if status := http_status(error):
        return f"the server answered HTTP {status}"
    if isinstance(error, FileNotFoundError):
        return "the file, its folder or its bucket does not exist"
    redactor = Redactor(os.environ, url.variables)
    for password in url.passwords:
        redactor.hide(password)
    text = re.sub(r"(\w+://)(?:[^\s/]*@)?([^\s/?'\"]*)[^\s'\"]*", r"\1\2", str(error))
    return one_line(redactor.text(text), 300).rstrip(".") or type(error).__name__


def http_status(error: BaseException | None) -> int | None:
    """Where it is a refusal that aiohttp has raised."""
    status = getattr(error, "status", None)
    return status if isinstance(status, int) and status >= 400 else None
