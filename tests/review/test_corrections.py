"""Answers that come back in a sheet: `export --where`, and `resolve --from`."""

import csv

import openpyxl
import pytest
from project import QUICK, read_csv, read_json_lines

import batchrun
from batchrun import UsageError

pytestmark = pytest.mark.usefixtures("project")

OUTPUT = {"team": ["billing", "tech", "other"], "score": "number", "urgent": "boolean", "code": "string"}
FIRST = {"team": "other", "score": 1.0, "urgent": False, "code": "007"}
KEYS = ["007", "7", "a", "b", "c"]
ROWS = [{"id": key, "text": f"=row {key}"} for key in KEYS]


def run(data=ROWS, output=OUTPUT, redo=False, **given):
    """`given` has the answer of each row that does not get the usual one."""
    task = {"python": lambda row: given.get(row["id"], FIRST)} | ({"output": output} if output else {})
    return batchrun.run({"name": "job", "task": task, "retry": QUICK}, data, key="id", redo=redo)


def save(lines, name="review.csv", **dialect):
    with open(name, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({name: 0 for line in lines for name in line}), **dialect)
        writer.writeheader()
        writer.writerows(lines)
    return name


def sheet(batch, **edits):
    batch.export("review.csv", where="true")
    return [line | edits.get(line["id"], {}) for line in read_csv("review.csv")]


def take(lines, **options):
    return batchrun.resolve(edited=save(lines), **options)


def by_person():
    batchrun.load().export("out.jsonl")
    return {
        line["key"]: line["output"] for line in read_json_lines("out.jsonl") if line.get("by") == "person"
    }


def test_a_workbook_goes_out_and_its_changed_cells_come_back(project):
    run()
    project.cli("export", "--where", "id != 'c'", "-o", "review.xlsx")
    book = openpyxl.load_workbook("review.xlsx")
    header, *lines = book.active.iter_rows()
    cells = [{name.value: cell for name, cell in zip(header, line, strict=True)} for line in lines]
    assert [line["_key"].value for line in cells] == KEYS[:4]
    cells[0]["team"].value, cells[2]["score"].value, cells[2]["urgent"].value = "Tech", 0.25, True
    book.save("review.xlsx")

    said = project.cli("resolve", "--from", "review.xlsx").stderr
    assert "007: team: 'other' -> 'Tech'" in said and "2 rows answered by a person" in said
    answers = {"007": FIRST | {"team": "tech"}, "a": FIRST | {"score": 0.25, "urgent": True}}
    assert by_person() == answers
    assert "no new answer" in batchrun.resolve(edited="review.xlsx").notes[-1] and by_person() == answers
    assert project.cli("export", "--where", "_by == 'person'", "--format", "jsonl").stdout.count("\n") == 2


def test_what_a_spreadsheet_does_to_a_csv_is_no_answer():
    mangled = {"score": "1", "urgent": "FALSE", "code": "7"}
    lines = [line | mangled for line in reversed(sheet(run()))]
    lines[-1] |= {"id": "7", "_key": "7", "score": "0,5"}
    notes = batchrun.resolve(edited=save(lines, delimiter=";")).notes
    assert by_person() == {"007": FIRST | {"score": 0.5}}
    assert sum("code: '007' -> '7' looks like a spreadsheet's doing" in note for note in notes) == 5
    take(lines[:1], as_typed=True)
    assert by_person()["c"] == FIRST | {"code": "7"}


@pytest.mark.parametrize(
    ("was", "saved"),
    [
        ("03/04/2024", "2024-03-04"),
        ("2024-03-14", "45365"),
        ("$5.00", "5.00"),
        ("(5)", "-5"),
        ("é b\a ", "e\u0301\xa0b"),
    ],
)
def test_what_a_spreadsheet_respells_is_neither_an_answer_nor_an_edited_input(was, saved):
    batch = run([{"id": "a", "text": was}], a=FIRST | {"code": was})
    take(sheet(batch, a={"text": saved, "code": saved, "team": "tech"}))
    assert by_person() == {"a": FIRST | {"code": was, "team": "tech"}}


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"team": "sales"}, "line 5, b: output.team: 'sales' is not one of"),
        ({"score": "1,234"}, "'1,234' is not of type 'number'"),
        ({"team": ""}, "output.team"),
        (dict.fromkeys(FIRST, ""), "the answer is blank"),
        ({"text": "new"}, "text: '=row b' -> 'new' changes the input"),
        ({"_status": "skipped"}, "_status is 'skipped', and a file cannot set it"),
        ({"_key": "z"}, "_key 'z' is not in batch"),
        ({"_key": "a"}, "lines 4 and 5 are both for 'a'"),
    ],
)
def test_one_line_that_cannot_be_taken_stops_them_all(edit, said):
    with pytest.raises(UsageError, match=said):
        take(sheet(run(), a={"team": "tech"}, b=edit))
    assert not by_person()


