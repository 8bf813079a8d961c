"""No line of a table is dropped, or paid for as a row, without a word. Nor is a file that is no text."""

import pickle
import random
import sqlite3
from contextlib import closing

import openpyxl
import pytest
from project import nonzero
from reading import echo, rows_seen

import batchrun

BODY = "a,5\nb,7\nc,9\n"
ROWS = [{"name": name, "kg": kg} for name, kg in ("a5", "b7", "c9")]
SURVEY = [
    ["ResponseId", "Q1"],
    ["Response ID", "What should we change?"],
    ['{"ImportId":"_recordId"}', '{"ImportId":"QID1_TEXT"}'],
    ["R_1", "Faster delivery"],
]


@pytest.mark.parametrize(
    "content",
    [
        "text\nIt leaks\nIt is fine\n\nLate, and dented\nGood, but loud\nSmall, but cheap\nA, b\n",
        "text\n\nLate,dented\nGood,loud\n",
        "Customer review\nFine\n\nLate, dented\nGood, loud\nSmall, cheap\n",
        "Total due\n\n1,234\n2,345\n",
    ],
)
def test_one_column_with_an_empty_line_and_commas_loses_no_row(project, content):
    path = project.write("in.csv", content)
    with pytest.raises(batchrun.UsageError, match=r"input\.delimiter=tab"):
        rows_seen(path)
    header, *lines = filter(None, content.splitlines())
    assert rows_seen(path, delimiter="tab") == [{header: line} for line in lines]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("name,kg\n,in kilos\n" + BODY, {"header_rows": 2}, "input.header_rows=2"),
        ("name,kg\nName:,KG\n" + BODY, {"header_rows": 2}, "input.header_rows=2"),
        ("name,kg\n,in kilos\n" + BODY, {"header_rows": 2, "header_line": 1}, "line 2 .*'in kilos'"),
        ("shop,city\nx,y\n\nname,kg,to\na,5,z\nb,7,z\nc,9,z\n", None, "line 1 .*fewer fields"),
        (BODY, {"columns": ["name", "kg"]}, "looks like a row.*input.columns"),
    ],
)
def test_a_header_in_doubt_names_the_setting_that_reads_it(project, content, settings, message):
    path = project.write("in.csv", content)
    with pytest.raises(batchrun.UsageError, match=message):
        rows_seen(path)
    assert settings is None or rows_seen(path, **settings) == ROWS


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("Details,,Values,\nid,text,unit,place\na,b,c,d\n", 2),
        ("Spring report\n\nid\na\nb\n", 3),
        ("# Exported: today\n# Source: shop\nid\na\n", 3),
    ],
)
def test_a_line_above_the_header_is_never_taken_for_it(project, content, line):
    path = project.write("in.csv", content)
    with pytest.raises(batchrun.UsageError, match=f"input.header_line={line}"):
        rows_seen(path)
    assert rows_seen(path, header_line=line)[0]["id"] == "a"


@pytest.mark.parametrize(
    "content",
    [
        "name,kg\nz,unknown\n" + BODY,
        "name,kg\nz,heavy\n" + BODY,
        "name,2024\nz,1\n" + BODY,
        "0,1\nz,1\n" + BODY,
        "Stock report\nMade on Monday\n\nname,kg\nz,1\n" + BODY,
    ],
)
def test_an_ordinary_table_raises_no_doubt(project, content):
    assert [next(iter(row.values())) for row in rows_seen(project.write("in.csv", content))] == list("zabc")


def test_a_row_that_the_job_has_decided_on_raises_no_doubt(project):
    path = project.write("in.csv", "name,kg\n,in kilos\n" + BODY)
    assert rows_seen(path, header_rows=1) == [{"name": "", "kg": "in kilos"}, *ROWS]
    batch = batchrun.run(echo, path, input={"skip_if": "not name"})
    assert nonzero(batch.counts) == {"succeeded": 3, "skipped": 1}


