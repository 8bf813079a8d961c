"""Coding agents: a folder for each row, its patch, and a command as the check."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from project import QUICK, is_alive, nonzero, read_csv, read_json_lines, rows
from protocols import use

import batchrun
from batchrun.errors import UsageError


def git(*words, cwd="."):
    return subprocess.run(
        ["git", *map(str, words)], cwd=cwd, check=True, capture_output=True, text=True
    ).stdout


def commit():
    git("add", "--all")
    git("-c", "user.name=Test", "-c", "user.email=test@localhost", "commit", "-m", "Change")


def all_of(repository):
    """Every file of the checkout and of its .git."""
    files = (path for path in repository.rglob("*") if path.is_file() and "batches" not in path.parts)
    return {path: path.read_bytes() for path in files}


def changes(batch):
    """By key, the lines that each row's patch adds."""
    batch.export(out := batch.files["summary"].with_name("out.jsonl"))
    patches = {line["key"]: line["patch"] for line in read_json_lines(out)}
    assert set(batch.files["patches"].rglob("*.patch")) == set(map(Path, filter(None, patches.values())))
    return {key: path and added(Path(path).read_text()) for key, path in patches.items()}


def added(patch):
    return [line[1:] for line in patch.splitlines() if line.startswith("+") and not line.startswith("+++")]


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def sh(script):
    return ["sh", "-c", script]


@pytest.fixture
def repo(project, monkeypatch):
    """The project's folder is `repo`, so that what counts executions lies outside the repository."""
    outside = project.folder
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("OUT", str(outside))
    project.folder = outside / "repo"
    for name in "abc":
        project.write(f"{name}.txt", f"{name}\n")
    monkeypatch.chdir(project.folder)
    git("init")
    commit()
    return project.folder


def run(task, data, **settings):
    job = {"name": "job", "task": {"workspace": "git", **task}, "retry": QUICK}
    return batchrun.run(job, data, key="id", **settings)


AGENT = """#!/bin/sh
name=$(basename "$1" .py)
echo "$name $PWD" >> "$OUT/calls"
first() { mkdir "$OUT/$1" 2>/dev/null; }
case "$BATCHRUN_LAST_ERROR" in
  *"$name is not mended"*) echo "mended = True" >> "$1"
    first limited && { echo "Usage limit reached"; exit 1; }; exit 0;;
esac
echo "typed = True" >> "$1"
case $name in
  m03) first hung && { setsid sleep 600 & echo $! >> "$OUT/pids"; wait; };;
  m05) sleep 600 > /dev/null & echo $! >> "$OUT/pids";;
  m07) exit;;
  m09) git checkout -qb mine && git commit -qam Mine && echo x >> "$1" && git stash -q && git config a.b c;;
  m20) [ -e "$OUT/calls before" ] || { sleep 600 & echo $! >> "$OUT/pids"; touch "$OUT/kill"; wait; };;
esac
echo "mended = True" >> "$1"
echo "did $name"
"""
TESTS = """#!/bin/sh
cd "$(dirname "$0")" && mkdir -p .cache && touch .cache/seen
grep -q mended "$1" || { echo "$(basename "$1" .py) is not mended"; seq 1000; exit 1; }
"""


