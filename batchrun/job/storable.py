"""What can be kept as an output."""

from typing import Any

from .. import jsontext
from ..errors import Failure

OUTPUT_LIMIT = 64_000_000


def storable(value: Any) -> str:
    try:
        text = jsontext.dumps(value)
    except Exception as error:
        raise Failure("Invalid", f"the output cannot be stored as JSON: {error}") from None
    if len(text) > OUTPUT_LIMIT:
        raise Failure(
            "Invalid",
            f"the output is over {OUTPUT_LIMIT:,} characters; write it to a file and return the path",
        )
    return text
