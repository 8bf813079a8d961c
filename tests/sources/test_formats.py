"""JSON arrays, lines, gzip and Parquet, and what is common to every format."""

import dataclasses
import datetime
import decimal
import gzip
import json
import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import read_json_lines
from reading import rows_seen

import batchrun
from batchrun.job.input_settings import InputSettings
from batchrun.sources import limits
from batchrun.sources.registry import copy_input
from batchrun.sources.rows import input_digest

ROWS = [{"id": "007", "text": "a, ] b"}, {"id": "1e5", "text": "Zürich"}]
TEXTS = {
    "csv": 'id,text\n007,"a, ] b"\n1e5,Zürich\n',
    "tsv": "id\ttext\n007\ta, ] b\n1e5\tZürich\n",
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=2),
}


@pytest.mark.parametrize("format", TEXTS)
def test_text_formats_plain_and_packed_are_one_batch(project, format):
    content = TEXTS[format].encode()
    assert rows_seen(project.write(f"in.{format}.GZ", gzip.compress(content, mtime=1))) == ROWS
    assert rows_seen(project.write(f"in.{format}.gz", gzip.compress(content, mtime=2))) == ROWS
    assert rows_seen(project.write(f"in.{format}", content)) == ROWS
    assert rows_seen(project.write("in.pdf", content), format=format) == ROWS
    assert len(project.json("list")) == 1


def test_a_json_array_is_read_across_windows_with_exact_values(project):
    rows = [{"n": 10**25 + number, "text": 'é\\"' * 40_000, "more": [True, None]} for number in range(12)]
    assert rows_seen(project.write("in.json", "\ufeff" + json.dumps(rows, indent=1))) == rows


def test_a_bad_element_fails_alone(project):
    deep, fine = ('{"a":' * depth + "1" + "}" * depth for depth in (101, 100))
    found = rows_seen(project.write("in.json", f'[{fine},\n"text",\n{{"a": "\\ud83d"}},\n{deep}]'))
    assert found[0] == json.loads(fine)
    assert [message[:24] for message in found[1:]] == [
        "line 2: not a JSON objec",
        "line 3: not valid JSON (",
        "line 4: nested deeper th",
    ]


def test_lines_are_kept_as_typed(project):
    path = project.write("in.txt", '\ufeffHello, "you"\r\n\r\n  007 \r\nYes, a\u2028b')
    assert rows_seen(path) == [{"text": text} for text in ('Hello, "you"', "  007 ", "Yes, a\u2028b")]


def test_the_same_bytes_in_another_format_are_another_batch(project):
    assert rows_seen(project.write("in.txt", "text\nb\n")) == [{"text": "text"}, {"text": "b"}]
    assert rows_seen(project.write("in.csv", "text\nb\n")) == [{"text": "b"}]


def test_standard_input_takes_a_format(project):
    arguments = ("run", "-", "--command", "echo {{ text }}", "--set", "input.format=lines", "-o", "out.jsonl")
    project.cli(*arguments, input="a,b\nc,d\n")
    assert [line["output"] for line in read_json_lines("out.jsonl")] == ["a,b", "c,d"]


def test_a_name_that_is_not_utf8_is_read_and_never_overwritten(project):
    path = project.write(os.fsdecode(b"Z\xfcrich.csv"), TEXTS["csv"])
    assert rows_seen(path) == ROWS
    with pytest.raises(batchrun.UsageError, match="never overwrites"):
        batchrun.load().export(path)


def test_a_new_setting_with_a_default_finds_the_same_batches(project):
    later = dataclasses.make_dataclass("Later", [("new", int, 5)], bases=(InputSettings,), frozen=True)
    with copy_input(ROWS, InputSettings(), project.folder) as source:
        digests = [input_digest(source, s) for s in (InputSettings(key="id"), later(key="id"), later())]
    assert digests[0] == digests[1] != digests[2]


def test_a_row_over_many_lines_has_the_same_limit(project):
    cell = '"' + ("x" * 9999 + "\n") * 900 + '"'
    with pytest.raises(batchrun.UsageError, match="line 2 is longer than the limit"):
        rows_seen(project.write("in.csv", f"a,b\n{cell},{cell}\n"))


def test_parquet_values_keep_their_types(project):
    columns = {
        "id": ["007", None],
        "n": [2**62 + 1, None],
        "x": [0.1, float("-inf")],
        "price": [decimal.Decimal("1.50"), None],
        "day": [datetime.date(2024, 1, 2), None],
        "at": pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns")),
        "nested": [{"tags": ["a"]}, None],
        "__index_level_0__": [4, 9],
    }
    pq.write_table(pa.table(columns), "in.parquet")
    first, second = rows_seen("in.parquet")
    assert first == {
        "id": "007",
        "n": 2**62 + 1,
        "x": 0.1,
        "price": "1.50",
        "day": "2024-01-02",
        "at": "2023-11-14T22:13:20.000000001",
        "nested": {"tags": ["a"]},
    }
    assert second == dict.fromkeys(first) | {"x": "-inf"}


def test_a_parquet_file_that_repeats_one_huge_value_is_refused(project, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_FLOOR", 1_000_000)
    pq.write_table(
        pa.table({"text": pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 10_000])}), "in.parquet"
    )
    with pytest.raises(batchrun.UsageError, match="unpacks to more than the limit"):
        rows_seen("in.parquet")


def test_parquet_results_are_exact(project):
    rows = [
        {"text": "=1+1", "n": 2**62 + 1, "x": 1, "ok": True, "mixed": "1", "huge": 10**30, "list": [1, "a"]},
        {"text": "", "n": None, "x": 0.1, "ok": False, "mixed": 1, "huge": 1, "list": {"a": None}},
    ]
    batch = batchrun.run(lambda row: {"answer": row["text"] + "!"}, rows, output="out.parquet")
    table = pq.read_table("out.parquet")
    assert [str(kind) for kind in table.schema.types[:4]] == ["string", "int64", "double", "bool"]
    assert table["answer"].to_pylist() == ["=1+1!", "!"]
    assert [{name: row[name] for name in rows[0]} for row in rows_seen("out.parquet", key="x")] == rows
    batch.export("none.parquet", status="failed")
    assert pq.read_table("none.parquet").shape == (0, table.num_columns)


def test_parquet_without_the_extra_is_refused_before_any_call(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for module in ("batchrun.sources.parquet", "batchrun.sinks.parquet"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    calls = []
    for data, output in ((ROWS, "out.parquet"), (project.write("in.parquet", "PAR1"), None)):
        with pytest.raises(batchrun.UsageError, match=r"`parquet` extra.*pip install pyarrow"):
            batchrun.run(calls.append, data, output=output)
    assert not calls


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "xlsx", "parquet"])
def test_export_filters_by_status_and_reads_back(project, format):
    project.write("in.csv", TEXTS["csv"])
    project.job({"command": "test {{ id }} = 007"})
    project.run(code=1)
    project.cli("export", "-o", f"failed.{format}", "--status", "failed")
    written = Path(f"failed.{format}").read_bytes()
    (row,) = rows_seen(f"failed.{format}")
    assert ROWS[1].items() <= row.get("input", row).items()
    batchrun.load("job").export(f"failed.{format}", status="failed")
    assert Path(f"failed.{format}").read_bytes() == written