def test_forty_modules_get_one_right_patch_each_through_a_hang_a_failure_a_limit_and_a_kill(project, repo):
    names = [f"m{number:02}" for number in range(40)]
    for name in names:
        project.write(f"src/{name}.py", f"name = {name!r}\n")
    project.write("tests.sh", TESTS).chmod(0o755)
    commit()
    project.write("agent.sh", AGENT).chmod(0o755)
    project.write("a.txt", "not committed\n")
    task = {
        "workspace": "git",
        "command": "./agent.sh {{ path }}",
        "check": "./tests.sh {{ path }}",
        "timeout": 3,
    }
    settings = {"limits": {"concurrency": 4}, "retry": {"wait": 0, "attempts": 100}}
    settings["errors"] = [{"when": "CommandFailed", "matches": "usage limit", "then": "pause", "wait": 0.1}]
    project.write("job.yaml", json.dumps({"input": {"path": "src"}, "task": task, **settings}))
    before, out = all_of(repo), repo.parent

    project.kill_when(lambda: (out / "kill").exists() and (out / "calls").read_text().count("m03 ") > 1)
    batchrun.load("job").export(out / "so far.csv")
    finished = [row["name"] for row in read_csv(out / "so far.csv") if row["_patch"]]
    (out / "calls").rename(out / "calls before")
    summary = batchrun.run("job.yaml").summary

    assert summary["state"] == "complete" and not summary["counts"]["failed"]
    again = [line.split() for line in (out / "calls").read_text().splitlines()]
    assert len(finished) > 10 and not {f"{name}.py" for name, _ in again} & set(finished)
    calls = {
        *map(tuple, again),
        *(tuple(line.split()) for line in (out / "calls before").read_text().splitlines()),
    }
    assert sorted(name for name, _ in calls) == names and len({folder for _, folder in calls}) == 40
    assert all_of(repo) == before and not (repo / "batches/job/workspaces").exists()
    assert not any(map(is_alive, (out / "pids").read_text().split()))
    results = read_csv(summary["files"]["results"])
    assert [added(Path(row["_patch"]).read_text()) for row in results] == [
        ["typed = True", "mended = True"]
    ] * 40
    assert results[7]["_status"] == "retried" and (out / "limited").exists()
    git("apply", *Path(summary["files"]["patches"]).iterdir())
    assert git("diff", "--name-only").split() == ["a.txt", *(f"src/{name}.py" for name in names)]


def test_a_patch_has_every_kind_of_change_and_keys_make_safe_distinct_names(repo):
    script = """[ {{ work }} = no ] && exit
        git mv a.txt moved.txt; git commit -qm Move; rm b.txt; chmod +x c.txt; printf '\\0\\377' > 'é x.bin'
        rm -rf .git"""
    keys = ["../x", "X", "x", "a/b", "a_b", "-" * 300, "é", "."]
    batch = run(
        {"command": sh(script)}, [{"id": "idle", "work": "no"}, *({"id": key, "work": "yes"} for key in keys)]
    )
    assert nonzero(batch.counts) == {"succeeded": 9} and changes(batch)["idle"] is None
    patches = list(batch.files["patches"].iterdir())
    assert len({path.name.casefold() for path in patches}) == len(keys)
    git("apply", patches[0])
    assert {path.name for path in repo.glob("*.*")} == {".git", "moved.txt", "c.txt", "é x.bin"}
    assert (repo / "é x.bin").read_bytes() == b"\0\xff" and os.access(repo / "c.txt", os.X_OK)


def test_a_new_commit_runs_only_the_rows_whose_files_it_has_changed(project, repo):
    task = {"command": sh('echo {{ id }} >> "$OUT/calls"; [ {{ id }} = read ] || echo new >> {{ file }}')}
    files = {"merged": "a.txt", "conflict": "b.txt", "alone": "c.txt", "read": "./b.txt"}
    data = [{"id": key, "file": file} for key, file in files.items()]
    calls = repo.parent / "calls"

    def runs(**settings):
        calls.write_text("")
        batch = run(task, data, **settings)
        return batch, sorted(calls.read_text().split())

    first, _ = runs()
    git("apply", first.files["patches"] / "merged.patch")
    project.write("b.txt", "rewritten\n")
    batch, ran = runs()
    assert not ran and "without your uncommitted changes to a.txt, b.txt" in batch.notes[0]
    commit()
    batch, ran = runs(keep=True)
    assert not ran and "changed the files of 2 finished rows" in batch.notes[0]
    data.append({"id": "new", "file": "d.txt"})
    batch, ran = runs()
    assert ran == ["conflict", "new", "read"] and batch.summary["reused"] == 2
    assert nonzero(batch.counts) == {"succeeded": 5}
    assert changes(batch) == {**{key: ["new"] for key in (*files, "new")}, "read": None}
    git("apply", *batch.files["patches"].glob("*.patch"))
    assert (repo / "a.txt").read_text() == "a\nnew\n"
    commit()
    data.pop(3)
    assert runs()[1] == []
    project.write("a.txt", "edited after the merge\n")
    commit()
    assert runs()[1] == []
    project.write(f"{first.files['patches']}/mine.txt", "a note")
    project.write("batches/job/workspaces/left/file", "by a killed run").parent.chmod(0o500)
    project.cli("prune", "--keep", 1)
    assert [path.name for path in first.files["patches"].iterdir()] == ["mine.txt"]
    assert not (repo / "batches/job/workspaces").exists()


