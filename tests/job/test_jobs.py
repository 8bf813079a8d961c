"""The job file, commands as tasks, and the command line."""

import json
from pathlib import Path

import pytest
from project import QUICK, nonzero, read_csv, read_json_lines, rows

import batchrun

PYTHON = "task: {python: 'tasks.py:task'}\n"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (PYTHON + "retyr: {}", "Unknown key 'retyr'. Did you mean 'retry'"),
        (PYTHON + "retry: {attempts: 0}", "retry.attempts is 0"),
        (PYTHON + "retry: {attempts: true}", "retry.attempts is True; it must be a whole number"),
        (PYTHON + "retry: {backoff: fixd}", "retry.backoff cannot be 'fixd'. Did you mean 'fixed'"),
        (PYTHON + "limits: {max_runtime: 0s}", "limits.max_runtime is '0s'; it must be longer than 0"),
        (PYTHON + "limits: {rpm: .inf}", "limits.rpm is inf; it must be a number above 0"),
        (PYTHON + "input: {ignore: [a, null]}", "input.ignore.1 is empty; it must be text"),
        (PYTHON + "results: {exact: yes}", "results.exact is 'yes'; it must be true or false"),
        (PYTHON + "retry: {wait: soon}", "retry.wait is 'soon'.*duration"),
        (PYTHON + "stop: {failure_rate: 25}", "0.25 for 25%"),
        (PYTHON + "errors: [{when: Timeot}]", "Did you mean 'Timeout'"),
        (PYTHON + "errors: [{when: InDoubt, attempts: 2}]", "InDoubt takes only"),
        (PYTHON + "fallback: [{value: ''}]", "fallback.0.value would always be rejected"),
        (PYTHON + "input: {key: idd}", "Did you mean 'id'"),
        (PYTHON + "input: {skip_if: not txt}", "Did you mean 'text'"),
        ("task: {python: 'tasks.py:tsak'}", "Did you mean 'task'"),
        ("task: {python: 'nope.py:task'}", "no file"),
        ("task: {python: 'tasks.py:task', command: ls}", "it has python and command"),
        ("task: {command: no-such-program}", "no executable 'no-such-program'"),
        ("task: {command: 'ls | wc'}", "no shell"),
        ("task: {command: 'echo {{ txt }}'}", "'txt', which is no column. Did you mean 'text'"),
        ("task: {prompt: hi}", "task.model is missing"),
        ("task: {prompt: hi, model: olama/m}", "Did you mean 'ollama'"),
        ("task: {prompt: hi, model: openai/m}", "OPENAI_API_KEY is not set"),
        ("task:\n  prompt: Classify: {{ text }}", "not valid YAML at line 2"),
        ("", "not a job file"),
    ],
)
def test_a_bad_job_is_named_before_any_call(project, job, message):
    project.code("def task(row):\n    ran(1)")
    project.write("job.yaml", job)
    with pytest.raises(batchrun.UsageError, match=message):
        batchrun.run("job.yaml", rows(2))
    assert not project.ran()


def test_yes_and_no_stay_text_and_set_reaches_any_key(project):
    project.input(rows(1))
    project.write("job.yaml", "task: {command: echo maybe, output: [yes, no]}")
    assert (
        project.run("in.csv", code=1)["errors"][0]["message"] == "output: 'maybe' is not one of ['yes', 'no']"
    )
    assert project.json("retry", "--set", "task.command=echo no")["counts"]["retried"] == 1
    assert "Did you mean 'rpm'" in project.cli("run", "--set", "limits.rmp=5", code=2).stderr


