"""What a prompt sends, and the prompts that must not be sent."""

import json
import re

import pytest
from project import QUICK, nonzero, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")
ROW = {
    "text": " a ",
    "none": None,
    "tags": ["x", None],
    "cart": {"n": 2.5},
    "bag": {"items": [1]},
    "range": 7,
}


def results(batch):
    return read_json_lines(batch.files["results"])


def sent(server):
    return sorted(call.prompt for call in server.calls)


@pytest.mark.parametrize(
    ("task", "said"),
    [
        *(
            ({"prompt": f"Classify: {form}"}, "Write {{ text }}")
            for form in ("{text}", "{ Text }", "${text}", "$text", "%(text)s", "{row['text']}", "{text:.9}")
        ),
        ({"prompt": "{{ id }}: {text}"}, "Write {{ text }}"),
        ({"prompt": "{Long Name}"}, "Write {{ row['Long Name'] }}"),
        ({"system": "Row {id}"}, "task.system has {id}"),
        ({"attachments": "scans/{id}.pdf"}, "task.attachments has {id}"),
        ({"reflect": "It must suit {id}"}, "task.reflect.prompt has {id}"),
        ({"prompt": {"file": "braces"}}, "Write {{ text }}"),
        ({"prompt": "prompt.txt"}, "prompt: {file: prompt.txt}"),
        ({"prompt": "@braces"}, "prompt: {file: braces}"),
        ({"system": "rules/system.md"}, "system: {file: rules/system.md}"),
        ({"prompt": {"file": "gone.txt"}}, "gone.txt cannot be read"),
        ({"prompt": {"path": "braces"}}, "{file: NAME}"),
        ({"prompt": "{% include text ~ '.txt' %}"}, "Name each file in quotes"),
        ({"prompt": "{% include 'typo' %}"}, "'txet', which is no column"),
        ({"prompt": "{% include 'broken' %}"}, "task.prompt (broken) is not valid Jinja"),
        ({"prompt": "{{ row.items }}"}, "'items', which is no column"),
    ],
    ids=str,
)
def test_a_prompt_that_is_not_what_was_meant_is_refused(project, server, task, said):
    for name, text in {"braces": "Say {text}", "typo": "{{ txet }}", "broken": "{{ a"}.items():
        project.write(name, text)
    with pytest.raises(batchrun.UsageError, match=re.escape(said)):
        batchrun.run({"task": server.task(**task)}, [{"id": "1", "text": "a", "Long Name": "b"}])
    assert not server.calls


def test_steps_and_fallbacks_are_checked_too(server):
    steps = [{"name": "a", **server.task()}, {"name": "b", **server.task(prompt="Fix {steps.a}")}]
    with pytest.raises(batchrun.UsageError, match=r"Write \{\{ steps.a \}\}"):
        batchrun.run({"task": {"steps": steps}}, rows(1))
    with pytest.raises(batchrun.UsageError, match=r"fallback\.0\.prompt has \{text\}"):
        batchrun.run({"task": server.task(), "fallback": {"prompt": "Say {text}"}}, rows(1))


def test_only_a_prompt_that_reads_nothing_gets_a_note(server):
    fixed = batchrun.run({"task": server.task(prompt="Say {a joke}")}, rows(1), name="fixed")
    assert "task.prompt reads nothing of the row" in fixed.notes[0]
    prompt = '{"id": 1} {text} {% raw %}{id}{% endraw %} {{ text }}'
    server.reply = lambda call: '{"problems": "", "pass": true}'
    assert batchrun.run({"task": server.task(prompt=prompt, reflect=True)}, rows(1)).notes == []
    assert server.calls[1].prompt == '{"id": 1} {text} {id} row 0'


def test_a_value_is_the_same_text_through_every_filter_and_operator(server):
    forms = {
        "none|trim": "",
        "none|upper|indent|truncate(9)|replace('a', 'b')|urlencode": "",
        "text|replace('a', none)": "  ",
        "row.none[:9] ~ row.none.strip()": "",
        "tags ~ none ~ cart": '["x",null]{"n":2.5}',
        "tags|string": '["x",null]',
        "tags|join('+')": "x+",
        "[cart, cart]|join(attribute='n')": "2.52.5",
        "tags|map('upper')": '["X",""]',
        "(text, none)": '[" a ",null]',
        "cart.items()": '[["n",2.5]]',
        "bag.items ~ bag.items()|length": "[1]1",
        "cart.items|default('no')": "no",
        "'%s|%s|%.2f' % (none, tags, cart.n)": '|["x",null]|2.50',
        "'%(a)s|'|format(a=none)": "|",
        "'{}|{a}|{:.2f}'.format(none, cart.n, a=tags)": '|["x",null]|2.50',
        "range % 4": "3",
        "text.strip().title() ~ row.get('gone', '!')": "A!",
        "cart|tojson": '{"n": 2.5}',
        "'x' if not text": "",
    }
    row = ROW | {"nil": None}
    prompt = "\n".join("{{ " + re.sub(r"\bnone\b", "nil", form) + " }}" for form in forms) + "\n."
    batch = batchrun.run({"task": server.task(prompt=prompt)}, [row])
    assert results(batch)[0]["error"] is None
    assert dict(zip(forms, server.calls[0].prompt.split("\n"), strict=False)) == forms


