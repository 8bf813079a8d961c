"""A password in a job file is neither printed nor stored, whatever it looks like."""

import shutil

import pytest
from project import rows


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("command: mysql -phunter2 x: y", "line 2, column 29: mapping values are not allowed here"),
        ("{command: hunter2, command: hunter2}", "line 2, column 22: found duplicate key"),
        ("command: 'mysql -phunter2\n\n", "line 4, column 1, in the part that starts at line 2"),
        ("command: [mysql, hunter2}", "expected ',' or ']', but got '}'"),
        ("command: *hunter2", "line 2, column 12: found undefined alias"),
        ("command: !hunter2", "line 2, column 12"),
        ("command: !!int hunter2", "cannot be read as the type"),
        ("command: !!bool hunter2", "cannot be read as the type"),
        ("command: hunter2\x01", "line 2, column 19"),
        ("command: [&a hunter2, &a hunter2]\n  x: y: z", "line 3, column 7"),
    ],
)
def test_a_yaml_error_gives_the_place_but_not_the_text(project, line, said):
    project.write("job.yaml", f"task:\n  {line}")
    done = project.cli("run", "job.yaml", "--json", code=2)
    assert said in done.stderr and "hunter2" not in done.stderr + done.stdout


def test_a_job_files_commands_are_not_stored_and_resume_reads_them_again(project):
    project.input(rows(5))
    steps = [{"name": "a", "command": "sh -c 'echo ok' -phunter2"}]
    project.job({"steps": steps}, fallback=[{"command": ["echo", "-ume:hunter2"]}])
    project.run("--limit", "1")
    assert project.json("resume", "--limit", "1")["counts"]["succeeded"] == 2
    shutil.move("job.yaml", "moved.yaml")
    assert "name the job file if it has moved" in project.cli("resume", code=2).stderr
    shutil.move("moved.yaml", "job.yaml")
    assert project.json("resume")["counts"]["succeeded"] == 5
    files = [path for path in (project.folder / "batches").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_a_file_that_a_command_names_is_still_not_overwritten(project):
    project.input(rows(1))
    project.write("terms.csv", "kept")
    project.job({"command": "cat terms.csv"})
    project.run()
    assert "the job's task uses" in project.cli("export", "-o", "terms.csv", code=2).stderr
