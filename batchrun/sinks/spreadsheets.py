"""How much a spreadsheet holds, and which text it would run as a formula."""

import re

SHEET_ROW_LIMIT = 1_048_576
SHEET_COLUMN_LIMIT = 16_384
SHEET_CELL_LIMIT = 32_767

# With the ' that escapes a formula, since a cell that looks escaped needs an escape too.
FORMULA_STARTS = frozenset("'=+-@\t\r")
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
_CUT = re.compile(r" \[cut: [\d,]+ characters in all")
_NUMBER = re.compile(r"[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+|%)?")


def fits_sheet_cell(text: str) -> bool:
    """Excel counts in UTF-16, where an emoji takes two places."""
    return len(text) <= SHEET_CELL_LIMIT // 2 or len(text.encode("utf-16-le")) <= 2 * SHEET_CELL_LIMIT


def cut_to_cell(text: str) -> str:
    if fits_sheet_cell(text):
        return text
    note = f" [cut: {len(text):,} characters in all; export to .jsonl for the whole text]"
    return text.encode("utf-16-le")[: 2 * (SHEET_CELL_LIMIT - len(note))].decode("utf-16-le", "ignore") + note


def is_cut(cell: str) -> bool:
    return bool(_CUT.search(cell))


def is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and is_formula(cell[1:]) else cell
