"""Lists and objects in Parquet results."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from project import rows

import batchrun


def test_lists_and_objects_have_their_own_types_unless_they_mix(project):
    deep = json.loads("[" * 20 + "1" + "]" * 20)
    first = {"tags": [], "people": [{"name": "A", "score": 1}], "mixed": [1], "ids": [2**60], "deep": deep}
    last = {"tags": ["a", None], "people": [{"score": 0.5, "age": 3}], "mixed": [True], "ids": [0.5]}
    # The last row is on another page than the first.
    outputs = [first | {"bare": {}, "counts": {f"word {n}": 1}} for n in range(501)] + [last]
    batch = batchrun.run(lambda row: outputs[int(row["id"])], rows(502), output="out.parquet", key="id")
    table = pq.read_table("out.parquet")
    person = pa.struct({"name": pa.string(), "score": pa.float64(), "age": pa.int64()})
    assert table["people"].type == pa.list_(person)
    assert table["people"][501].as_py() == [{"name": None, "score": 0.5, "age": 3}]
    assert table["tags"].to_pylist()[500:] == [[], ["a", None]]
    assert {table[name].type for name in ("mixed", "ids", "deep", "bare", "counts")} == {pa.json_()}
    assert batch.to_pandas()["ids"][501] == [0.5]


def test_a_sheet_in_parquet_comes_back_with_no_edit(project):
    project.input(rows(2))
    project.code("def task(row): return {'found': [{'a': 1}] if row['id'] == '0' else [{'a': 0.5, 'b': 2}]}")
    project.job()
    project.run()
    project.cli("export", "--where", "true", "-o", "sheet.parquet")
    project.cli("resolve", "--from", "sheet.parquet")
    assert "person" not in project.cli("export", "--format", "jsonl").stdout
