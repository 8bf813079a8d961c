"""Readers, the stream parser and CSV escaping, on any input."""

import csv
import io
import itertools
import json
import tempfile
from pathlib import Path

from groups import with_hypothesis
from hypothesis import given, settings
from hypothesis import strategies as st

from batchrun.job.input_settings import InputSettings
from batchrun.layout import Layout
from batchrun.models.sse import EventParser
from batchrun.sinks.failures import write_failures
from batchrun.sinks.results import Result
from batchrun.sinks.spreadsheets import unescaped
from batchrun.sources.registry import copy_input
from batchrun.sources.rows import read_rows

pytestmark = with_hypothesis
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
AWKWARD = st.text(st.sampled_from([*"ab7 ,;|\t\"'=+-@\r\né\x85\u2028", "\U0001f600"]), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def read(name, text):
    with tempfile.TemporaryDirectory() as folder:
        path, how = Path(folder, name), InputSettings()
        path.write_bytes(text.encode())
        with copy_input(path, how, path.parent) as source:
            return [(json.loads(row[4]), row[6] or None) for row in read_rows(source, how)[1]]


@quick
@given(
    st.lists(st.tuples(AWKWARD, AWKWARD), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\ufeff"]),
)
def test_any_table_that_is_written_properly_reads_back(cells, delimiter, quoting, bom):
    rows, file = [{"id": str(n), "a": a, "b": b} for n, (a, b) in enumerate(cells)], io.StringIO()
    writer = csv.DictWriter(file, ["id", "a", "b"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert read("in.csv", bom + file.getvalue()) == [(row, None) for row in rows]


@quick
@given(st.lists(JSON, min_size=1, max_size=4), st.booleans(), st.sampled_from([None, 0, 2]))
def test_json_rows_read_back_as_lines_or_as_an_array(values, escapes, indent):
    rows = [{"value": value} for value in values]
    lines = "\n".join(json.dumps(row, ensure_ascii=escapes) for row in rows)
    array = json.dumps(rows, ensure_ascii=escapes, indent=indent)
    assert read("in.jsonl", lines) == read("in.json", array) == [(row, None) for row in rows]


@quick
@given(
    st.lists(st.text(st.sampled_from("a: é{\n"), max_size=10), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_come_out_the_same_however_the_stream_is_split(events, line_end, cuts):
    lines = (
        line
        for event in events
        for line in (": keep-alive", "", "event: x", *(f"data: {part}" for part in event.split("\n")), "")
    )
    stream, parser = "".join(line + line_end for line in lines).encode(), EventParser()
    ends = [0, *sorted(cuts), 10_000]
    found = [data for start, end in itertools.pairwise(ends) for data in parser.feed(stream[start:end])]
    assert found == [event.encode() for event in events]


@quick
@given(AWKWARD)
def test_no_cell_is_a_formula_and_escaping_can_be_undone(text):
    file = io.StringIO()
    failed = Result(
        1, "k", "failed", json.dumps({"a": text}), None, None, 1, None, "task", "E", "e", False, "v", 0
    )
    write_failures(file, [failed], Layout("csv", ["a"]))
    (row,) = csv.DictReader(io.StringIO(file.getvalue(), newline=""))
    cell = row["a"]
    assert unescaped(cell) == text
    assert len(cell) < 2 or cell[0] not in "=+-@\t\r" or (cell[0] in "+-" and not cell[1:].strip("7,"))
