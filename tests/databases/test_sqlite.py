"""Rows from a SQLite file, and results into one."""

import contextlib
import sqlite3

import pytest
from project import wait_until

LABEL = """
    def task(row):
        ran(row["id"])
        if row["text"] == "bad":
            raise batchrun.PermanentError("no good")
        return {"label": row["text"].upper(), "size": len(row["text"])}
"""
FIELDS = {"output": {"label": "string", "size": "integer"}}


@pytest.fixture
def sql(project):
    def execute(statement):
        with contextlib.closing(sqlite3.connect(project.folder / "shop.db")) as db, db:
            return db.execute(statement).fetchall()

    execute("CREATE TABLE tickets (id INTEGER PRIMARY KEY, text TEXT, label TEXT, size INT, note TEXT)")
    execute("INSERT INTO tickets (id, text, note) VALUES (1, 'a', 'mine'), (2, 'bb', NULL), (3, 'ccc', NULL)")
    project.code(LABEL)
    return execute


def write_job(project, task=None, table="labels", input=None, **results):
    source = {"path": "shop.db", **(input or {"query": "select id, text from tickets"})}
    project.job(task, input=source, results={"to": "shop.db", "table": table, **results})


def written(summary):
    return summary["table"]["written"]


@pytest.mark.parametrize("task", [FIELDS, None])
def test_the_next_night_writes_only_what_has_changed(project, sql, task):
    write_job(project, task)
    assert written(project.run()) == 3
    assert sql("SELECT id, label, size, _status FROM labels WHERE id = 2") == [(2, "BB", 2, "succeeded")]
    assert written(project.run()) == 0
    sql("UPDATE tickets SET text = iif(id = 1, 'new', 'bad') WHERE id < 3")
    assert written(project.run(code=1)) == 2
    assert sql("SELECT label, _status, _error FROM labels ORDER BY id") == [
        ("NEW", "succeeded", None),
        ("BB", "failed", "Permanent: no good"),
        ("CCC", "succeeded", None),
    ]
    assert project.ran() == {"1": 2, "2": 2, "3": 1}
    sql("DROP TABLE labels")
    assert written(project.run(code=1)) == 3


@pytest.mark.parametrize("task", [FIELDS, None])
@pytest.mark.parametrize("input", [{"table": "tickets"}, {"query": "SELECT t.* FROM tickets t;"}])
def test_results_in_the_input_table_change_no_row(project, sql, task, input):
    write_job(project, task, "tickets", input)
    first = project.run()
    assert sql("SELECT * FROM tickets WHERE id = 1") == [(1, "a", "A", 1, "mine")]
    sql("UPDATE tickets SET label = iif(id = 1, 'by hand', NULL) WHERE id < 3")
    second = project.run()
    assert (second["batch"], written(second)) == (first["batch"], 1)
    assert sql("SELECT label FROM tickets") == [("by hand",), ("BB",), ("CCC",)]
    sql("UPDATE tickets SET text = 'z' WHERE id = 1")
    project.run()
    assert sql("SELECT label FROM tickets WHERE id = 1") == [("Z",)]
    assert project.ran() == {"1": 2, "2": 1, "3": 1}


def test_a_field_never_overwrites_the_input_unasked(project, sql):
    project.code("def task(row): return {'text': 'lost', 'label': 'x'}")
    write_job(project, None, "tickets")
    assert "would overwrite the input" in project.run(code=3)["stop_message"]
    write_job(project, None, "tickets", columns={"label": "note"})
    project.run()
    assert sql("SELECT text, label, note FROM tickets WHERE id = 1") == [("a", None, "x")]


def test_a_query_may_leave_out_the_rows_that_have_results(project, sql):
    sql("CREATE TABLE labels (id, label, size)")
    write_job(
        project,
        FIELDS,
        input={"query": "select id, text from tickets where id not in (select id from labels)"},
    )
    assert [written(project.run()) for _ in range(2)] == [3, 0]
    assert sql("SELECT * FROM labels LIMIT 1") == [(1, "A", 1)]


