"""Files as people save them, in and out."""

import csv
import gzip
import io
import json
import random

import pytest
from project import read_csv, read_json_lines, rows
from reading import rows_seen

import batchrun

CLEAN = [{"id": "007", "text": "NA"}, {"id": "1e5", "text": "Zürich"}, {"id": "null", "text": "2024-01-02"}]
BODY = "007,NA\n1e5,Zürich\nnull,2024-01-02\n"
TABLE = "id,text\n" + BODY


@pytest.fixture
def read(project):
    return lambda content, name="in.csv", **settings: rows_seen(project.write(name, content), **settings)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.rstrip(),
        "\ufeff" + TABLE,
        *(TABLE.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,\n", "\n  \n", ",\n", ",,\n")),
        *(TABLE.replace(",", separator) for separator in (";", "\t", "|", ", ", "; ")),
        "id,text\n" + BODY.replace("\n", ",\n"),
        " id , text \n" + BODY,
        "," + TABLE.replace("\n", "\n,"),
        "sep=;\n" + TABLE.replace(",", ";"),
        "\n\n" + TABLE,
        "Ticket export\n\n" + TABLE,
        "Ticket export;\n;\n" + TABLE.replace(",", ";"),
        '"id","text"\n"007","NA"\n"1e5","Zürich"\n"null","2024-01-02"\n',
        "\n".join(map(json.dumps, CLEAN)) + "\n\n",
    ],
    ids=ascii,
)
def test_every_spelling_gives_the_clean_files_rows(read, content):
    assert read(content, "IN.CSV") == CLEAN


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("Ticket export\n" + TABLE, {"header_line": 2}, "input.header_line=2"),
        ("Ticket export,\n" + TABLE, {"header_line": 2}, "input.header_line=2"),
        (TABLE.encode("cp850"), {"encoding": "cp850"}, "not utf-8 text at line 3.*input.encoding"),
        (TABLE.encode("utf-16-le"), {"encoding": "utf-16-le"}, "input.encoding=utf-16-le"),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_reads_it(read, content, settings, message):
    with pytest.raises(batchrun.UsageError, match=message):
        read(content)
    assert read(content, **settings) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "", "is empty"),
        ("in.csv", "id,text\n1,2,3\n", "No row.*line 2"),
        ("in.jsonl", "\n", "is empty"),
        ("in.json", "", "is empty"),
        ("in.json", json.dumps(CLEAN[0], indent=1) * 2, "goes over several lines"),
        ("in.json", json.dumps(CLEAN, indent=1)[:-2], "line 13: expected ',' or ']' but found the end"),
        ("in.json", '[{"a": 1},\n{"a": oops}]', "line 2: expecting value"),
        ("in.json", '[{"a": 1}]\n[{"a": 2}]', "line 2: more follows"),
        pytest.param("in.json", "[" * 100_000, "limit of 100 levels", id="deep"),
        ("in.txt", TABLE, "looks like a table.*input.format=csv.*input.format=lines"),
        ("in.xlsx", TABLE, "cannot be read as an xlsx workbook"),
        ("in.parquet", TABLE, "cannot be read as Parquet"),
        ("in.ods", "PK", "Save it as .xlsx or CSV"),
        pytest.param("in.csv.gz", gzip.compress(TABLE.encode())[:-9], "damaged gzip", id="cut-gzip"),
        pytest.param("in.csv.gz", gzip.compress(b"a" * 2**20) * 5000, "unpacks to more than", id="bomb"),
        ("in.pdf", "%PDF", "is a .pdf file"),
        pytest.param("in.csv", "text\n" + "x" * 17_000_000, "line 2 is longer than the limit", id="huge"),
    ],
)
def test_an_unusable_file_is_refused_and_is_never_a_batch(project, read, name, content, message):
    with pytest.raises(batchrun.UsageError, match=message):
        read(content, name)
    assert project.json("list") == []


def test_a_malformed_row_fails_with_its_line_and_the_others_run(read):
    found = read('id,text\n1,"two\nlines"\n2\n3,a,b\n4,"never closed\n5,fine\n6,"a"b\n7,"last"\n')
    assert [row["id"] if isinstance(row, dict) else row for row in found] == [
        "1",
        "line 4: 1 field where the header has 2",
        "line 5: 3 fields where the header has 2; left over: ['b']",
        "line 6: a quote is never closed",
        "5",
        "line 8: text follows a closing quote",
        "7",
    ]


