"""Keys leave errors; everything else stays readable. Every key here is made up."""

import time
from urllib.parse import quote, quote_plus

import pytest

import batchrun
from batchrun.errors import Failure
from batchrun.policy.secrets import MESSAGE_LIMIT, TRACEBACK_LIMIT, Redactor

KEY = "Zq81" + "madeUp42" * 3
BARE = Redactor({}, ())


@pytest.mark.parametrize(
    "name", ["OPENAI_API_KEY", "SHOP_APIKEY", "HF_TOKEN", "client_secret", "PGPASSWORD", "DB_CREDENTIALS"]
)
def test_the_value_of_a_secret_variable_goes_wherever_it_is(name):
    assert Redactor({name: f" {KEY}\n"}, ()).text(f"{KEY}, x{KEY}x") == "[redacted], x[redacted]x"


def test_a_variable_that_the_job_names_is_secret_whatever_it_is_called():
    assert Redactor({"GATEWAY": KEY}, ["GATEWAY"]).text(KEY) == "[redacted]"
    assert Redactor({"GATEWAY": KEY}, ()).text(KEY) == KEY


def test_a_short_key_goes_only_as_a_whole_word():
    redactor = Redactor({"GATEWAY": "test"}, ["GATEWAY"])
    assert redactor.text("key 'test' is not the latest") == "key '[redacted]' is not the latest"


def test_a_key_that_starts_with_another_goes_whole():
    assert Redactor({"A_KEY": KEY, "B_KEY": KEY + "-more"}, ()).text(KEY + "-more") == "[redacted]"


def test_a_base64_key_that_starts_with_a_slash_is_no_path():
    value = f"/{KEY}/Ab3defghij"
    assert Redactor({"AWS_SECRET_ACCESS_KEY": value}, ()).text(value) == "[redacted]"


@pytest.mark.parametrize(
    "spell", [str, quote, quote_plus, lambda value: repr(value)[1:-1], lambda value: " ".join(value.split())]
)
def test_a_key_goes_however_it_was_escaped(spell):
    value = "a+b/c=(d) \\e\nf.*é"
    assert Redactor({"DB_PASSWORD": value}, ()).text(f"<{spell(value)}>") == "<[redacted]>"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        *(("Wrong key: {}.", start + KEY) for start in ("sk-", "sk-ant-", "AIza", "gsk_", "hf_", "xai-")),
        ("Wrong key: {}.", "sk-proj-" + "*" * 20 + "ab12"),
        ("Wrong key: {}.", "sk-" + "madeup" * 5),
        ("Authorization: Bearer {}", f"{KEY}.{KEY}=="),
        ("authorization: bearer {}", "madeup" * 5),
        ("{{'Authorization': 'Basic {}'}}", KEY + "=="),
        ("{{'x-api-key': '{}', 'accept': 'json'}}", KEY),
        ('{{"apiKey":"{}"}}', KEY),
        ("x-api-key: {}", KEY),
        ("Client(api_key='{}')", KEY),
        ("API_KEY={} ./fetch", KEY),
        ("GET /v1?key={}&page=2", KEY),
        ("GET /v1?page=2&access_token={} failed", KEY),
        ("GET /a.png?X-Amz-Signature={}&page=2", KEY),
        ("postgres://{}@db/orders", "ann:hunter2"),
        ("postgres://{}@db/orders", "ann:hunter@2"),
        ("redis://{}@cache:6379", ":hunter2"),
    ],
)
def test_an_unknown_key_is_known_by_its_shape(template, secret):
    cleaned = BARE.text(template.format(secret))
    assert cleaned == template.format("[redacted]")
    assert BARE.text(cleaned) == cleaned


SETTINGS = {
    "HOME": "/home/ann",
    "MAX_TOKENS": "10000000",
    "TOKENIZER": "cl100k_base",
    "USE_KEY": "true",
    "EMPTY_KEY": "",
    "SORT_KEY": "customer_id",
    "KEYBOARD_LAYOUT": "standard",
    "SSH_KEY": "/home/ann/id",
    "APP_CREDENTIALS": "./account.json",
}


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'customer_id'",
        "max_tokens=10000000 is too many for cl100k_base, true to the standard",
        "No such file: /home/ann/id or ./account.json",
        "HTTP 404 from https://shop.example:8443/orders?key=17&mail=ann@shop.example",
        "https://shop.example:8443?mail=ann@shop.example",
        "task-0123456789abcdef0123 hit a disk-quota-exceeded-error",
        "in hf_hub_download_to_cache: sk_learn_pipeline_step failed",
        "Bearer authentication is required.",
        "Unexpected token: identifier",
        "request 123e4567-e89b-12d3-a456-426614174000: naïve 日本語",
    ],
)
def test_an_ordinary_error_is_left_alone(text):
    assert Redactor(SETTINGS, ["EMPTY_KEY", "UNSET_KEY"]).text(text) == text


def test_text_that_could_not_be_stored_is_escaped():
    assert Redactor({"A_KEY": "caf\udce9 latte"}, ()).text("caf\udce9 latte \ud83d") == "[redacted] \\ud83d"


def test_a_failure_is_cut_only_after_its_keys_are_gone():
    failure = Failure("Auth", "." * (MESSAGE_LIMIT - 12) + KEY + "." * 99)
    failure.traceback = "." * 99 + KEY + "!" * (TRACEBACK_LIMIT - 10)
    assert Redactor({"A_KEY": KEY}, ()).clean(failure) is failure
    assert failure.message == "." * (MESSAGE_LIMIT - 12) + "[redacted]" + "." * 5
    assert failure.traceback == "[redacted]" + "!" * (TRACEBACK_LIMIT - 10)


@pytest.mark.parametrize("piece", ["a", "sk-", "://a:", "?key", "Bearer "])
def test_a_huge_error_takes_little_time(piece):
    started = time.process_time()
    BARE.text(piece * 50_000)
    assert time.process_time() - started < 2


def test_a_key_is_not_cut_in_half_where_an_answer_is_quoted(project, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    task = {"command": ["sh", "-c", "printf '%280s %s' x $SHOP_TOKEN | tr ' ' ."], "output": {"n": "integer"}}
    (error,) = batchrun.run({"task": task}, [{"id": 1}]).summary["errors"]
    assert error["type"] == "Invalid" and KEY[:8] not in error["message"]
