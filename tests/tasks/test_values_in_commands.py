"""A row's value is data: it becomes no option, and leaves no folder."""

import pytest
from project import read_json_lines

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def outcomes(task, values):
    batch = batchrun.run({"task": task}, [{"v": value} for value in values])
    return [
        row["error"]["type"] if row["error"] else row["output"]
        for row in read_json_lines(batch.files["results"])
    ]


@pytest.mark.parametrize(
    "command",
    [
        "sort {{ v }}",
        "sort {{ v|trim or 'a' }}",
        ["sh", "-c", "sort {{ v }}"],
        ["sh", "-c", "true -- ; x=\"$(sort '{{ v }}')\"; echo $x"],
        ["sh", "-c", 'sort "$1"', "sh", "{{ v }}"],
    ],
    ids=str,
)
def test_a_value_does_not_become_an_option(project, command):
    kept = project.write("keep.txt", "kept")
    values = ["-okeep.txt", "--output=keep.txt", "-", "keep.txt"]
    assert outcomes({"command": command}, values) == ["BadRow"] * 3 + ["kept"]
    assert kept.read_text() == "kept"


@pytest.mark.parametrize("word", ["{{ v ~ 'x' }}", "{{ (v ~ '_') + 'x' }}"])
def test_a_negative_number_does_not_begin_an_option(word):
    refused, allowed = outcomes({"command": ["echo", word]}, [-1, 1])
    assert (refused, allowed[0]) == ("BadRow", "1")


@pytest.mark.parametrize(
    ("command", "value", "output"),
    [
        ("printf %s {{ v }}", "-1.5e3", "-1.5e3"),
        ("printf %s {{ v }}", "- a point", "- a point"),
        ("printf %s {{ v }}", "../any/path", "../any/path"),
        ("printf -- %s {{ v }}", "-x", "-x"),
        ("printf %s {{ v|trusted }}", "-x", "-x"),
        ("printf %s {{ '-v' if v }}", "yes", "-v"),
        ("printf %s --name={{ v }}", "-x", "--name=-x"),
        ("printf %s a/{{ v }}", "b/../c", "a/b/../c"),
        ("printf %s a/{{ v|trusted }}", "../c", "a/../c"),
        ("printf %s ../{{ v }}.txt", "a..b", "../a..b.txt"),
        (["sh", "-c", 'x={{ v }}; echo "$x {{ v }}"; printf -- %s {{ v }}'], "-x", "-x -x\n-x"),
    ],
    ids=str,
)
def test_what_is_harmless_or_allowed_goes_through(command, value, output):
    assert outcomes({"command": command}, [value]) == [output]


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("echo scans/{{ v }}.pdf", "../../private/tax"),
        ("echo scans/{{ v }}", "/a/../.."),
        ("echo scans/.{{ v }}/x", "."),
        ("echo {{ 'scans/' ~ v }}", "../x"),
        ("echo --in=scans/{{ v }}", "../x"),
        ("echo {{ v }}.pdf", "/private/tax"),
        ("echo {{ v }}/cache", ""),
        ("echo {{ v }}-out", ""),
        (["sh", "-c", 'echo a >"scans/{{ v }}"'], "../x"),
    ],
    ids=str,
)
def test_a_value_does_not_leave_its_folder(command, value):
    assert outcomes({"command": command}, [value]) == ["BadRow"]


def test_an_attachment_stays_in_its_folder_unless_the_job_says(project, server):
    for name in ("scans/a.pdf", "private/tax.pdf"):
        project.write(name, f"%PDF- {name}")
    server.reply = lambda call: "seen"
    values = ["a", "../private/tax"]
    assert outcomes(server.task(prompt="Read", attachments="scans/{{ v }}.pdf"), values) == ["seen", "BadRow"]
    assert len(server.calls) == 1
    trusting = server.task(prompt="Read", attachments="scans/{{ v|trusted }}.pdf")
    assert batchrun.run({"task": trusting}, [{"v": values[1]}], name="b").counts["succeeded"] == 1


BUILT_PATHS = [
    "{{ 'scans/%s'|format(v) }}",
    "{{ 'scans/{}'.format(v) }}",
    "{{ 'scans/%s' % v }}",
    "{{ ['scans', v]|join('/') }}",
    "{{ '/'.join(['scans', v]) }}",
    "{{ ['scans', v]|map('trim')|join('/') }}",
    "{{ 'scans/%(v)s' % row }}",
    "{{ '{0}/{name:.20}'.format('scans', name=v|trim) }}",
    "{{ 'SCANS/%s'|format(v)|lower }}",
    "{{ 'scans/NAME'|replace('NAME', v) }}",
    "{{ ('scans/' + v)[:21] }}",
    "{% set path = 'scans/' ~ v %}{{ path }}",
]


@pytest.mark.parametrize("path", BUILT_PATHS)
@pytest.mark.parametrize("place", ["argument", "script", "attachment"])
def test_a_value_does_not_leave_a_folder_that_an_expression_names(project, server, place, path):
    project.write("scans/a..b.pdf", "%PDF- seen")
    project.write("secret.pdf", "%PDF- secret")
    server.reply = lambda call: "%PDF- seen"
    task = {
        "argument": {"command": ["cat", path]},
        "script": {"command": ["sh", "-c", f"cat {path}"]},
        "attachment": server.task(prompt="Read", attachments=path),
    }[place]
    assert outcomes(task, ["a..b.pdf", "../secret.pdf"]) == ["%PDF- seen", "BadRow"]


@pytest.mark.parametrize(
    ("word", "value", "output"),
    [
        ("{{ 'a/%s'|format(v|trusted) }}", "../c", "a/../c"),
        ("{{ 'a/%s'|format(v)|trusted }}", "../c", "a/../c"),
        ("{{ 'a/%s'|format(v.split('/')[-1]) }}", "../c..d", "a/c..d"),
        ("{{ '../%03d'|format(v|int) }}", "7", "../007"),
        ("{{ '--name=%s'|format(v) }}", "-x", "--name=-x"),
        ("{{ v|replace('2', 'x') }}", "../2", "../x"),
        ("{{ v|replace('_', '-') }}", "_x", "BadRow"),
        ("{{ '%s'|format(v) }}", "-x", "BadRow"),
        ("{{ '%s.pdf'|format(v) }}", "/private/tax", "BadRow"),
        ("{{ '%s/cache'|format(v) }}", None, "BadRow"),
    ],
)
def test_an_expression_is_judged_like_the_same_text_written_out(word, value, output):
    assert outcomes({"command": ["printf", "%s", word]}, [value]) == [output]


@pytest.mark.parametrize("stream", [1, 2])
def test_a_key_is_removed_before_a_commands_last_words_are_cut(monkeypatch, stream):
    monkeypatch.setenv("SHOP_TOKEN", "q1" * 30)
    script = f"printf '%s %01460d' $SHOP_TOKEN 7 >&{stream}; exit 1"
    batch = batchrun.run({"task": {"command": ["sh", "-c", script]}}, [{"v": 1}])
    message = read_json_lines(batch.files["results"])[0]["error"]["message"]
    assert "[redacted]" in message and "q1" not in message and message.endswith("07")