def test_applying_the_patches_of_a_folders_rows_does_not_run_them_again(project, repo):
    project.write("é.txt", "e\n")
    commit()
    script = """echo {{ name }} >> "$OUT/calls"
        case {{ stem }} in a) echo new >> a.txt; echo new >> b.txt;;
        c) mv c.txt d.txt;; é) echo new >> é.txt;; esac"""
    calls = repo.parent / "calls"

    def runs(**settings):
        calls.write_text("")
        job = {"name": "job", "task": {"workspace": "git", "command": sh(script)}}
        return batchrun.run(job, "*.txt", state="../state", **settings), sorted(calls.read_text().split())

    first, _ = runs()
    git("apply", *first.files["patches"].iterdir())
    batch, ran = runs()
    assert not ran and batch.id == first.id
    commit()
    batch = batchrun.resume(batch, keep=True)
    named = {row["name"]: row["_patch"] for row in read_csv(batch.files["results"])}
    assert named["a.txt"] == str(batch.files["patches"] / "committed/a.txt.patch")
    assert runs()[1] == ["b.txt", "d.txt"]  # One was changed by another row, and one is new.
    assert runs()[1] == []
    project.write("a.txt", "rewritten\n")
    assert runs()[1] == ["a.txt"]
    batch, _ = runs(redo=True)
    assert read_csv(batch.files["results"])[-1]["size"] == str(len("e\nnew\n"))


def test_a_file_that_is_not_committed_fails_its_row_until_it_is(project, repo):
    project.write("new.txt", "new\n")
    job = {"name": "job", "task": {"workspace": "git", "command": sh("echo more >> {{ path }}")}}
    batch = batchrun.run(job, "*.txt", state="../state")
    (failed,) = read_csv(batch.files["failures"])
    assert failed["name"] == "new.txt" and "is not committed" in failed["_error"]
    commit()
    assert batchrun.retry(batch).counts["failed"] == 0


def test_a_patch_that_no_longer_applies_is_made_again_though_its_row_names_no_file(project, repo):
    task = {"command": sh("echo new >> a.txt")}
    run(task, rows(1))
    project.write("a.txt", "rewritten\n")
    commit()
    git("apply", run(task, rows(1)).files["patches"] / "0.patch")
    assert (repo / "a.txt").read_text() == "rewritten\nnew\n"


def test_steps_share_a_workspace_and_a_later_run_goes_on_from_the_last_of_them(repo):
    def second(row, ctx):
        ctx.step("inner", append, str(ctx.workspace / "a.txt"), "inner")
        append(ctx.workspace / "a.txt", "second")
        if not (repo.parent / "go").exists():
            raise batchrun.FatalError("not yet")

    steps = [
        {"name": "first", "command": sh('echo first >> a.txt; echo >> "$OUT/calls"')},
        {"name": "broken", "command": sh("echo broken >> a.txt; exit 1"), "optional": True},
        {"name": "second", "python": second},
    ]
    assert run({"steps": steps}, rows(1)).state == "stopped"
    (repo.parent / "go").touch()
    assert changes(run({"steps": steps}, rows(1))) == {"0": ["first", "inner", "second"]}
    assert (repo.parent / "calls").read_text() == "\n"


def test_an_approved_step_finds_the_files_of_the_steps_before_it(project, repo):
    steps = [
        {"name": "edit", "command": sh('echo new >> a.txt; echo edit >> "$OUT/calls"')},
        {"name": "send", "command": sh('cat a.txt >> "$OUT/calls"'), "idempotent": False, "approve": True},
    ]
    assert run({"steps": steps}, rows(1)).counts["failed"] == 1
    project.cli("approve", "0")
    assert changes(run({"steps": steps}, rows(1))) == {"0": ["new"]}
    assert (repo.parent / "calls").read_text().split() == ["edit", "a", "new"]


