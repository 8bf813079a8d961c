"""The encoding that a file is read in."""

import json

MARKED = ("utf-8-sig", "utf-16", "utf-32")


def encoding_of(start: bytes, setting: str) -> str:
    """A byte-order mark outranks the setting."""
    found = json.detect_encoding(start)
    return found if found in MARKED else setting
