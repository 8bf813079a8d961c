"""The filter `chunks`, which splits a long text at natural boundaries.

A splitter that fills each chunk to the brim moves every later boundary when a sentence is added, and then
every later chunk is paid for again. So among the boundaries that would do, the text around them decides.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

_SENTENCE_END = r"[.!?][\"'\u201d\u2019)]?(?=\s)|[\u3002\uff01\uff1f]"
# The ends of paragraphs, of sentences that end a line, of lines and of sentences. The best comes first.
_BOUNDARIES = tuple(map(re.compile, (r"\n[ \t\r]*\n", rf"({_SENTENCE_END})\r?\n", r"\n", _SENTENCE_END)))
_ANY_BOUNDARY = re.compile("|".join(boundary.pattern for boundary in _BOUNDARIES))
_SPACE = re.compile(r"\s")
# How many characters on each side of a boundary give it its rank.
_CONTEXT = 40


def chunks(text: str, size: int, overlap: int = 0) -> list[str]:
    """Each has at most `size` characters, of which up to `overlap` repeat the end of the one before."""
    if type(size) is not int or type(overlap) is not int or not 0 <= overlap < size:
        raise ValueError(
            f"chunks takes a number of characters and a smaller overlap, as in chunks(8000, overlap=200), "
            f"and was given {size!r} and {overlap!r}"
        )
    if len(text) <= size:
        return [text.strip()] if text.strip() else []
    found = []
    for start, end in _spans(text, size - overlap):
        if text[start:end].strip():
            word_break = _SPACE.search(text, start - overlap, start) if start > overlap else None
            found.append(text[word_break.end() if word_break else max(start - overlap, 0) : end].strip())
    return found


def _spans(text: str, size: int) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > size:
        if end := _best_boundary(text, start, size):
            yield start, end
        else:
            from semchunk.semchunk import chunk

            # The sentence is too long, and is split at its clauses or words.
            following = _ANY_BOUNDARY.search(text, start + size)
            end = following.end() if following else len(text)
            offsets: Any = chunk(text[start:end], size, len, memoize=False, offsets=True)[1]
            yield from ((start + first, start + last) for first, last in offsets)
        start = end
    yield start, len(text)


def _best_boundary(text: str, start: int, size: int) -> int | None:
    def rank(end: int) -> tuple[int, int]:
        around = text[max(end - _CONTEXT, 0) : end + _CONTEXT]
        return zlib.crc32(around.encode(errors="replace")), end

    for boundary in _BOUNDARIES:
        for shortest in (size // 2, size // 8):
            if ends := [found.end() for found in boundary.finditer(text, start + shortest, start + size)]:
                return max(ends, key=rank)
    return None
