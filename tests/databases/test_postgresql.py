"""Rows from a real PostgreSQL, and results into it."""

import datetime
import os
import uuid
from decimal import Decimal

import pytest
from postgres import PASSWORD, PG_CTL, Postgres
from project import wait_until

pytestmark = [
    pytest.mark.skipif(not PG_CTL, reason="PostgreSQL is not installed (apt install postgresql)"),
    pytest.mark.xdist_group("postgresql"),
]


@pytest.fixture(scope="module")
def postgres():
    made = Postgres()
    yield made
    made.close()


@pytest.fixture
def sql(postgres, project, monkeypatch):
    project.preload = ("batchrun.databases.alchemy", "sqlalchemy.dialects.postgresql", "psycopg")
    monkeypatch.setenv("DATABASE_URL", postgres.url())
    postgres(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE tickets AS SELECT id, 'row ' || id AS text FROM generate_series(1, 300) id"""
    )
    return postgres


def write_job(project, task=None, table="labels", input=None, **settings):
    source = {
        "path": "${DATABASE_URL}",
        **(input or {"query": "select * from tickets where text like 'row%'"}),
    }
    project.job(task, input=source, results={"to": "${DATABASE_URL}", "table": table}, **settings)


def test_a_kill_and_a_restart_lose_and_double_nothing(project, sql):
    project.code(
        """
        def task(row):
            if row["id"] > 100:
                hold("go" if row["id"] <= 200 else "end")
            ran(row["id"])
            return {"label": row["text"].upper(), "score": 0.5, "ok": True, "tags": {"b": 1, "a": [2]}}
        """
    )
    write_job(project)
    run = project.start()
    wait_until(lambda: sql("SELECT to_regclass('labels')")[0][0] and len(sql("TABLE labels")) == 100)
    sql.crash()
    project.write("go", "")
    wait_until(lambda: project.json("status")["counts"]["succeeded"] == 200)
    run.kill()
    run.wait()
    sql.start()
    project.write("end", "")
    assert project.run()["table"]["written"] == 200
    assert sql(
        """SELECT count(*) FROM tickets JOIN labels USING (id)
        WHERE label = upper(text) AND score * 2 = 1 AND ok AND tags->>'b' = '1' AND _status = 'succeeded'"""
    ) == [(300,)]
    sql("CREATE TABLE before AS SELECT id, xmin::text AS version FROM labels")
    sql("UPDATE tickets SET text = 'row changed' WHERE id <= 10")
    project.run()
    assert project.ran().total() == 310
    assert sql("SELECT count(*) FROM labels JOIN before USING (id) WHERE labels.xmin::text != version") == [
        (10,)
    ]
    state = [path.read_bytes() for path in (project.folder / "batches").rglob("*") if path.is_file()]
    assert state and not any(b"s3same" in content for content in state)


def test_an_outage_at_the_end_is_reported_and_made_good(project, sql):
    project.code("def task(row): ran(row['id']); hold(); return 1 if row['id'] == 1 else 1.5")
    write_job(project, breaker={"give_up": 0})
    run = project.start()
    wait_until(project.ran)
    sql.crash()
    project.write("go", "")
    said = "".join(run.communicate())
    sql.start()
    assert run.returncode == 3 and "lacks results" in said and "s3same" not in said
    project.cli("resume")
    assert sql("SELECT count(*), sum(output) FROM labels") == [(300, 449.5)] and project.ran().total() == 300


def test_an_existing_table_keeps_its_types_and_its_other_columns(project, sql):
    sql(
        """CREATE TYPE team AS ENUM ('a', 'b');
        CREATE TABLE "Odd %s" (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), at timestamptz DEFAULT now(),
            ip inet DEFAULT '127.0.0.1',
            team team, due date, price numeric(4, 2), tags text[], "5%" varchar(3));
        INSERT INTO "Odd %s" DEFAULT VALUES"""
    )
    project.code(
        """
        def task(row):
            ran(row["id"])
            return {"team": "b", "due": "2030-01-02", "price": 1.234, "tags": ["x", "y,"], "5%": "a\\0"}
        """
    )
    write_job(project, None, "public.Odd %s", {"table": "Odd %s"})
    assert project.run()["table"]["written"] == 1
    assert project.run(env={**os.environ, "PGTZ": "Asia/Tokyo"})["table"]["written"] == 0
    ((key, *cells),) = sql('SELECT id, team, due, price, tags, "5%" FROM "Odd %s"')
    assert cells == ["b", datetime.date(2030, 1, 2), Decimal("1.23"), ["x", "y,"], "a\ufffd"]
    assert {uuid.UUID(name): count for name, count in project.ran().items()} == {key: 1}


def test_what_cannot_be_done_is_found_before_any_call(project, sql):
    sql(
        f"""CREATE TABLE labels (id int, output text); CREATE SEQUENCE counter;
        CREATE USER reader PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA public TO reader; GRANT SELECT, UPDATE ON tickets, labels TO reader"""
    )
    project.code("def task(row): ran(row['id'])")
    write_job(project, {"output": "string"})
    for setting, said in {
        "input.query=select nextval('counter') as id": "read-only transaction",
        "input.query=select 1; commit; delete from tickets": "multiple commands",
        "results.to=${READER}": "permission denied for table labels",
        "input.path=${WRONG}": "password authentication failed",
    }.items():
        urls = {"READER": sql.url("reader"), "WRONG": sql.url().replace("open", "shut")}
        shown = project.cli("run", "job.yaml", "--set", setting, code=2, env=os.environ | urls).stderr
        assert said in shown and "s3same" not in shown
    mistyped = ("--set", "input.query=null", "--set", "input.table=Tickets")
    assert (
        "Did you mean 'tickets'?" in project.cli("run", "job.yaml", *mistyped, code=2, env=os.environ).stderr
    )
    assert not project.ran() and sql("SELECT count(*) FROM tickets") == [(300,)]


def test_results_reach_rows_with_binary_keys(project, sql):
    sql("CREATE TABLE odd AS SELECT uuid_send(gen_random_uuid()) AS id, 'x' AS text, NULL::text AS label")
    project.code("def task(row): return {'label': 'X'}")
    write_job(project, table="odd", input={"table": "odd"})
    assert project.run()["table"]["written"] == 1 and sql("SELECT label FROM odd") == [("X",)]
