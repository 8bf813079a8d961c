"""What is kept of a job's addresses, commands and headers."""

import pytest

from batchrun.policy.setting_secrets import without_secrets

# Made up for this test.
SECRET = "q8Zr2LmN4pXw7KdT9b"


def stored(key, value):
    return without_secrets({"written": {}, "overrides": {key: value}})["overrides"][key]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("notify", [{"url": "https://example.com/plain-word"}]),
        ("notify", [{"url": f"tgram://1:{SECRET}/${{CHAT}}"}]),
        ("notify", "curl -d @- example.com/plain-word"),
        ("notify", ["page-me", SECRET]),
        ("notify", ["sh", "-c", "curl -d @- 'https://example.com/plain-word'"]),
        ("task.command", ["curl", "-H", "X-Api-Key: plain-word", "{{ url }}"]),
        ("task.command", "curl -H 'Authorization: Bearer plain-word'"),
        ("task.command", "curl -u ann:plain-word {{ url }}"),
        ("task.command", ["tool", "--password", "plain-word"]),
        ("task.command", "psql postgres://ann:plain-word@db/shop"),
        ("task.command", f"curl https://example.com/bot{SECRET}/send"),
        ("task.command", "curl https://hooks.example.com/plain-word"),
        ("task.command", "tool from-the-environment"),
        ("task.base_url", f"https://example.com/v1?key={SECRET}"),
        ("task", {"tools": [{"mcp": ["server", "--api-key=plain-word"]}]}),
        ("fallback", [{"headers": {"X-Shop-Key": "plain-word"}}]),
    ],
)
def test_a_secret_is_not_stored(key, value, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "from-the-environment")
    kept = str(stored(key, value))
    assert "[not-stored]" in kept
    assert not any(secret in kept for secret in (SECRET, "plain-word", "from-the-environment"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("notify", [{"url": "${SLACK_URL}", "when": "always"}, {"url": "slack://${A_RATHER_LONG_NAME}/ops"}]),
        ("notify", ["mail", "-s", "triage needs a look", "ann@example.com"]),
        ("notify", ["sh", "-c", 'curl -H "Authorization: Bearer $SHOP_TOKEN" "$HOOK"']),
        ("task.command", "curl https://example.com/v1/orders/{{ id }}?full=1"),
        ("task.command", ["docker", "run", "-u", "1000:1000", "agent", "--max-tokens", 2000]),
        ("task.command", "tool --token {{ token }} --key customer"),
        ("task.headers", {"X-Team": "billing", "Authorization": "Bearer ${SHOP_TOKEN}"}),
        ("task.base_url", "http://localhost:8080/v1"),
        ("task.prompt", "Is password=something-long safe?"),
    ],
)
def test_everything_else_is_stored_as_it_is(key, value):
    assert stored(key, value) == value
