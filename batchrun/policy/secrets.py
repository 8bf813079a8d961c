"""Keep keys out of everything that is stored or shown."""

import functools
import re
from collections.abc import Collection, Mapping
from urllib.parse import quote, quote_plus

from ..errors import Failure

_SECRET_NAME = re.compile(r"KEY(?!BOARD|RING|MAP)|TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
# These name a column, not a credential.
_COLUMN_NAME = re.compile(r"(SORT|PRIMARY|PARTITION|FOREIGN)_KEY$|KEY_(COLUMN|FIELD)$", re.IGNORECASE)
# One base64 key in 64 starts with a slash, too.
_PATH = re.compile(r"(?!(?=.*[A-Z])[A-Za-z0-9+/=]{32,}$)(~|\.{0,2})/")
_LABEL = r"(?:api[_-]?key|token|password|secret)"
# Each has one group: the text before the secret, which stays.
SHAPES = [
    re.compile(shape)
    for shape in (
        # A digit, capital or star tells a key from a name such as hf_hub_download_to_cache.
        r"()\b(?:sk-|sk_|AIza|gsk_|hf_|xai-)(?=[a-z_-]{0,200}[A-Z\d*]|[a-z]{20}|[a-z-]{24})[\w*-]{16,}",
        r"((?i:Bearer) )(?![A-Za-z][a-z]{0,15}(?![\w~+/=-]|\.\w))[\w.~+/=-]{12,}",
        r"(?i)(Authorization['\"]?: b?['\"]?(?:Basic|Token) )[\w.~+/=-]{8,}",
        r"(?i)([?&](?:key|sig|[\w-]{0,10}signature)=)[^\s&'\"]{12,}",
        rf"(?i)({_LABEL}=['\"]?)[\w.~%+/-]{{8,}}",
        rf"(?i)({_LABEL}['\"]: ?b?['\"]|api-key: )[\w.~%+/=-]{{8,}}",
        r"(://)[^\s/:@]*:[^\s/?#'\"]+(?=@)",
    )
]
SHORTEST_KEY = 4
MESSAGE_LIMIT = 2_000
TRACEBACK_LIMIT = ANSWER_LIMIT = 20_000
# Of a huge text, only this much is searched for keys. It is far more than is kept.
SEARCHED = 500_000


def is_secret(name: str, value: str) -> bool:
    # Short values and paths are settings, and hiding them would garble errors.
    is_setting = len(value) < 8 or _PATH.match(value) or _COLUMN_NAME.search(name)
    return bool(_SECRET_NAME.search(name)) and not is_setting


def _spellings(value: str) -> set[str]:
    """As it is, and as a URL, a repr or a message put on one line would show it."""
    raw = value.encode(errors="surrogateescape")
    return {
        value,
        quote(raw),
        quote(raw, safe=""),
        quote_plus(raw),
        repr(value)[1:-1],
        " ".join(value.split()),
    }


class Redactor:
    def __init__(self, environment: Mapping[str, str], key_names: Collection[str]) -> None:
        self._values = {
            spelling
            for name, padded in environment.items()
            if (len(value := padded.strip()) >= SHORTEST_KEY and name in key_names) or is_secret(name, value)
            for spelling in _spellings(value)
        }
        self._compile()

    def hide(self, secret: str) -> None:
        """For a secret that no variable's name gives away, such as a token that a command has printed."""
        if len(secret) >= SHORTEST_KEY and secret not in self._values:
            self._values |= _spellings(secret)
            self._compile()

    def _compile(self) -> None:
        # A stand-in key such as "test" goes only as a whole word, so that "latest" stays.
        patterns = [
            re.escape(value) if len(value) >= 8 else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
            for value in sorted(self._values, key=len, reverse=True)
        ]
        self._known = re.compile("|".join(patterns) or "(?!)")
        # Rows that fail for one reason share a traceback.
        self.text = functools.lru_cache(16)(self._text)

    def _text(self, text: str) -> str:
        text = self._known.sub("[redacted]", text)
        for shape in SHAPES:
            text = shape.sub(r"\1[redacted]", text)
        return text.encode(errors="backslashreplace").decode()

    def clean(self, failure: Failure) -> Failure:
        # The last cut comes afterwards, or half a key could stay.
        failure.message = self.text(failure.message[:SEARCHED])
        if len(failure.message) > MESSAGE_LIMIT:
            failure.message = failure.message[:MESSAGE_LIMIT] + "..."
        if answer := failure.answer:
            failure.answer = self.text(answer[:SEARCHED])
            if len(failure.answer) > ANSWER_LIMIT:
                failure.answer = f"{failure.answer[:ANSWER_LIMIT]} [cut: {len(answer):,} characters in all]"
        if failure.traceback:
            failure.traceback = self.text(failure.traceback[-SEARCHED:])[-TRACEBACK_LIMIT:]
        return failure
