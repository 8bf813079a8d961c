"""The filter `chunks`, which splits a long text at the natural boundaries that semchunk finds.

By itself semchunk fills each chunk to the brim. An added sentence then moves every later boundary, and every
later chunk is paid for again. So it is told how far to fill each one, and the text there decides that.
"""

import re
import zlib
from typing import Any

# semchunk does not know the Chinese and Japanese ends of a sentence, so it is shown line breaks for them.
_SENTENCE_ENDS = str.maketrans("\u3002\uff01\uff1f", "\n\n\n")
_SPACE = re.compile(r"\s")
# How many characters before a space give it its rank.
_CONTEXT = 40


def chunks(text: str, size: int | None = None, overlap: int = 0) -> list[str]:
    """Each has at most `size` characters, of which up to `overlap` repeat the end of the one before."""
    if type(size) is not int or type(overlap) is not int or not 0 <= overlap < size:
        given = "nothing" if size is None else f"{size!r} and {overlap!r}"
        raise ValueError(
            "chunks takes a number of characters and a smaller overlap, as in chunks(8000, overlap=200), "
            f"and was given {given}"
        )
    found, start = [], 0
    while start < len(text):
        room = size - overlap if start else size
        end = start + _first_length(text[start : start + room + 1], room)
        if text[start:end].strip():
            word_break = _SPACE.search(text, start - overlap, start) if start > overlap else None
            found.append(text[word_break.end() if word_break else max(start - overlap, 0) : end].strip())
        start = end
    return found


def _first_length(text: str, room: int) -> int:
    if len(text) <= room:
        return len(text)
    text = text.translate(_SENTENCE_ENDS)

    def rank(place: int) -> int:
        return zlib.crc32(text[max(place - _CONTEXT, 0) : place].encode(errors="replace"))

    spaces = (space.start() for space in _SPACE.finditer(text, room // 2 + 1, room))
    gaps = [_last_gap(text, room // 4, most) for most in (max(spaces, key=rank, default=room), room)]
    # The fuller chunk is taken only if it ends better: with a paragraph, say, where the other does not.
    return max(gaps, key=lambda gap: text.count("\n", *gap))[1]


def _last_gap(text: str, least: int, most: int) -> tuple[int, int]:
    """Where semchunk would end a chunk between these two places, and begin the next."""
    from semchunk.semchunk import chunk

    offsets: Any = chunk(text[least:], most - least, len, memoize=False, offsets=True)[1]
    return (least + offsets[0][1], least + offsets[1][0]) if len(offsets) > 1 else (most, most)