def test_a_metered_agent_that_is_cut_off_starts_clean_and_replays_its_calls(repo, server):
    def agent(row, ctx):
        line = ctx.ask(f"Work in {ctx.workspace}, after {ctx.error}")
        append(ctx.workspace / "a.txt", line)
        if ctx.error and not (repo.parent / "go").exists():
            raise batchrun.FatalError("not yet")

    asked = []
    server.reply = lambda call: asked.append(call.prompt) or ("mended" if "check" in call.prompt else "typed")
    task = {"python": agent, "model": "m", "base_url": server.url, "check": "grep mended a.txt"}
    assert run(task, rows(1), keep=True).state == "stopped"
    (repo.parent / "go").touch()
    assert changes(run(task, rows(1), keep=True)) == {"0": ["typed", "mended"]}
    # The first answer was rejected, and so is asked for again.
    assert asked[2:] == asked[:1]


def test_an_agents_tools_work_in_the_workspace_and_its_model_hears_of_a_failed_check(repo, server):
    def write(line: str, ctx):
        append(ctx.workspace / "a.txt", line)

    def reply(call):
        wanted = 2 if "not mended" in json.dumps(call.body) else 1
        return use("write", line=["typed", "mended"][wanted - 1]) if len(call.results) < wanted else "Done."

    server.reply = reply
    task = {"prompt": "{{ text }}", "model": "m", "base_url": server.url}
    task["tools"] = [{"python": write, "idempotent": True}]
    task["check"] = sh("echo x > b.txt; grep mended a.txt || { echo not mended; exit 1; }")
    assert changes(run(task, rows(1))) == {"0": ["typed", "mended"]}


def test_a_failed_row_has_no_patch_and_a_fallback_starts_clean(project, repo):
    task = {"command": sh("echo bad >> a.txt"), "check": sh("echo formatted >> b.txt; ! grep bad a.txt")}
    batch = run(task, rows(1))
    assert changes(batch) == {"0": None} and batch.counts["failed"] == 1
    assert added(project.json("show", "0")["patch"]) == ["bad"] * 3
    assert changes(batchrun.resolve("0", batch, done=True)) == {"0": None}
    assert changes(run(task, rows(1, 1), fallback=[{"value": "none"}])) == {"1": None}
    batch = run(task, rows(1, 2), fallback=[{"command": sh("echo '<b>good' >> a.txt")}])
    assert changes(batch) == {"2": ["<b>good"]}
    project.cli("report", "-o", repo.parent / "report.html")
    assert "+&lt;b&gt;good" in (repo.parent / "report.html").read_text()


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_function_that_times_out_loses_its_programs_and_its_half_done_work(project, repo, executor):
    project.code("""
        import subprocess

        def task(row, ctx):
            with open(ctx.workspace / "a.txt", "a") as file:
                file.write(f"after {ctx.error and ctx.error.type}\\n")
            if ctx.attempt == 1:
                subprocess.run(["sleep", "600"])
    """)
    batch = run(
        {"python": "tasks.py:task", "timeout": 0.5}, rows(1), executor=executor, retry={"attempts": 20}
    )
    assert changes(batch) == {"0": ["after Timeout"]}


def test_a_job_in_a_subfolder_runs_there_with_its_scripts_as_they_are_on_disk(project, repo, monkeypatch):
    project.write("jobs/agent.sh", "echo committed")
    commit()
    project.write("jobs/agent.sh", '. ./helper.sh; echo "$word" >> "$1"; git commit -qam Mine')
    project.write("jobs/helper.sh", "word=edited")
    task = {"workspace": "git", "command": sh("sh agent.sh {{ path }}")}
    project.write("jobs/job.yaml", json.dumps({"input": {"path": "../a.tx?"}, "task": task}))
    before = all_of(repo)
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))
    assert "+edited" in project.cli("try", "jobs/job.yaml").stdout
    assert not (repo / "batches").exists()
    assert changes(batchrun.run("jobs/job.yaml")) == {"a.txt": ["edited"]}
    assert all_of(repo) == before


def test_an_empty_workspace_keeps_what_is_written_and_finds_the_jobs_script_and_file(project, repo):
    project.write(
        "agent.sh", 'ls -A; git commit --allow-empty -m No 2>/dev/null; mkdir out; cp "$1" out/copy'
    )
    task = {
        "workspace": "empty",
        "command": "sh agent.sh {{ path }}",
        "check": sh("touch cache; ls out/copy"),
    }
    before = all_of(repo)
    batchrun.run({"name": "job", "task": task}, "[ab].txt")
    shutil.rmtree((repo / "batches/job/latest").resolve())
    results = read_csv(batchrun.run({"name": "job", "task": task}, "?.txt").files["results"])
    assert [(row["output"], row["_attempts"]) for row in results] == [("", "1")] * 3
    for row in results:
        folder = Path(row["_files"])
        assert os.listdir(folder) == ["out"] and (folder / "out/copy").read_text() == row["text"]
    (folder / "mine").touch()
    (Path(results[0]["_files"]) / "mine").touch()
    batchrun.retry("job", key="a.txt")
    assert [path.parent for path in folder.parent.glob("*/mine")] == [folder]
    assert all_of(repo) == before


