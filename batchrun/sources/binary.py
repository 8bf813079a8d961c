"""Say what a file is when it is no text, since any encoding would turn it into rows of nonsense."""

import re

from ..errors import UsageError

_EXPORT = "Export its rows as CSV, JSONL or Parquet."
_UNPACK = "Unpack it, and name the file or the folder."
_BY_FILE = "For one item per file, name its folder or a quoted pattern."
_KINDS = (
    (rb"SQLite format 3\0", "a SQLite database", _EXPORT),
    (rb".{8}DUCK[^ -~]", "a DuckDB database", _EXPORT),
    (rb"ARROW1\0", "an Arrow file", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"PAR1\x15", "a Parquet file", "Add --set input.format=parquet."),
    (rb"PK\x03\x04", "a workbook or a zip archive", "Add --set input.format=xlsx, or unpack it."),
    (rb"\xd0\xcf\x11\xe0", "an old or locked Office file", "Save it as .xlsx or CSV, with no password."),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]{2}", "an archive", _UNPACK),
    (rb"%PDF-", "a PDF", _BY_FILE),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", _BY_FILE),
)
_CONTROL_BYTES = frozenset(range(32)) - frozenset(b"\t\n\r\f\x1b")
# Text may hold a stray control byte or two, but not this many different ones.
_MANY = 8


def refuse_binary(name: str, head: bytes, encoding: str) -> None:
    for start, kind, remedy in _KINDS:
        if re.match(start, head, re.DOTALL):
            raise UsageError(f"{name} is {kind}, and not a text file. {remedy}")
    if encoding.startswith(("utf-16", "utf-32")):
        return
    is_noise = len(_CONTROL_BYTES.intersection(head)) >= _MANY and "\ufffd" in head.decode(errors="replace")
    if is_noise or re.match(rb"[^\r\n]*\0", head):
        raise UsageError(
            f"{name} is a binary file, and not a text file. {_EXPORT} "
            "If it is UTF-16 with no byte-order mark, add --set input.encoding=utf-16-le."
        )