def test_a_malformed_json_line_fails_alone(read):
    found = read(
        '{"a": 1}\n{"a": \n[1]\n' + "[" * 100_000 + '\n{"b": "x\u2028y", "n": 12345678901234567890123}\n',
        "in.jsonl",
    )
    assert [row[:6] for row in found[1:4]] == ["line 2", "line 3", "line 4"]
    assert (found[0], found[4]) == ({"a": 1}, {"b": "x\u2028y", "n": 12345678901234567890123})


def test_quotes_in_a_tsv_are_literal_unless_they_quote(read):
    literal = read('"Good film\t1\nso\x85so\t0\nthe end"\t1\n', "a.tsv", columns=["text", "label"])
    assert [row["text"] for row in literal] == ['"Good film', "so\x85so", 'the end"']
    assert read('id\ttext\n1\t"two\nlines"\n2\t"say ""hi"""\n', "b.tsv") == [
        {"id": "1", "text": "two\nlines"},
        {"id": "2", "text": 'say "hi"'},
    ]


def test_one_column_and_odd_header_names(read):
    assert read('text\n"a, b"\nc; d\ne\n') == [{"text": text} for text in ("a, b", "c; d", "e")]
    assert read(",a,a\n0,1,2\n") == [{"column_1": "0", "a": "1", "a_2": "2"}]
    assert read("text\n" + "x" * 3_000_000 + "\n") == [{"text": "x" * 3_000_000}]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_csv_module_writes_reads_back(read, seed):
    chance = random.Random(seed)
    cell = lambda: "".join(chance.choices("ab ,;\t|\"\n\r'é\0", k=chance.randrange(8)))  # noqa: E731
    records = [{"id": str(number), "a": cell(), "b": cell()} for number in range(40)]
    writer = csv.DictWriter(text := io.StringIO(), ["id", "a", "b"], delimiter=",;\t|"[seed % 4])
    writer.writeheader()
    writer.writerows(records)
    assert read(text.getvalue()) == records


def test_standard_input_to_standard_output(project):
    done = project.cli("run", "-", "--command", "echo {{ text }}", "-o", "-", input=TABLE)
    assert [row["output"] for row in csv.DictReader(io.StringIO(done.stdout))] == [
        row["text"] for row in CLEAN
    ]


def test_formulas_are_escaped_in_csv_and_exact_in_jsonl(project):
    texts = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", "-5", "+1.5e3", "-", "it's"]
    project.input([{"=head": text} for text in texts])
    batch = batchrun.run(lambda row: {"echo": row["=head"]}, "in.csv", output="out.jsonl")
    escaped = ["'" + text for text in texts[:4]] + texts[4:]
    assert [(row["'=head"], row["echo"]) for row in read_csv(batch.files["results"])] == list(
        zip(escaped, escaped, strict=True)
    )
    assert [line["output"]["echo"] for line in read_json_lines("out.jsonl")] == texts


def test_the_files_have_the_documented_columns(project):
    project.input([{**row, "_status": "old"} for row in rows(3)])
    batch = batchrun.run(
        lambda row: [{"text": "new", "tags": ["a"]}, "plain"][int(row["id"])], "in.csv", output="out.jsonl"
    )
    results, (failure,) = read_csv(batch.files["results"]), read_csv(batch.files["failures"])
    assert (
        ",".join(results[0])
        == "id,text,input._status,output.text,tags,output,_status,_attempts,_fallback,_error"
    )
    assert (results[0]["tags"], results[1]["output"]) == ('["a"]', "plain")
    assert (
        ",".join(failure)
        == "_key,_row,id,text,_status,_step,_error_type,_error,_retryable,_attempts,_failed_at,_suggestion"
    )
    assert batch.files["failures"].read_bytes().startswith(b"\xef\xbb\xbf")
    assert (
        ",".join(read_json_lines("out.jsonl")[0]) == "key,status,input,output,attempts,fallback,error,version"
    )
    assert json.loads(batch.files["summary"].read_text()) == batch.summary