def test_columns_that_are_not_read_are_named():
    notes = take(sheet(run(), a={"comment": "check"}, b={"_attempts": "9"})).notes
    assert sorted(note.split()[1] for note in notes[:-1]) == ["'_attempts'", "'comment'"]


def test_a_stale_sheet_gives_no_old_answer_to_a_person():
    lines = sheet(run(), a={"team": "tech"}, b={"team": "tech"}, c={"team": "tech"})
    later = [row | {"region": "north"} for row in ROWS[:4]] + [{"id": "c", "text": "new", "region": ""}]
    run(later, redo=True, **dict.fromkeys(["7", "b"], FIRST | {"score": 2}))
    with pytest.raises(
        UsageError, match=r"2 lines(.|\n)*b: its answer has changed.*\n.*c: its input has changed"
    ):
        take(lines)
    assert "with a newer input or answer than at the export: 7." in take(lines[:3]).notes[1]
    assert by_person() == {"a": FIRST | {"team": "tech"}}

    without_stamps = [{name: line[name] for name in ("_key", "_row", "score")} for line in lines[:2]]
    with pytest.raises(UsageError, match=r"7: score: '2' -> '1.0' may be an older answer"):
        take(without_stamps)
    take([{"_key": "007", "Team": "billing"}])
    assert by_person().keys() == {"a", "007"}


def test_a_failed_row_is_filled_in():
    filled = {"team": "tech", "score": "3", "urgent": "true", "_status": "succeeded"}
    assert not take(sheet(run(a={"team": "none"}), a=filled)).counts["failed"]
    assert by_person() == {"a": {"team": "tech", "score": 3, "urgent": True, "code": ""}}


def test_with_no_schema_a_cell_keeps_its_type():
    batch = run(output=None, a=None, b=FIRST | {"tags": ["x"]})
    with pytest.raises(UsageError, match=r'tags is .\[y., and needs JSON such as \["x"\]'):
        take(sheet(batch, c={"tags": "[y"}))
    take(sheet(batch, a={"code": "12", "score": "12"}, b={"tags": '["x", "y"]'}))
    assert by_person() == {"a": {"code": "12", "score": 12}, "b": FIRST | {"tags": ["x", "y"]}}


def test_a_rejected_answer_is_shown_and_its_correction_is_for_resolve_not_retry():
    assert "_answer" not in run().files["failures"].read_text()
    batch = run(redo=True, a=FIRST | {"team": "sales"}, b="oops")
    lines = read_csv(batch.files["failures"])
    assert '"team":"sales"' in lines[0]["_answer"] and lines[1]["_answer"] == "oops"
    lines[0]["_answer"] = lines[0]["_answer"].replace("sales", "tech")
    lines[1]["text"] = "fixed"
    with pytest.raises(UsageError, match=r"line 2: .* changes an answer.*resolve --from review.csv"):
        batchrun.retry(batch, edited=save(lines))
    with pytest.raises(UsageError, match="line 2: team: '' -> 'tech' changes an answer"):
        batchrun.retry(batch, edited=save([lines[1] | {"team": "tech"}]))

    assert "b: text: '=row b' -> 'fixed' is left for `retry --from`." in take(lines).notes
    assert by_person() == {"a": FIRST | {"team": "tech"}}
    assert "b: text: '=row b' -> 'fixed'" in batchrun.retry(batch, edited="review.csv").notes


def test_a_models_rejected_answer_is_shown_and_by_names_the_model(server):
    server.reply = lambda call: "It is sales." if "row a" in str(call.messages) else "tech"
    task = {"prompt": "{{ text }}", "model": "m", "base_url": server.url, "output": OUTPUT["team"]}
    batch = batchrun.run({"task": task, "retry": QUICK}, ROWS, key="id")
    (line,) = read_csv(batch.files["failures"])
    assert line["_answer"] == "It is sales."
    take([line | {"_answer": "billing"}])
    results = read_json_lines(batch.files["results"])
    assert [(each["by"], each["output"]) for each in results[1:3]] == [
        ("m", "tech"),
        ("person", "billing"),
    ]


def test_a_sheet_can_be_given_again_with_more_edits():
    lines = sheet(run(), a={"team": "tech"})
    take(lines)
    lines[3]["team"] = "billing"
    assert take(lines).notes == ["b: team: 'other' -> 'billing'", "1 row answered by a person."]
