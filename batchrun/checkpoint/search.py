"""Finding a batch's rows. Nothing here has an index, since keeping one would slow every run."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from .. import jsontext
from ..sinks.results import Result
from .batches import StoredBatch
from .database import Checkpoint
from .outcomes import RESULTS

# Each stretch is a transaction of its own: while one is open, a run's log can only grow.
ROWS_AT_A_TIME = 50_000
MOST_WORDS = 50
_AMONG = "IN (SELECT value FROM json_each(?2))"


class RowFilter(NamedTuple):
    """Rows must match every part that is not blank."""

    # Words that are all somewhere in the key, the input, the output or the error, in any letter case.
    text: str = ""
    # A status, `fallback`, or `person` for their answers. A fallback's result does not count as `retried`.
    status: str = ""
    cause: str = ""
    # With no `field`, the `value` is that of the whole output.
    field: str = ""
    value: str = ""


def matching_rows(
    db: Checkpoint, batch: StoredBatch, wanted: RowFilter, cause_id: Callable[[str, str], str]
) -> Iterator[list[int]]:
    """Row numbers in order, a stretch of the batch at a time."""
    db.create_function("cause_id", 2, cause_id)
    values: dict[str, Any] = {"batch": batch.id, **wanted._asdict()}
    conditions = ["batch_id = :batch AND row > :after AND row <= :after + :size"]
    if wanted.status == "person":
        conditions.append("given_by IS NOT NULL")
    elif wanted.status:
        conditions.append("iif(fallback IS NULL, status, 'fallback') = :status")
    if wanted.cause:
        conditions.append("CASE status WHEN 'failed' THEN cause_id(error_type, error) = :cause END")
    if wanted.value:
        conditions.append(_has_value(wanted, values))
    # The longest word is likely to rule out the most rows.
    if words := sorted(wanted.text.split(), key=len, reverse=True)[:MOST_WORDS]:
        names = " ".join([*batch.layout.columns, *batch.fields, *sample_values(db, batch, 1)]).casefold()
        conditions += (_has_word(word, word.casefold() in names, values) for word in words)
    query = f"SELECT json_group_array(row) FROM results WHERE {' AND '.join(conditions)}"
    for after in range(0, batch.layout.rows, ROWS_AT_A_TIME):
        (found,) = db.execute(query, values | {"after": after, "size": ROWS_AT_A_TIME}).fetchone()
        yield sorted(jsontext.loads(found))


def _has_value(wanted: RowFilter, values: dict[str, Any]) -> str:
    """A value matches as it is written in a cell, so `5` finds both the number and the text."""
    values["quoted"] = jsontext.dumps(wanted.value)
    if not wanted.field:
        return "output IN (:value, :quoted)"
    # Looking for the text first saves parsing most outputs.
    return """(instr(output, :quoted) OR instr(output, :value)) AND EXISTS (
        SELECT 1 FROM json_each(output) field WHERE field.key = :field
        AND iif(type IN ('true', 'false', 'null'), type, CAST(field.value AS TEXT)) = :value)"""


def _has_word(word: str, is_in_a_name: bool, values: dict[str, Any]) -> str:
    """Rows are searched as JSON, which is quick. Only a word that is in a column's name needs them parsed."""
    places = [_contains(column, word, values) for column in ("results.key", "error", "error_type")]
    # A vector has no words, and printing it would be slow.
    for column in ("input", "iif(vector IS NULL, output, NULL)", "ignored"):
        place = _contains(column, jsontext.dumps(word)[1:-1], values)
        if is_in_a_name:
            place += (
                f" AND EXISTS (SELECT 1 FROM json_tree({column}) WHERE {_contains('atom', word, values)})"
            )
        places.append(place)
    return f"({' OR '.join(places)})"


def _contains(column: str, text: str, values: dict[str, Any]) -> str:
    """A condition that ignores letter case. Its patterns are added to `values`."""
    if all(character.isascii() or len(_cases(character)) == 1 for character in text):
        test, patterns = r"LIKE :{} ESCAPE '\'", ["%" + re.sub(r"[\\%_]", r"\\\g<0>", text) + "%"]
    else:
        # LIKE knows the cases of ASCII alone. GLOB is slow to start with a choice, so each has a pattern.
        rest = "".join(_one_of(_cases(character)) for character in text[1:])
        test, patterns = "GLOB :{}", [f"*{_one_of(first)}{rest}*" for first in _cases(text[0])]
    named = {f"word{len(values) + number}": pattern for number, pattern in enumerate(patterns)}
    values |= named
    return f"({' OR '.join(f'{column} {test.format(name)}' for name in named)})"


def _cases(character: str) -> str:
    return "".join(form for form in {character, character.lower(), character.upper()} if len(form) == 1)


def _one_of(characters: str) -> str:
    return f"[{characters}]" if len(characters) > 1 or characters in "*?[" else characters


def results_at(db: Checkpoint, batch: StoredBatch, rows: Sequence[int]) -> Iterator[Result]:
    query = f"{RESULTS} AND row {_AMONG} ORDER BY row"
    return map(Result._make, db.execute(query, (batch.id, jsontext.dumps(list(rows)))))


def results_with(db: Checkpoint, batch: StoredBatch, keys: Collection[str]) -> dict[str, Result]:
    """Where a key is repeated, its first row."""
    query = f"{RESULTS} AND key {_AMONG} ORDER BY row"
    found = map(Result._make, db.execute(query, (batch.id, jsontext.dumps(list(keys)))))
    return {result.key: result for result in reversed(list(found))}


def first_outputs(db: Checkpoint, batch: StoredBatch, most: int) -> Iterator[str]:
    """Long ones are passed over."""
    query = """SELECT output FROM results
        WHERE batch_id = ? AND row <= ? AND vector IS NULL AND length(output) < 10000 ORDER BY row LIMIT ?"""
    return (text for (text,) in db.execute(query, (batch.id, ROWS_AT_A_TIME, most)).fetchall())


def sample_values(db: Checkpoint, batch: StoredBatch, most: int) -> dict[str, list[Any]]:
    """By field, the values in some of the first outputs. An output that is no object has the field ''."""
    found: dict[str, list[Any]] = {}
    for text in first_outputs(db, batch, most):
        output = jsontext.loads(text)
        for field, value in output.items() if isinstance(output, dict) else [("", output)]:
            found.setdefault(field, []).append(value)
    return found
