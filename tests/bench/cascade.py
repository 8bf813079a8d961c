"""A cascade on a labelled file: python tests/bench/cascade.py FILE.csv [KEY=VALUE...]

The file has the columns `text` and `category`. A loopback server stands in for the job's model, and
answers each text with its category. The other arguments go to --set. SEED shuffles the rows.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from model_server import ModelServer
from project import BATCHRUN, Project, read_csv


def main(file, *settings):
    records = read_csv(file)
    if seed := os.environ.get("SEED"):
        random.Random(seed).shuffle(records)
    labels = {record["text"]: record["category"] for record in records}
    server = ModelServer()

    def reply(call):
        # The test server would otherwise keep every request.
        server.calls.clear()
        return json.dumps({"label": labels[call.prompt]})

    server.reply = reply
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        project.input([{"id": number, "text": record["text"]} for number, record in enumerate(records)])
        task = {"prompt": "{{ text }}", "model": "m", "base_url": server.url, "cascade": {"first": "local"}}
        project.job(task | {"output": {"label": sorted(set(labels.values()))}})
        began, options = time.monotonic(), [word for setting in settings for word in ("--set", setting)]
        process = subprocess.Popen(
            [BATCHRUN, "run", "job.yaml", "--exact", "-o", "out.csv", *options], cwd=scratch
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        seconds = time.monotonic() - began
        with open(project.folder / "out.csv", encoding="utf-8-sig", newline="") as results:
            right = sum(row["label"] == labels[row["text"]] for row in csv.DictReader(results))
    rows = len(records)
    print(
        f"{Path(file).name}: {rows:,} rows, {len(set(labels.values()))} classes; "
        f"{server.prompts.total() / rows:.1%} sent to the model, {right / rows:.1%} agree; "
        f"{seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 1024:.0f} MB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
