"""Whole-process times, interleaved, median of 3. Name words of a case to run only those: speed.py no-op"""

import csv
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
ROUNDS = int(os.environ.get("ROUNDS", 3))
TASKS = "def plain(row):\n    return row['id']\n\nasync def coroutine(row):\n    return row['id']\n"
LIBRARY = "import batchrun, pandas, tasks; batchrun.run(tasks.plain, pandas.read_csv('rows.csv')).to_pandas()"


def cases(url):
    run = [sys.executable, "-m", "batchrun", "run", "rows.csv"]
    prompt = [*run, "--prompt", "Classify: {{ text }}", "--model", "m", "--base-url", url]
    floor = [sys.executable, str(HERE / "floor.py"), "rows.csv"]
    return {
        "no-op, floor": (50_000, [*floor, "8"]),
        "no-op, async def": (50_000, [*run, "--python", "tasks.py:coroutine"]),
        "no-op, def": (50_000, [*run, "--python", "tasks.py:plain"]),
        "no-op, def, DataFrame in and out": (50_000, [sys.executable, "-c", LIBRARY]),
        "model, floor": (20_000, [*floor, "256", url]),
        "model, 256 at once": (20_000, [*prompt, "--concurrency", "256"]),
        "model, default settings": (20_000, prompt),
        "command": (5_000, [*run, "--command", "true"]),
        "small batch": (10, [*run, "--python", "tasks.py:plain"]),
    }


def measure(rows, command):
    """Seconds and peak megabytes."""
    folder = Path(tempfile.mkdtemp())
    try:
        (folder / "tasks.py").write_text(TASKS)
        with (folder / "rows.csv").open("w", newline="") as file:
            lines = ([number, f"ticket {number} " + "lorem ipsum " * 17] for number in range(rows))
            csv.writer(file).writerows([["id", "text"]])
            csv.writer(file).writerows(lines)
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            said = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed:\n{said}")
        return time.perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    finally:
        shutil.rmtree(folder)


def main(words):
    with subprocess.Popen(
        [sys.executable, HERE / "model_server.py"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
            chosen = {name: case for name, case in cases(url).items() if all(word in name for word in words)}
            rounds = [{name: measure(*case) for name, case in chosen.items()} for _ in range(ROUNDS)]
        finally:
            server.terminate()
    print(f"{'':36}{'rows':>10}{'seconds':>9}{'rows/s':>9}{'MB':>6}")
    for name, (rows, _) in chosen.items():
        seconds, memory = (statistics.median(found[name][part] for found in rounds) for part in (0, 1))
        print(f"{name:36}{rows:>10,}{seconds:>9.2f}{rows / seconds:>9,.0f}{memory:>6.0f}")


if __name__ == "__main__":
    main(sys.argv[1:])