def test_a_surveys_extra_header_rows_are_left_out(project):
    book = openpyxl.Workbook()
    for row in SURVEY:
        book.active.append(row)
    book.save("in.xlsx")
    project.input([dict(zip(SURVEY[0], row, strict=True)) for row in SURVEY[1:]])
    for name in ("in.csv", "in.xlsx"):
        assert rows_seen(name) == [{"ResponseId": "R_1", "Q1": "Faster delivery"}]
        assert len(batchrun.load().summary["input_notes"]) == 2


def test_every_run_says_what_it_left_out(project):
    project.write("in.csv", "Stock report\n\nname,kg\na,5\n\ufeffname,kg\nb,7\nTotal,12\n")
    for command in ("run", "try"):
        done = project.cli(command, "in.csv", "--command", "echo {{ name }}")
        for note in ("line 1 ('Stock report') is left out", "repeat the header", "row of totals"):
            assert note in done.stderr + done.stdout
    again = batchrun.run({"task": {"command": "echo {{ name }}"}}, "in.csv")
    assert (again.counts["total"], len(again.notes)) == (3, 3)


def test_a_batch_that_an_earlier_release_misread_is_not_gone_on_with(project):
    path = project.write("in.csv", "name,kg\n" + BODY)
    first = batchrun.run(echo, path)

    def edit(statement):
        with closing(sqlite3.connect(first.files["checkpoint"])) as db, db:
            db.execute(statement)

    edit("UPDATE batches SET layout = json_remove(layout, '$.is_checked', '$.notes')")
    assert batchrun.run(echo, path).id == first.id
    edit("DELETE FROM items WHERE row = 3")
    again = batchrun.run(echo, path)
    assert (again.id != first.id, again.counts["total"], again.summary["reused"]) == (True, 3, 3)
    assert batchrun.run(echo, path).id == again.id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_names_the_encoding(project, encoding):
    texts = {"in.tsv": "id\ttext\r\n1\t水壶\r\n", "in.json": '[{"text": "水壶"}]', "docs/a.txt": "水壶"}
    for name, text in texts.items():
        project.write(name, f"\ufeff{text}".encode(encoding))
        assert rows_seen(name.partition("/")[0])[0]["text"] == "水壶"
    assert rows_seen("in.tsv", encoding="cp1252") == [{"id": "1", "text": "水壶"}]


@pytest.mark.parametrize("settings", [{}, {"encoding": "latin-1", "format": "lines"}])
def test_a_binary_file_is_named_for_what_it_is(project, settings):
    with closing(sqlite3.connect("shop.db")) as db:
        db.execute("CREATE TABLE orders (id)")
    openpyxl.Workbook().save("book.csv")
    project.write("rows.pkl", pickle.dumps(ROWS))
    project.write("noise.csv", b"a\n" + random.Random(0).randbytes(2000))
    kinds = {"shop.db": "database", "book.csv": "workbook", "rows.pkl": "pickle", "noise.csv": "binary"}
    for name, kind in kinds.items():
        with pytest.raises(batchrun.UsageError, match=kind) as refusal:
            rows_seen(name, **settings)
        assert "cp1252" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "total", "is_left_out"),
    [
        ("Respondent ID,Collector ID,Start Date,Why?\n,,,Open-Ended Response\n", 0, True),
        ("id,collector,Happy?,Again?\n,,Response,Response\n1,2,Yes,No\n", 1, True),
        ("Respondent ID,Collector ID,Happy?,Which?,\n,,Response,Kettle,Lamp\n1,2,Yes,,Lamp\n", 1, True),
        ("id,parent,kind,text\n,,Response,Thanks\na,b,Request,Hello\n", 2, False),
        (",,from,to\n,,Response,Response\n,,Request,Response\n", 2, False),
    ],
)
def test_surveymonkeys_second_header_line_is_left_out(project, content, total, is_left_out):
    project.write("in.csv", content)
    summary = project.json("run", "in.csv", "--command", "echo ok")
    assert summary["counts"]["total"] == total
    assert any("line 2" in note and "left out" in note for note in summary["input_notes"]) == is_left_out