@pytest.mark.parametrize(
    "command",
    [
        ["printf", "%s", "{{ text }}"],
        "printf %s {{ text }}",
        ["sh", "-c", "printf %s {{ text }}"],
        ["sh", "-c", "printf %s '{{ text }}'"],
        "sh -c 'printf %s {{ text }} | cat'",
        ["sh", "-c", 'printf %s "$(printf %s "{{ text }}")"'],
    ],
    ids=str,
)
def test_a_value_reaches_a_command_as_one_piece_of_text(project, command):
    texts = ["a  b", "$(touch pwned)", "'; touch pwned; '", '"`touch pwned`"', "{{ 7*7 }}", "*"]
    batch = batchrun.run({"task": {"command": command}}, [{"text": text} for text in texts])
    assert list(batch.to_pandas()["output"]) == texts
    assert not Path("pwned").exists()


def test_a_commands_exit_code_decides(project):
    script = (
        "case {{ id }} in 0) cat;; 1) test $BATCHRUN_ATTEMPT = 2 || exit 75;; 2) echo oops >&2; "
        "exit 3;; 3) kill -9 $$;; 4) echo 0; exit 1;; esac"
    )
    batch = batchrun.run({"task": {"command": ["sh", "-c", script]}}, rows(5), retry=QUICK)
    echoed, retried, failed, killed, quiet = read_json_lines(batch.files["results"])
    assert json.loads(echoed["output"]) == rows(1)[0]
    assert (retried["status"], retried["output"]) == ("retried", "")
    assert (failed["error"], failed["attempts"]) == ({"type": "CommandFailed", "message": "exit 3: oops"}, 1)
    assert killed["error"]["type"] == "Crash"
    assert quiet["error"]["message"] == "exit 1 after printing: 0"


def test_init_writes_a_job_that_runs_and_overwrites_nothing(project):
    project.cli("init")
    assert nonzero(project.run()["counts"]) == {"succeeded": 4, "skipped": 1}
    assert "exists already" in project.cli("init", code=2).stderr


def test_stdout_holds_only_data_and_a_log_has_no_bar(project):
    project.input(rows(3))
    project.code(
        "print('loading')\ndef task(row):\n    print('noise')\n    os.system('echo child')\n    return 1"
    )
    done = project.cli("run", "in.csv", "--python", "tasks.py:task", "--json")
    assert json.loads(done.stdout)["job"] == "in"
    assert all(word in done.stderr for word in ("loading", "noise", "child", "results.csv"))
    assert "%|" not in done.stderr


def test_batches_are_named_by_id_job_or_file(project):
    project.input(rows(2))
    project.job({"command": "true"})
    first = project.run()["batch"]
    project.input(rows(3))
    second = project.run()["batch"]
    project.cli("run", "in.csv", "--command", "true")
    assert [project.json("status", name)["batch"] for name in (first, "job", "job.yaml")] == [
        first,
        second,
        second,
    ]
    assert "Name one: in, job" in project.cli("status", code=2).stderr
    assert "Did you mean 'job'" in project.cli("failures", "jobb", code=2).stderr
    assert [entry["batch"] for entry in project.json("list", "job")] == [second, first]
    project.cli("export", first, "-o", "first.csv")
    assert len(read_csv("first.csv")) == 2


def test_failures_are_grouped_by_cause_and_cannot_act_on_the_terminal(project):
    project.input(rows(5))
    project.code("""
    def task(row):
        raise ValueError(f"order A-{row['id']} is gone" if row["id"] != "4" else "\\x1b[2Jodd")
    """)
    project.job()
    said = (
        project.cli("run", code=1).stderr + project.cli("failures").stdout + project.cli("show", "4").stdout
    )
    assert "\x1b" not in said and said.count("\\x1b[2Jodd") >= 2
    assert [(cause["count"], cause["keys"]) for cause in project.json("failures")["causes"]] == [
        (4, ["0", "1", "2"]),
        (1, ["4"]),
    ]


def test_null_brings_back_the_default_of_a_key_that_takes_text(project):
    project.input([{"text": "no id here"}])
    project.job({"command": "true"})
    assert project.run("--set", "input.key=null")["counts"]["succeeded"] == 1
