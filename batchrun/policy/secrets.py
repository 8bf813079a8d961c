"""Keep keys out of everything that is stored or shown."""

import re
from collections.abc import Collection, Mapping

from ..errors import Failure

_SECRET_NAME = re.compile(r"KEY|TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHAPES = (
    r"\b(?:sk-|sk_|AIza|gsk_|hf_|xai-)[\w*-]{16,}",
    r"(?<=Bearer )[\w.~+/=-]{12,}",
    r"(?<=[?&]key=)[^\s&'\"]{12,}",
    r"(?:(?<=api_key=)|(?<=apikey=)|(?<=api-key=)|(?<=token=)|(?<=password=)|(?<=secret=))[\w.~%+/-]{8,}",
    r"(?<=://)[^\s/:@]+:[^\s/@]+(?=@)",
)
MESSAGE_LIMIT = 2_000
TRACEBACK_LIMIT = 20_000


class Redactor:
    def __init__(self, environment: Mapping[str, str], key_names: Collection[str]) -> None:
        values = {
            value.strip()
            for name, value in environment.items()
            if (name in key_names and len(value.strip()) >= 4)
            # Short values and paths are settings, and hiding them would garble errors.
            or (_SECRET_NAME.search(name) and len(value.strip()) >= 8 and not value.startswith("/"))
        }
        longest_first = sorted(values, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), *_SHAPES]))

    def text(self, text: str) -> str:
        return self._pattern.sub("[redacted]", text).encode(errors="backslashreplace").decode()

    def clean(self, failure: Failure) -> Failure:
        # Cut afterwards, or half a key could stay.
        failure.message = self.text(failure.message)
        if len(failure.message) > MESSAGE_LIMIT:
            failure.message = failure.message[:MESSAGE_LIMIT] + "..."
        if failure.traceback:
            failure.traceback = self.text(failure.traceback)[-TRACEBACK_LIMIT:]
        return failure
