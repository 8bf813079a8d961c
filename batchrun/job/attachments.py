"""`task.attachments`: which files or addresses a row names."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .row import Row
from .templates import Template
from .value_guard import check_folder, marking_template, may_offend


class Attachments:
    def __init__(self, written: Iterable[str], folder: Path, where: str) -> None:
        self._folder = folder
        # A bare word is a column: a file would have an extension.
        sources = [f"{{{{ row[{text!r}] }}}}" if re.fullmatch(r"[\w -]+", text) else text for text in written]
        self.templates = [Template(source, where, folder) for source in sources]
        self._marking = [marking_template(source, where, folder) for source in sources]

    def places(self, row: Row, steps: dict[str, Any] | None = None) -> list[Path | str]:
        """Files, and web addresses as text. A blank cell attaches nothing."""
        named = [template.render(row, steps).strip() for template in self.templates]
        for text, marking in zip(named, self._marking, strict=True):
            if may_offend(text):
                check_folder(marking.render(row, steps), marking.where)
        return [text if re.match(r"https?://", text) else self._folder / text for text in named if text]
