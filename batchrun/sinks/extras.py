"""The formats that need a package which a plain install lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UsageError

_EXTRA_OF_PACKAGE = {"pyarrow": "parquet"}


@contextmanager
def naming_missing_extra(file_name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_OF_PACKAGE:
            raise
        raise UsageError(
            f"{file_name} needs batchrun's `{_EXTRA_OF_PACKAGE[error.name]}` extra. "
            f"Run `pip install {error.name}` in batchrun's environment, or use JSONL."
        ) from None
