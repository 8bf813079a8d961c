"""A checkpoint that a release has written opens, whole, in every later one."""

import shutil
from pathlib import Path

from project import read_csv


def test_format_1_goes_on_where_it_left_off(project):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1", project.folder, dirs_exist_ok=True)
    (project.folder / "state/job").mkdir(parents=True)
    shutil.move("checkpoint.db", "state/job")
    before = project.json("status", "--state", "state")
    assert "ValueError: broken" in project.cli("show", "b", "--state", "state").stdout

    project.write("ready", "")
    assert project.run("--state", "state", code=1)["batch"] == before["batch"]
    results = read_csv(project.json("retry", "--state", "state", code=1)["files"]["results"])
    assert [(row["output"], row["_error"].partition(":")[0]) for row in results] == [
        ("FINE", ""),
        ("", "ValueError"),
        ("", "InDoubt"),
        ("LATE", ""),
        ("FINE TOO", ""),
    ]
    assert (project.folder / "sent.log").read_text() == "fine too\n"