@pytest.mark.parametrize(
    "form",
    ["cart.items", "cart['keys']", "text.title|trim", "'' ~ tags.count", "[cart.values]", "text.encode()"],
)
def test_a_python_object_reaches_neither_a_model_nor_a_command(server, form):
    for name, task in {
        "prompt": server.task(prompt="{{ " + form + " }}"),
        "command": {"command": ["echo", "{{ " + form + " }}"]},
    }.items():
        assert results(batchrun.run({"task": task}, [ROW], name=name))[0]["error"]["type"] == "BadRow"
    assert not server.calls


def test_a_row_with_nothing_to_ask_is_skipped_with_the_reason(project, server):
    project.write("a.png", b"\x89PNG")
    data = [
        {"id": "1", "text": text, "cart": {"note": note, "n": 1}, "scan": scan}
        for text, note, scan in [
            (" \n", None, ""),
            (None, [], None),
            (0, "", ""),
            ("", "b", ""),
            ("", "", "a.png"),
        ]
    ]
    task = server.task(prompt="Say {{ text|trim }}{{ cart.note }}", attachments="scan")
    found = results(batchrun.run({"task": task}, data))
    assert [row["status"] for row in found] == ["skipped"] * 2 + ["succeeded"] * 3
    assert "is blank: text, cart.note" in json.dumps(found[0]) and len(server.calls) == 3
    hidden = server.task(prompt="{% if id == '1' %}{{ text }}{% endif %} ")
    assert nonzero(batchrun.run({"task": hidden}, rows(2), name="b").counts) == {"skipped": 1, "succeeded": 1}


def test_a_blank_optional_step_or_fallback_skips_no_row(server):
    steps = [
        {"name": "a", "optional": True, **server.task(prompt="About {{ note }}")},
        {"name": "b", **server.task(prompt="{{ text }}{{ steps.a }}")},
    ]
    data = [{"text": "hi", "note": ""}]
    assert results(batchrun.run({"task": {"steps": steps}}, data))[0]["output"] == "re: hi"
    server.reply = lambda call: ""
    job = {"task": server.task(), "fallback": {"prompt": "About {{ note }}"}}
    assert batchrun.run(job, data, name="b", retry=QUICK).counts["failed"] == 1
    assert set(sent(server)) == {"hi"}


def test_included_files_come_from_the_jobs_folder_and_are_part_of_the_task(project, server):
    project.write(
        "work/prompt.md", "{% for n in [1] %}{% include 'parts/labels.txt' %}{% endfor %} {{ text }}"
    )
    project.write("work/parts/labels.txt", "\ufeffbug {{ n }}")
    project.write("work/system.md", "Be brief.")
    task = server.task(prompt={"file": "prompt.md"}, system={"file": "system.md"})
    job = project.write("work/job.yaml", json.dumps({"task": task}))
    batchrun.run(job, rows(1))
    assert [message["content"] for message in server.calls[0].messages] == ["Be brief.", "bug 1 row 0"]
    assert batchrun.run(job, rows(1)).counts["succeeded"] == len(server.calls) == 1
    for name, part in {"parts/labels.txt": "task.prompt", "system.md": "task.system"}.items():
        project.write(f"work/{name}", "new")
        with pytest.raises(batchrun.UsageError, match=re.escape(f"{part} ({name})")):
            batchrun.run(job, rows(1))


def test_macros_and_layouts_come_from_files_too(project, server):
    project.write("macros.j2", "{% macro quote(what) %}<{{ what }}>{% endmacro %}")
    project.write("base.j2", "Say {% block what %}{{ id }}{% endblock %}")
    prompt = "{% extends 'base.j2' %}{% block what %}{% from 'macros.j2' import quote %}"
    batchrun.run(
        {"task": server.task(prompt=prompt + "{{ super() }}{{ quote(text) }}{% endblock %}")}, rows(2)
    )
    assert sent(server) == ["Say 0<row 0>", "Say 1<row 1>"]


def test_the_command_line_takes_a_prompt_file(project, server):
    project.input(rows(1))
    project.write("prompt.txt", "Say {{ text }}")
    run = ("run", "in.csv", "--model", "m", "--base-url", server.url, "--prompt")
    assert "--prompt '{file: prompt.txt}'" in project.cli(*run, "prompt.txt", code=2).stderr
    project.cli(*run, "{file: prompt.txt}")
    assert sent(server) == ["Say row 0"]


def test_an_included_files_loop_variable_hides_no_column(project, server):
    project.write("examples.txt", "{% for text in ['a', 'b'] %}{{ text }}{% endfor %}")
    task = server.task(prompt="{% include 'examples.txt' %} {{ text }}{{ note }}")
    batchrun.run({"task": task}, [{"text": "mine", "note": ""}])
    assert sent(server) == ["ab mine"]
