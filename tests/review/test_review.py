"""The morning after: failure groups, edited rows, chosen rows and differences."""

import csv
import shlex

import pytest
from project import nonzero, read_csv, read_json_lines, rows

import batchrun
from batchrun.sources.mangling import looks_mangled

DOUBLE = """
def task(row):
    ran(row["id"])
    return {"twice": 2 * int(row["n"])}
"""


def save(project, records, delimiter=",", encoding="utf-8"):
    with open(project.folder / "fixed.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(records[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(records)


def results(summary, *names):
    return [tuple(row[name] for name in names) for row in read_csv(summary["files"]["results"])]


def test_each_group_of_failures_has_a_command_that_retries_just_that_group(project):
    project.input(rows(9))
    project.code("""
        def task(row):
            ran(row["id"])
            n = int(row["id"])
            raise ValueError(f"no user {n}" if n < 6 else f"order #{n}7 is locked")
    """)
    project.job()
    project.run(code=1)
    said = project.cli("failures").stdout
    assert "6 ValueError: no user 0" in said and "3 ValueError: order #67 is locked" in said
    second = [line for line in said.splitlines() if "--cause" in line][1]
    project.cli(*shlex.split(second)[1:], code=1)
    assert {key for key, count in project.ran().items() if count > 1} == {"6", "7", "8"}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_edits_land_in_the_right_rows_and_hold_for_later_batches(project, delimiter):
    data = [
        {"id": key, "n": n, "note": "=1+1\r\né"}
        for key, n in zip("abcd", ("1", "two", "three", "four"), strict=True)
    ]
    project.input(data)
    project.code(DOUBLE)
    project.job()
    b, _, d = read_csv(project.run(code=1)["files"]["failures"])
    save(project, [d | {"n": "4", "note": "'=1+1\né"}, b | {"n": "2"}], delimiter)
    done = project.cli("retry", "--from", "fixed.csv", code=1)

    assert "d: n: 'four' -> '4'" in done.stderr and "note" not in done.stderr
    expected = [("a", "1", "2"), ("b", "2", "4"), ("c", "three", ""), ("d", "4", "8")]
    assert results(project.json("status"), "id", "n", "twice") == expected
    assert "'two' -> '2'" in project.cli("show", "b").stdout
    assert "2 rows of fixed.csv left out" in project.cli("retry", "--from", "fixed.csv", code=1).stderr
    project.input(data[::-1])
    assert results(project.run(code=1), "id", "n", "twice") == expected[::-1]
    assert project.ran() == {"a": 1, "b": 2, "c": 1, "d": 2}
    assert results(project.run("--redo", code=1), "id", "n", "twice") == expected[::-1]


def test_what_a_spreadsheet_mangled_neither_changes_nor_matches_the_wrong_row(project):
    project.input([{"id": key, "n": "x", "zip": "01067", "day": "2026-03-01"} for key in ("007", "7")])
    project.code(DOUBLE)
    project.job()
    padded, _ = read_csv(project.run(code=1)["files"]["failures"])
    mangled = padded | {"_key": "7", "id": "7", "zip": "1067", "day": "3/1/26", "n": "5"}
    save(project, [{name: cell for name, cell in mangled.items() if name != "_row"}])
    assert "could stand for '007'" in project.cli("retry", "--from", "fixed.csv", code=2).stderr
    save(project, [mangled])
    assert "'01067' -> '1067' looks like" in project.cli("retry", "--from", "fixed.csv", code=1).stderr
    assert results(project.json("status"), "id", "zip", "day", "twice") == [
        ("007", "01067", "2026-03-01", "10"),
        ("7", "01067", "2026-03-01", ""),
    ]

    (other,) = read_csv(project.json("status")["files"]["failures"])
    save(project, [other | {"zip": "1067", "n": "1", "day": "März"}], encoding="cp1252")
    summary = project.json("retry", "--from", "fixed.csv", "--as-typed", "--set", "input.encoding=cp1252")
    assert results(summary, "zip", "day")[1] == ("1067", "März")


@pytest.mark.parametrize(
    "change",
    [
        "007>7", "1e5>1.00E+05", "1e5>100000", "1.50>1.5", "1.5>1,5", "+4930123>4930123", "1,200>1200",
        "5%>5.00%",
        "12345678901234567>12345678901234500", "123456789012345>1.23457E+14", "0.123456789012345>0.123456789",
        "2026-03-01>01.03.2026", "2026-03-01T15:04:05>3/1/2026 15:04", "15:04>03:04:00 PM",
        "1-2>2-Jan", "1/2>01/02/27",
        "SEPT2>2-Sep", "true>TRUE", "Łódź>?ód?", "=A1>#REF!", "'tis>tis", "$5>$5.00", "$5>5.00",
    ],
)  # fmt: skip
def test_a_spreadsheets_doing_is_recognised(change):
    assert looks_mangled(*change.split(">"))


@pytest.mark.parametrize(
    "change",
    [
        "007>8", "1.234>1.23", "1,5>1.5", "two>2", " 12>12", "1234567890123>1234567890124",
        "01/03/2026>2026-03-01",
        "2026-02-30>2026-02-28", ">0", "5>", "-5>5", "12345678901234567>12345678901234568",
        "March>May", "$5>5",
    ],
)  # fmt: skip
def test_a_persons_fix_is_not_taken_for_one(change):
    assert not looks_mangled(*change.split(">"))


def test_a_row_that_could_not_be_read_can_be_fixed_too(project):
    project.write("in.csv", "id,n\na,1\nb\nc,3,4\n")
    project.code(DOUBLE)
    project.job()
    short, long = read_csv(project.run(code=1)["files"]["failures"])
    save(project, [short | {"n": "2"}, long])
    assert "c: left out" in project.cli("retry", "--from", "fixed.csv", code=1).stderr
    project.write("in.csv", "id,n\na,1\nb\nd,5\n")
    assert results(project.run(), "id", "twice") == [("a", "2"), ("b", "4"), ("d", "10")]
    assert project.ran() == {"a": 1, "b": 1, "d": 1}


def test_json_values_keep_their_types_through_an_edit(project):
    batch = batchrun.run(lambda row: 1 / row["n"] + len(row["tags"]), [{"n": 0, "tags": ["a"], "ok": True}])
    (failed,) = read_csv(batch.files["failures"])
    save(project, [failed | {"n": "2", "ok": "TRUE"}])
    (result,) = read_json_lines(batchrun.retry(batch, edited="fixed.csv").files["results"])
    assert (result["input"], result["output"]) == ({"n": 2, "tags": ["a"], "ok": True}, 1.5)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("id,n\na,1\n", "no `_key` column"),
        ("_key,n\nz,1\n", "'z' is not in batch"),
        ("_key,n\na,1\na,2\n", "lines 2 and 3"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(project, content, said):
    project.input([{"id": "a", "n": "x"}])
    project.code(DOUBLE)
    project.job()
    project.run(code=1)
    project.write("fixed.csv", content)
    assert said in project.cli("retry", "--from", "fixed.csv", code=2).stderr
    assert (project.json("show", "a")["input"]["n"], project.ran()) == ("x", {"a": 1})


def test_where_redoes_chosen_rows_and_diff_shows_what_changed(project):
    project.input([{"id": str(n), "n": n} for n in (1, 2, 3, "x")])
    project.code(DOUBLE)
    project.job()
    first = project.run(code=1)
    project.cli("retry", "--where", "twice > 2 and id != '3'", code=1)
    project.cli("retry", "--where", "output.twice == 2 or _status == 'failed'", code=1)
    assert project.ran() == {"1": 2, "2": 2, "3": 1, "x": 2}
    assert "Did you mean 'twice'" in project.cli("retry", "--where", "twise > 2", code=2).stderr
    assert "cells are text" in project.cli("retry", "--where", "n > 2", code=2).stderr

    project.input([{"id": str(n), "n": n} for n in (2, 3, "x", 5)])
    project.code("def task(row): return {'twice': int(row['n']) ** 2 if row['n'] != 'x' else 0}")
    second = project.run("--redo")
    found = project.json("diff", first["batch"], second["batch"])
    assert [(row["key"], row["change"]) for row in found["rows"]] == [
        ("3", "output"),
        ("x", "status"),
        ("5", "added"),
        ("1", "removed"),
    ]
    said = project.cli("diff").stdout
    assert "3: twice: 6 -> 9" in said and "x: failed (ValueError) -> succeeded" in said


def test_where_never_repeats_an_action_in_doubt(project):
    calls = []

    def task(row):
        calls.append(1)
        raise TimeoutError

    batch = batchrun.run(task, rows(1), task={"idempotent": False})
    assert (nonzero(batchrun.retry(batch, where="true").counts), calls) == ({"failed": 1}, [1])


def test_hostile_text_stays_text_in_the_terminal_the_files_a_command_and_a_prompt(project, server):
    texts = ["=1+1", "<script>", "$(id)", "{{ 7*7 }}", "\x1b[2J\x1b]0;owned\x07"]
    project.input([{"id": text, "text": text} for text in texts])
    project.code("def reject(row, ctx): raise ValueError(ctx.steps['said'])")
    steps = [
        {"name": "echo", "command": ["sh", "-c", "printf %s {{ text }}"]},
        {"name": "said", **server.task(prompt="{{ steps.echo }}")},
    ]
    server.reply = lambda call: call.prompt
    project.job({"steps": [*steps, {"name": "reject", "python": "tasks.py:reject"}]})
    shown = (
        project.cli("run", code=1).stderr
        + project.cli("failures").stdout
        + project.cli("show", texts[-1]).stdout
    )

    assert sorted(server.prompts) == sorted(texts) and "\x1b" not in shown and "\\x1b[2J" in shown
    assert [row["_error"] for row in read_csv(project.json("status")["files"]["failures"])] == [
        "'=1+1",
        *texts[1:],
    ]


def test_diff_tells_true_from_one(project):
    batchrun.run(lambda row: {"x": 1}, rows(1))
    batchrun.run(lambda row: {"x": True}, rows(1), redo=True)
    assert "x: 1 -> true" in project.cli("diff").stdout
