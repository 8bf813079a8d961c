"""How sure a model was of an answer, by the logprobs of the tokens that spell its values.

Its thoughts, the names of fields and JSON's punctuation are left out. A server that holds a model to a schema
may report how unlikely the model found the punctuation that it was made to write.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Tokens are matched to the text without white space, which some servers trim or give as a tokenizer's mark.
_SPACE = re.compile(r"\s|Ġ|Ċ|▁".encode())
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_FIELD = re.compile(rb"(%b):(%b|[\w.+-]+)" % (_STRING, _STRING))


class _Token(NamedTuple):
    # Where it lies in the answer.
    start: int
    end: int
    logprob: float


def confidence(logprobs: Any, answer: str, output: Any, schema: dict[str, Any]) -> float | None:
    """The chance that the model gave all the values together; None if the logprobs do not cover each.

    `logprobs` are as the server sent them, `answer` is the reply without thoughts, and `output` is its value.
    """
    text, counted = _squeezed(answer), set[_Token]()
    tokens = _placed(_pieces(logprobs), text)
    for start, end in _value_spans(text, output, schema):
        own = [token for token in tokens if token.start < end and token.end > start]
        if not own:
            return None
        counted.update(own)
    # -9999, which stands for "very unlikely", comes out as 0.
    return math.exp(math.fsum(token.logprob for token in counted))


def _squeezed(text: str | bytes) -> bytes:
    return _SPACE.sub(b"", text if isinstance(text, bytes) else text.encode(errors="replace"))


def _pieces(logprobs: Any) -> list[tuple[bytes, float]]:
    """Each token and its logprob. Nothing if they cannot be read."""
    try:
        match logprobs:
            case {"content": list(entries)} | list(entries):
                # A token may be part of a character, which only its bytes can show.
                pairs = [
                    (bytes(each.get("bytes") or ()) or each["token"], each["logprob"]) for each in entries
                ]
            case {"tokens": list(tokens), "token_logprobs": list(numbers)}:
                pairs = list(zip(tokens, numbers, strict=True))
            case _:
                return []
        return [(_squeezed(token), min(float(logprob), 0.0)) for token, logprob in pairs]
    except AttributeError, LookupError, TypeError, ValueError, OverflowError:
        return []


def _placed(pieces: list[tuple[bytes, float]], answer: bytes) -> list[_Token]:
    """Nothing if the tokens are not those of this answer."""
    whole = b"".join(piece for piece, _ in pieces)
    # Thoughts come first, and may hold a draft of the answer.
    skipped = whole.rfind(answer)
    if skipped < 0:
        # Some servers give only the first tokens.
        if not answer.startswith(whole):
            return []
        skipped = 0
    tokens, start = [], -skipped
    for piece, logprob in pieces:
        if piece and not math.isnan(logprob):
            tokens.append(_Token(start, start + len(piece), logprob))
        start += len(piece)
    return tokens


def _value_spans(answer: bytes, output: Any, schema: dict[str, Any]) -> list[tuple[int, int]]:
    if isinstance(output, dict):
        names = {spelling for name in _names(output) for spelling in _spellings(name)}
        values = [field.span(2) for field in _FIELD.finditer(answer) if field[1] in names]
    else:
        whole = re.compile(b"|".join(map(re.escape, _spellings(output))), re.IGNORECASE)
        values = [found.span() for found in whole.finditer(answer)]
    choices = {spelling for choice in _choices(schema) for spelling in _spellings(choice)}
    return [_without_quotes(answer, *span, choices) for span in values] or [(0, len(answer))]


def _without_quotes(answer: bytes, start: int, end: int, choices: set[bytes]) -> tuple[int, int]:
    """A quote stays where it is a decision: against null, or for "card" against "card_lost"."""
    value = answer[start:end]
    if not value.startswith(b'"') or value == b'""':
        return start, end
    if b"null" not in choices:
        start += 1
    if not any(choice != value and choice.startswith(value[:-1]) for choice in choices):
        end -= 1
    return start, end


def _spellings(value: Any) -> set[bytes]:
    """In JSON, where what is not ASCII may be escaped."""
    return {_squeezed(json.dumps(value, ensure_ascii=is_escaped)) for is_escaped in (True, False)}


def _names(output: Any) -> Iterator[str]:
    if isinstance(output, dict):
        for name, value in output.items():
            yield name
            yield from _names(value)


def _choices(schema: Any) -> Iterator[Any]:
    """Those of all its fields."""
    if isinstance(schema, list):
        for part in schema:
            yield from _choices(part)
    elif isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            yield from schema["enum"]
        if "const" in schema:
            yield schema["const"]
        if schema.get("type") == "null":
            yield None
        yield from _choices(list(schema.values()))
