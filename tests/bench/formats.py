"""Seconds and peak memory to read and to write each format: python tests/bench/formats.py [ROWS...]"""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BATCHRUN = str(Path(sys.executable).with_name("batchrun"))
TASK = "def task(row):\n    return {'label': 'billing', 'score': len(row['text'])}\n"


def write_inputs(count):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import xlsxwriter

    text = "Ticket {} asks why the card was charged twice, and wants the second payment back today."
    rows = [
        {
            "id": f"T-{n}",
            "name": f"Customer {n % 977}",
            "amount": n / 4,
            "items": n % 9,
            "text": text.format(n),
        }
        for n in range(count)
    ]
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)
    Path("in.csv.gz").write_bytes(gzip.compress(Path("in.csv").read_bytes()))
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("in.json").write_text(json.dumps(rows, indent=1))
    Path("in.txt").write_text("".join(row["text"] + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    with xlsxwriter.Workbook("in.xlsx") as book:
        sheet = book.add_worksheet()
        for number, cells in enumerate(table):
            sheet.write_row(number, 0, cells)
    os.mkdir("in.folder")
    for row in rows:
        Path("in.folder", row["id"]).write_text(row["text"])


def measure(label, *arguments):
    process = subprocess.Popen([BATCHRUN, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    print(
        f"{label:14} {usage.ru_utime + usage.ru_stime:6.2f} CPU s {usage.ru_maxrss / 1024:5.0f} MB",
        flush=True,
    )


def main(count):
    print(f"{count:,} rows")
    # In a child, because peak memory is inherited from the parent.
    subprocess.run([sys.executable, __file__, "--inputs", str(count)], check=True)
    Path("task.py").write_text(TASK)
    for kind in ("csv", "csv.gz", "jsonl", "json", "txt", "xlsx", "parquet", "folder"):
        measure(f"in  {kind}", "run", f"in.{kind}", "--python", "task.py:task", "--dry-run")
    measure("whole run", "run", "in.csv", "--python", "task.py:task")
    for kind in ("csv", "jsonl", "xlsx", "parquet"):
        measure(f"out {kind}", "export", "-o", f"out.{kind}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inputs"]:
        write_inputs(int(sys.argv[2]))
    else:
        for count in map(int, sys.argv[1:] or (10_000, 100_000)):
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                main(count)
