"""From a query into a table in a real PostgreSQL, against the same job on CSV: databases.py [ROWS]

It also checks that kills and a crash of the database leave the table exactly right.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from postgres import Postgres
from project import BATCHRUN, wait_until

ROUNDS = int(os.environ.get("ROUNDS", 3))
TASK = """
import os

calls = os.open("calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def task(row):
    os.write(calls, b".")
    return {"label": row["text"][:12].upper(), "size": len(row["text"])}
"""
RIGHT = """SELECT count(*) FROM tickets JOIN labels USING (id)
    WHERE labels.label = upper(left(text, 12)) AND labels.size = length(text) AND _status = 'succeeded'"""
QUERY = {"path": "${DATABASE_URL}", "query": "select id, text from tickets"}
JOBS = {
    "CSV": ({"path": "in.csv"}, {"to": "out.csv"}),
    "into a new table": (QUERY, {"to": "${DATABASE_URL}", "table": "labels"}),
    "into the input's table": (QUERY, {"to": "${DATABASE_URL}", "table": "tickets"}),
}


def reset(sql, count, name):
    shutil.rmtree("batches", ignore_errors=True)
    Path("calls").write_text("")
    sql(
        f"""DROP TABLE IF EXISTS tickets, labels;
        CREATE TABLE tickets (id int PRIMARY KEY, text text, label text, size int);
        INSERT INTO tickets SELECT n, n || repeat(' asks why the card was charged twice.', 6)
        FROM generate_series(1, {count}) n"""
    )
    source, results = JOBS[name]
    task = {"python": "tasks.py:task", "output": {"label": "string", "size": "integer"}}
    Path("job.yaml").write_text(
        json.dumps({"input": source | {"key": "id"}, "task": task, "results": results})
    )


def start():
    return subprocess.Popen(
        [BATCHRUN, "run", "job.yaml"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def measure():
    began = time.monotonic()
    _, status, usage = os.wait4(start().pid, 0)
    assert status == 0
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    return round(seconds, 1), round(cpu, 1), usage.ru_maxrss // 1024


def calls():
    return os.path.getsize("calls")


def times(sql, count):
    with open("in.csv", "w") as file:
        file.write("id,text\n")
        file.writelines(
            f"{n},{n}{' asks why the card was charged twice.' * 6}\n" for n in range(1, count + 1)
        )
    found = {name: [] for name in JOBS}
    for _ in range(ROUNDS):
        for name in JOBS:
            reset(sql, count, name)
            found[name].append(measure())
    for name, runs in found.items():
        print(f"{count:,} rows, {name}: (s, CPU s, MB)", sorted(runs), flush=True)


def trouble(sql, count):
    reset(sql, count, "into a new table")
    for share in (0.2, 0.4, 0.6):
        run = start()
        wait_until(lambda share=share: calls() > share * count, 300)
        run.kill()
        assert run.wait() == -9
    run = start()
    wait_until(lambda: calls() > 0.75 * count, 300)
    sql.crash()
    time.sleep(2)
    sql.start()
    assert run.wait() == 0
    assert sql(RIGHT) == sql("SELECT count(*) FROM labels") == [(count,)]
    print(f"Three kills and a crash: every row is right, after {calls():,} calls")
    sql("CREATE TABLE before AS SELECT id, xmin::text AS version FROM labels")
    sql(f"UPDATE tickets SET text = 'Edited: ' || text WHERE id % {count // 10} = 0")
    earlier, taken = calls(), measure()
    ((writes,),) = sql(
        "SELECT count(*) FROM labels JOIN before USING (id) WHERE labels.xmin::text != version"
    )
    assert sql(RIGHT) == [(count,)]
    print(f"The next night: {calls() - earlier} calls, {writes} writes, (s, CPU s, MB) {taken}")


def main(count):
    sql = Postgres(is_durable=True)
    os.environ["DATABASE_URL"] = sql.url()
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Path("tasks.py").write_text(TASK)
            times(sql, count)
            trouble(sql, count)
    finally:
        sql.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
