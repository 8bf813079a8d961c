"""JSON documents in the shapes that tools write."""

import json
from pathlib import Path

import pandas as pd
import pytest
from reading import echo, rows_seen

import batchrun

ROWS = [{"text": "kettle", "stock": 4}, {"text": "lamp", "stock": 0}, {"text": "chair", "stock": 12}]
WITH_IDS = [{"id": name, **row} for name, row in zip("abc", ROWS, strict=True)]


@pytest.fixture
def read(project):
    def rows(value, name="in.json", **settings):
        return rows_seen(project.write(name, value if type(value) is str else json.dumps(value)), **settings)

    return rows


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_pandas_tables_give_their_rows(read, orient, indent):
    assert read(pd.DataFrame(ROWS).to_json(orient=orient, indent=indent)) == ROWS
    if orient != "records":
        assert read(pd.DataFrame(WITH_IDS).set_index("id").to_json(orient=orient, indent=indent)) == WITH_IDS


def test_a_frames_row_numbers_are_no_part_of_its_rows_unless_the_key_asks_for_them(read):
    text = pd.DataFrame(ROWS, [9, 2, 5]).to_json()
    assert read(text) == read(text, "in.jsonl") == read(text, "export") == ROWS
    assert [row["n"] for row in read(text, key="n")] == ["9", "2", "5"]


def test_arrays_of_cells_take_their_names_from_the_setting(read):
    text = pd.DataFrame(ROWS).to_json(orient="values")
    assert read(text, columns=["text", "stock"]) == ROWS
    assert read(text)[0] == {"column_1": "kettle", "column_2": 4}


def test_long_columns_keep_their_rows_together_and_their_digits(read):
    rows = [{"text": f"{number}" * 300, "n": 10**25 + number} for number in range(250)]
    assert read({name: {str(at): row[name] for at, row in enumerate(rows)} for name in rows[0]}) == rows


@pytest.mark.parametrize(
    "document",
    [
        {"version": 2, "examples": ROWS},
        {"examples": ROWS, "tags": ["a", "b"], "meta": {"page": 1}},
        {"data": {"items": ROWS}, "meta": {"page": 1}},
        {"text": ["kettle", "lamp", "chair"], "stock": [4, 0, 12]},
        '{"examples": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
        '{"examples": [' + ",\n".join(map(json.dumps, ROWS)) + "]}",
    ],
    ids=range(6),
)
def test_the_one_list_in_an_object_is_its_rows(read, document):
    assert read(document) == ROWS


def test_an_object_keyed_by_id_keeps_the_ids(read):
    assert read(dict(zip("abc", ROWS, strict=True)), key="id") == WITH_IDS
    assert read({row["id"]: row for row in WITH_IDS}) == WITH_IDS
    assert read({"101": {"q": "x"}, "205": {"q": "y"}}) == [{"id": "101", "q": "x"}, {"id": "205", "q": "y"}]
    orders = {"T-1": {"items": [{"sku": 1}]}, "T-2": {"items": []}}
    assert read(orders) == [{"id": name, **order} for name, order in orders.items()]


@pytest.mark.parametrize(
    ("document", "message", "settings", "rows"),
    [
        ({"train": ROWS, "test": ROWS[:1]}, "'train', 'test'.*input.records=", {"records": "test"}, ROWS[:1]),
        ({"a": {"b": ROWS}, "errors": []}, "input.records=a.b", {"records": "a.b"}, ROWS),
        ({"v": 1, "all": {r["id"]: r for r in WITH_IDS}}, "input.records=all", {"records": "all"}, WITH_IDS),
        ({"text": "a", "tags": []}, "input.format=jsonl", {"format": "jsonl"}, [{"text": "a", "tags": []}]),
        ({"p": {"q": "x"}}, "input.orient=index", {"orient": "index"}, [{"id": "p", "q": "x"}]),
        ({"p": {"q": "x"}}, "input.orient=columns", {"orient": "columns"}, [{"id": "q", "p": "x"}]),
        ({"a": [1], "b": [1, 2]}, "input.format=jsonl", {"format": "jsonl"}, [{"a": [1], "b": [1, 2]}]),
    ],
)
def test_a_document_in_doubt_names_the_setting_that_reads_it(read, document, message, settings, rows):
    with pytest.raises(batchrun.UsageError, match=message):
        read(document)
    assert read(document, **settings) == rows


def test_a_wrong_name_for_the_list_is_answered_with_the_right_one(read):
    with pytest.raises(batchrun.UsageError, match=r"input.records names 'example'.*'examples'"):
        read({"examples": ROWS}, records="example")


def test_lines_of_json_stay_rows_whatever_they_hold(read):
    chats = [{"messages": [{"content": "x" * 70_000}]}, {"messages": []}]
    assert read("\n".join(map(json.dumps, chats))) == chats
    assert read(chats[0], "in.jsonl") == chats[:1]
    assert "input.format=json" in batchrun.run(echo, "in.jsonl").notes[0]
    assert read({"id": 1, "tags": ["a"]}) == [{"id": 1, "tags": ["a"]}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_nan_is_null_and_the_word_stays_a_word(read, name):
    row = {"text": 'say "NaN" \\', "a": float("nan"), "b": [float("-inf")], "n": 10**30}
    found = read(json.dumps(row if name == "in.jsonl" else [row]), name)
    assert found == [row | {"a": None, "b": ["-inf"]}]
    assert json.loads(Path("out.jsonl").read_text())["input"] == found[0]


@pytest.mark.parametrize(
    "value",
    [
        {"texts": ["a", "b"], "warnings": [], "count": 2},
        {"ticket": "T1", "message": "hi", "attachments": []},
        {"error": "unauthorized", "errors": []},
        {"status": "failed", "items": []},
    ],
)
def test_an_empty_list_beside_other_content_is_no_quiet_night(read, value):
    with pytest.raises(batchrun.UsageError, match=r"input\.records"):
        read(value)


def test_an_empty_list_that_is_only_described_is_a_quiet_night(read):
    assert read({"status": "ok", "count": 0, "next": None, "exported_at": "2027-01-04", "items": []}) == []


def test_numbered_inner_keys_do_not_say_which_way_a_table_lies(read):
    with pytest.raises(batchrun.UsageError, match=r"input\.orient"):
        read({"alice": {"q1": "a", "q2": "b"}, "bob": {"q1": "c", "q2": "d"}})


def test_a_wrapped_list_of_plain_values_is_not_taken_for_one_row(project):
    command = ("run", "in.json", "--command", "echo {{ texts }}")
    project.write("in.json", '{"version":2,"texts":["a","b"]}')
    said = project.cli(*command, code=2).stderr
    assert "'texts' in it is a list of plain values" in said and '{"texts": [...]}' in said
    assert project.json(*command, "--set", "input.format=jsonl")["counts"]["total"] == 1
    project.write("in.json", '{"texts":["a","b"]}')
    assert project.json(*command)["counts"]["total"] == 2
