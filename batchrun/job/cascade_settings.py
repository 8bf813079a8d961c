"""`task.cascade` in the job file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from ..errors import UsageError
from .values import Fraction, Text, check

LOCAL = "local"
NO_EMBEDDINGS = "none"


def _name_of_first(written: Any, where: str) -> str:
    """resolve.py reads the rest of a mapping."""
    if isinstance(written, Mapping):
        if "model" not in written:
            raise UsageError(f"{where}.model is missing. Name a cheaper model, or write `first: local`.")
        return str(check(Text, written["model"], f"{where}.model"))
    name: str = check(Text, written, where)
    return LOCAL if name.lower() == LOCAL else name


@dataclass(frozen=True)
class CascadeSettings:
    # `local`, or the name of a cheaper model.
    first: Annotated[str, _name_of_first] = LOCAL
    agreement: Annotated[Fraction, Meta(ge=0.5, description="a share from 0.5 to 1, such as 0.95")] = 0.95
    # For `local`: a model's name on Hugging Face, a folder, or `none`.
    embeddings: Text = "Xenova/all-MiniLM-L6-v2"

    @property
    def is_local(self) -> bool:
        return self.first == LOCAL
