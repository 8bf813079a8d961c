"""Commands that reach a job one on top of another."""

from project import read_json_lines, rows

import batchrun
from batchrun import handover


def test_an_answer_that_comes_while_files_are_written_is_not_left_waiting(project, monkeypatch):
    batch = batchrun.run(lambda row: "the task's", rows(3), name="quick", key="id")
    publish, later = handover.publish, ["1"]

    def publish_and_be_overtaken(*arguments):
        publish(*arguments)
        if later:
            assert handover.BUSY_NOTE in batchrun.resolve(later.pop(), batch, output="second").notes

    monkeypatch.setattr(handover, "HANDOVER_TIME", 0)
    monkeypatch.setattr(handover, "publish", publish_and_be_overtaken)
    batchrun.resolve("0", batch, output="first")
    assert [row["output"] for row in read_json_lines(batch.files["results"])] == [
        "first",
        "second",
        "the task's",
    ]
