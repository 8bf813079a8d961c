"""What MySQL and MariaDB do differently from PostgreSQL, against a real server."""

import contextlib
import getpass
import json
import shutil
import socket
import subprocess

import pymysql
import pytest
from project import read_json_lines, wait_until

MYSQLD = shutil.which("mysqld")
pytestmark = [
    pytest.mark.skipif(not MYSQLD, reason="MySQL or MariaDB is not installed (apt install mariadb-server)"),
    pytest.mark.xdist_group("mysql"),
]


def is_mariadb():
    return b"MariaDB" in subprocess.check_output([MYSQLD, "--version"])


def execute(port, *statements):
    """The rows of the last."""
    with pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True) as db:
        for statement in statements:
            (cursor := db.cursor()).execute(statement)
        return list(cursor.fetchall())


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={tmp_path_factory.mktemp('db')}"]
    if is_mariadb():
        setup = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal", "--skip-test-db"]
    else:
        setup = [MYSQLD, *options, "--initialize-insecure"]
    subprocess.run(setup, check=True, capture_output=True)
    options += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=mysql.sock", "--loose-mysqlx=OFF"]
    server = subprocess.Popen([MYSQLD, *options], stderr=subprocess.DEVNULL)

    def is_up():
        with contextlib.suppress(pymysql.OperationalError):
            return execute(port, "SELECT 1")

    try:
        wait_until(is_up)
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def sql(port, project, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"mysql://root@127.0.0.1:{port}/shop")
    execute(port, "DROP DATABASE IF EXISTS shop", "CREATE DATABASE shop")
    return lambda *statements: execute(port, "USE shop", *statements)


def test_values_are_read_with_their_types(project, sql):
    sql(
        "CREATE TABLE source (id INT, ok BOOLEAN, flag BIT(1), tags JSON, opens TIME(1), small TINYINT)",
        """INSERT INTO source VALUES (1, true, 0, '{"a": [1, true]}', '09:30:00', 1),
            (2, NULL, 1, '"text"', '-30:00:01.5', 0)""",
    )
    project.code("def task(row): return 1")
    project.job(input={"path": "${DATABASE_URL}", "table": "source"})
    read = [line["input"] for line in read_json_lines(project.run()["files"]["results"])]
    first = {"id": 1, "ok": True, "flag": False, "tags": {"a": [1, True]}, "opens": "09:30:00", "small": 1}
    second = {"id": 2, "ok": None, "flag": True, "tags": "text", "opens": "-30:00:01.500000", "small": 0}
    if is_mariadb():  # Its JSON is another name for text.
        first["tags"], second["tags"] = '{"a": [1, true]}', '"text"'
    # As JSON, because in Python 1 == True.
    assert json.dumps(read) == json.dumps([first, second])
    sql("DELETE FROM source")
    assert project.run()["counts"]["total"] == 0


@pytest.mark.parametrize("table", ["made", "source"])
def test_results_are_written_once(project, sql, table):
    sql(
        "CREATE TABLE source (id BINARY(16) PRIMARY KEY, text TEXT, ok BIT(1), tags JSON)",
        "INSERT INTO source (id, text) VALUES (unhex(repeat('f0', 16)), 'a'), (unhex(repeat('0a', 16)), 'b')",
    )
    project.code("def task(row): return {'ok': True, 'tags': {'long': [0.1, 2], 'b': row['text']}}")
    source = {"path": "${DATABASE_URL}", "query": "select id, text from source"}
    project.job(input=source, results={"to": "${DATABASE_URL}", "table": table})
    assert [project.run()["table"]["written"] for _ in range(2)] == [2, 0]
    assert sql(f"SELECT ok + 0, json_value(tags, '$.b') FROM {table} ORDER BY 2") == [(1, "a"), (1, "b")]
