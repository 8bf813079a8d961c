"""What a task sees of an input file."""

from project import read_json_lines

import batchrun


def echo(row):
    return dict(row)


def rows_seen(path, **settings):
    """What the task is given for each row, or why the row failed."""
    batchrun.run(echo, path, input=settings).export("out.jsonl")
    return [line["output"] or line["error"]["message"] for line in read_json_lines("out.jsonl")]