def test_a_command_checks_any_task_and_is_part_of_its_fingerprint(project):
    project.write("check.sh", 'read -r output; echo "not $output"; [ "$output" = "$1" ]')
    task = {"command": "echo row 1", "check": "sh check.sh {{ text }}"}
    results = read_csv(
        batchrun.run({"name": "job", "task": task}, rows(2)).files["results"].with_name("failures.csv")
    )
    assert [(row["id"], row["_error"], row["_attempts"]) for row in results] == [
        ("0", "check: exit 1: not row 1", "1")
    ]
    project.write("check.sh", "true")
    with pytest.raises(UsageError, match=r"task\.check \(check\.sh\)"):
        batchrun.run({"name": "job", "task": task}, rows(2))


def test_a_retried_command_is_told_the_last_error_without_its_secrets(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    monkeypatch.setenv("BATCHRUN_LAST_ERROR", "of an outer run")
    script = 'printenv BATCHRUN_LAST_ERROR || { printf "no\\0 $MY_TOKEN" >&2; exit 75; }'
    batch = batchrun.run({"task": {"command": sh(script)}}, rows(1), retry=QUICK)
    (result,) = read_json_lines(batch.files["results"])
    assert result["output"] == "Transient: exit 75: no [redacted]" and "patch" not in result


@pytest.mark.parametrize(
    "task, settings, message",
    [
        ({"command": "true", "workspace": "gti"}, {}, "Did you mean 'git'"),
        ({"command": "true", "idempotent": False}, {}, "must be safe to repeat"),
        ({"command": "true", "check": "no-such-tests run:unit"}, {}, "no executable 'no-such-tests'"),
        ({"command": "true", "check": "test {{ txet }}"}, {}, "txet"),
        ({"python": "os.path:isabs"}, {"executor": "ray"}, "Ray's nodes cannot reach"),
    ],
)
def test_a_mistake_is_refused_before_any_row(repo, task, settings, message):
    with pytest.raises(UsageError, match=message):
        run(task, rows(1), **settings)


def test_git_needs_a_repository_with_a_commit(project, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.folder.parent))
    with pytest.raises(UsageError, match="to be in a repository"):
        run({"command": "true"}, rows(1))
    git("init")
    with pytest.raises(UsageError, match="no commit yet"):
        run({"command": "true"}, rows(1))


def test_the_example_runs_with_a_stand_in_for_its_agent(project, repo, monkeypatch):
    shutil.copy(Path(__file__).parents[2] / "jobs/docstrings.yaml", repo)
    project.write("module.py", "x = 1\n")
    commit()
    agent = """#!/bin/sh\ncase "$4" in *D100*) printf '\"\"\"One.\"\"\"\\nx = 1\\n' > module.py;; esac"""
    project.write("../bin/claude", agent).chmod(0o755)
    monkeypatch.setenv("PATH", f"{repo.parent}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
    batch = batchrun.run("docstrings.yaml")
    assert nonzero(batch.counts) == {"retried": 1} and changes(batch) == {"module.py": ['"""One."""']}


def test_a_patch_stays_with_a_persons_answer_through_a_redo_a_new_column_and_prune(project, repo):
    task = {"command": sh("echo {{ id }} >> a.txt; echo ok")}
    batchrun.resolve("0", run(task, rows(2)), done=True)
    task = {"command": sh("echo {{ id }} again >> a.txt; echo ok")}
    assert changes(run(task, rows(2), redo=True)) == {"0": ["0"], "1": ["1 again"]}
    project.cli("prune", "--keep", "1")
    later = run(task, [row | {"note": "new"} for row in rows(2)])
    assert changes(later) == {"0": ["0"], "1": ["1 again"]}
    assert changes(batchrun.resolve("0", later, undo=True))["0"] is None
    assert changes(batchrun.resume(later))["0"] == ["0 again"]