def test_answers_and_retries_reach_the_table(project, sql):
    sql("UPDATE tickets SET text = 'bad' WHERE id < 3")
    write_job(project, FIELDS)
    first = project.run("--max-failure-rate", "1", code=1)
    project.cli("resolve", "1", "--output", '{"label": "mine", "size": 0}', code=1)
    assert sql("SELECT label, _status, _by FROM labels WHERE id = 1") == [("mine", "succeeded", "person")]
    project.code(LABEL.replace('"bad"', '"worse"'))
    project.cli("retry")
    assert sql("SELECT label, _error FROM labels WHERE id = 2") == [("BAD", None)]
    sql("UPDATE tickets SET text = 'newer' WHERE id = 3")
    project.run("--keep")
    project.cli("resume", first["batch"], "--keep")
    assert sql("SELECT label FROM labels WHERE id = 3") == [("NEWER",)]


def test_an_answer_stands_though_the_table_cannot_take_it_yet(project, sql):
    write_job(project, FIELDS)
    project.run()
    sql("DROP TABLE labels")
    said = project.cli("resolve", "1", "--output", '{"label": "mine", "size": 0}').stderr
    assert "no such table" in said and "not up to date" in said
    project.cli("resume")
    assert sql("SELECT label FROM labels") == [("mine",), ("BB",), ("CCC",)]


def test_results_arrive_while_the_run_goes_on(project, sql):
    project.code("def task(row): return hold() or 'late' if row['id'] == 3 else 'early'")
    write_job(project, {"output": "string"})
    run = project.start()
    wait_until(lambda: sql("SELECT 1 FROM sqlite_master WHERE name = 'labels'"))
    wait_until(lambda: sql("SELECT output FROM labels") == [("early",), ("early",)])
    project.cli("resolve", "1", "--output", '"mine"')
    wait_until(lambda: sql("SELECT output FROM labels WHERE id = 1") == [("mine",)])
    project.write("go", "")
    assert run.wait() == 0


def test_a_refused_row_holds_up_no_other_and_a_later_input_catches_up(project, sql):
    sql("CREATE TABLE labels (id INTEGER PRIMARY KEY, label, size CHECK (size != 2))")
    write_job(project, FIELDS)
    assert "refuses 1 row" in project.run(code=3)["stop_message"]
    assert sql("SELECT id FROM labels") == [(1,), (3,)]
    sql("DROP TABLE labels")
    sql("DELETE FROM tickets WHERE id = 2")
    project.run()
    assert sql("SELECT label FROM labels ORDER BY id") == [("A",), ("BB",), ("CCC",)]


def test_names_and_values_stay_text(project, sql):
    odd = "a`\"'; DROP TABLE tickets; --%s?"
    project.write("in.csv", f"id,text\n007,x\n007,y\n,z\n{odd.replace(chr(34), '')},w\n")
    project.code(f"def task(row): return {{{odd!r}: {odd!r}, 'id': [1], '_status': 1.5}}")
    project.job(results={"to": "sqlite:///shop.db", "table": "x` y"})
    project.run("--max-failure-rate", "1", code=1)
    assert sql('SELECT * FROM "x` y"') == [
        (key, "succeeded", 1, None, None, None, odd, "[1]", 1.5) for key in ("007", odd.replace('"', ""))
    ]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("input.query=delete from tickets returning *", "may only read"),
        ("input.query=with a as (select 1) delete from tickets returning *", "readonly"),
        ("input.query=select 1; delete from tickets", "one statement"),
        ("input.query=select id, id from tickets", "two columns called 'id'"),
        ("input.query=null", "input.query or input.table"),
        ("input.table=tickets", "both `query` and `table`"),
        ("input.path=gone.db", "no input file"),
        ("input.key=null", "needs input.key"),
        ("results.table=null", "results.table"),
        ("results.explode=label", "cannot go with results.table"),
        ("results.to=out.csv", "is no database"),
        ("results.table=narrow", "no column 'size'"),
        ("results.table=keyless", "no column 'id'"),
        ("results.table=a_view", "is a view"),
    ],
)
def test_a_mistake_is_found_before_any_call(project, sql, setting, said):
    sql("CREATE TABLE narrow (id, label)")
    sql("CREATE TABLE keyless (label, size)")
    sql("CREATE VIEW a_view AS SELECT * FROM tickets")
    write_job(project, FIELDS)
    assert said in project.cli("run", "job.yaml", "--set", setting, code=2).stderr
    assert not project.ran() and sql("SELECT count(*) FROM tickets") == [(3,)]


