"""A prompt that says what to ask about a blank value is sent."""

import pytest

import batchrun

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("prompt", "is_sent"),
    [
        ("About {{ x|default('none', true) }}", True),
        ("About {{ absent|default('none') }}", True),
        ("About {{ x|default('none') }}", False),
        ("About {{ row['x']|trim or 'none' }}", True),
        ("About {{ x or y or 'none' }}", True),
        ("About {{ x if x else 'none' }}", True),
        ("{% if x %}About {{ x }}{% else %}Greet{% endif %}", True),
        ("{% if x %}{{ x }}{% elif y %}{{ y }}{% else %}Greet{% endif %}", True),
        ("{% if not x %}Greet{% else %}{{ x }}{% endif %}", True),
        ("About {{ x|default('', true) }}", False),
        ("About {{ x or row['y'] }}", False),
        ("About {{ x or 'none' }} and {{ y }}", False),
        ("About {% if x %}this: {{ x }}{% else %} {% endif %}", False),
        ("{{ x|default('none') }}", False),
    ],
)
def test_blank_values_are_sent_only_if_each_has_an_alternative(server, prompt, is_sent):
    server.reply = lambda call: "seen"
    batch = batchrun.run({"task": server.task(prompt=prompt)}, [{"x": "", "y": None}])
    assert batch.counts["succeeded" if is_sent else "skipped"] == 1
    assert len(server.calls) == is_sent