def test_a_mistyped_table_and_a_database_as_output_get_the_next_step(project, sql):
    write_job(project, input={"table": "tikets"})
    assert "Did you mean 'tickets'?" in project.cli("run", "job.yaml", code=2).stderr
    assert "set results.to and results.table" in project.cli("run", "job.yaml", "-o", "a.db", code=2).stderr


def test_a_new_table_has_real_types_and_is_found_in_any_letter_case(project, sql):
    project.code("def task(row): return {'long': len(row['text']) > 1, 'half': row['id'] / 2}")
    write_job(project)
    project.run()
    types = dict(sql("SELECT name, type FROM pragma_table_info('labels')"))
    assert (types["id"], types["long"], types["half"]) == ("INTEGER", "BOOLEAN", "REAL")
    project.code("def task(row): return {'new': 'yes'}")
    project.run("--redo", "--set", "results.table=LABELS")
    assert sql("SELECT new FROM labels") == [("yes",)] * 3


def test_trying_writes_nothing(project, sql):
    write_job(project, FIELDS)
    project.cli("try", "job.yaml")
    assert len(project.ran()) == 3 and not sql("SELECT 1 FROM sqlite_master WHERE name = 'labels'")


@pytest.mark.parametrize(
    ("declared", "keys"),
    [("TEXT", ["'a '", "' b'"]), ("BLOB", ["x'00ff'", "x'ffee0102'"]), ("", ["x'01'", "'abcd'"])],
)
def test_results_reach_the_rows_that_were_read_whatever_their_keys(project, sql, declared, keys):
    sql(f"CREATE TABLE odd (id {declared} PRIMARY KEY, text TEXT, label TEXT, size INT)")
    sql(f"INSERT INTO odd (id, text) VALUES ({keys[0]}, 'x'), ({keys[1]}, 'y')")
    write_job(project, FIELDS, "odd", {"table": "odd"})
    assert (written(project.run()), written(project.run())) == (2, 0)
    assert sql("SELECT text, label FROM odd ORDER BY text") == [("x", "X"), ("y", "Y")]


def test_a_query_that_changes_the_keys_cannot_write_into_its_own_table(project, sql):
    write_job(project, FIELDS, "tickets", {"query": "select id + 100 as id, text from tickets"})
    assert "none is found by its key, such as '101'" in project.run(code=2)["error"]
    assert not project.ran()


@pytest.mark.parametrize("present", [None, "ab", "Ab"])
def test_keys_that_the_table_takes_for_one_do_not_overwrite_each_other(project, sql, present):
    sql("CREATE TABLE mine (id TEXT COLLATE NOCASE PRIMARY KEY, label TEXT, size INT)")
    if present:
        sql(f"INSERT INTO mine (id) VALUES ('{present}')")
    project.input([{"id": "ab", "text": "x"}, {"id": "AB", "text": "y"}, {"id": "c", "text": "z"}])
    project.job(FIELDS, results={"to": "shop.db", "table": "mine"})
    for _ in range(2):
        assert "takes 'AB' and 'ab' for one key" in project.run(code=3)["stop_message"]
        assert sql("SELECT label FROM mine ORDER BY id") == [("X",), ("Z",)]
    project.input([{"id": "AB", "text": "y"}])
    sql("ALTER TABLE mine RENAME TO other")
    project.job(FIELDS, results={"to": "shop.db", "table": "other"})
    project.run()
    assert sql("SELECT label FROM other ORDER BY id") == [("Y",), ("Z",)]


@pytest.mark.parametrize("table", ["labels", "tickets"])
def test_an_answer_that_is_taken_back_leaves_the_table(project, sql, table):
    sql("UPDATE tickets SET text = 'bad' WHERE id = 2")
    write_job(project, FIELDS, table)
    project.run(code=1)
    project.cli("resolve", "2", "--output", '{"label": "mine", "size": 9}')
    assert sql(f"SELECT label, size FROM {table} WHERE id = 2") == [("mine", 9)]
    project.cli("resolve", "2", "--undo", code=1)
    assert sql(f"SELECT label, size FROM {table}") == [("A", 1), (None, None), ("CCC", 3)]
    assert table == "tickets" or sql("SELECT _status, _by FROM labels WHERE id = 2") == [("failed", None)]
    assert written(project.run(code=1)) == 0
