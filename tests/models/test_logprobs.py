"""Which of a reply's tokens say how sure the model was."""

import math

import pytest

from batchrun.models.logprobs import confidence

TOPIC = {"enum": ["billing", "card", "card_lost", "café"]}
SCHEMA = {"type": "object", "properties": {"topic": TOPIC, "urgent": {"type": "boolean"}}}
BILLING = {"topic": "billing"}


def sent(*tokens):
    """Each is a token and its chance."""
    return {"content": [{"token": token, "logprob": math.log(chance)} for token, chance in tokens]}


def test_all_fields_count_together_and_names_and_punctuation_do_not():
    logprobs = sent(
        *[('{\n "', 0.01), ("topic", 0.1), ('": "', 0.3), ("bill", 0.8), ("ing", 0.5), ('",', 0.1)],
        *[(' "urgent":', 0.2), (" true", 0.5), ("}", 0.1), ("<|im_end|>", 0.1)],
    )
    answer = '{\n "topic": "billing", "urgent": true}'
    assert confidence(logprobs, answer, BILLING | {"urgent": True}, SCHEMA) == pytest.approx(0.2)


def test_a_draft_among_the_thoughts_does_not_count():
    draft = [('<think>{"topic":"', 0.1), ("billing", 0.1), ('"}</think>', 0.1)]
    logprobs = sent(*draft, ('{"topic":"', 0.1), ("billing", 0.9), ('"}', 0.1))
    assert confidence(logprobs, '{"topic":"billing"}', BILLING, SCHEMA) == pytest.approx(0.9)


def test_prose_a_fence_and_a_field_that_is_dropped_do_not_count():
    tokens = [('Sure:\n```json\n{"why": "', 0.1), ("money", 0.1), ('", "topic": "', 0.1), ("Billing", 0.7)]
    tokens += [('"}\n```', 0.1)]
    answer = "".join(token for token, _ in tokens)
    assert confidence(sent(*tokens), answer, BILLING, SCHEMA) == pytest.approx(0.7)


def test_a_quote_counts_where_it_decides_between_choices():
    card = sent(('{"topic":', 0.1), ('"', 0.8), ("card", 0.9), ('"}', 0.5))
    assert confidence(card, '{"topic":"card"}', {"topic": "card"}, SCHEMA) == pytest.approx(0.45)
    or_null = {"properties": {"topic": {"anyOf": [{"enum": ["card"]}, {"type": "null"}]}}}
    assert confidence(card, '{"topic":"card"}', {"topic": "card"}, or_null) == pytest.approx(0.72)


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        ('"billing"', [('"', 0.1), ("billing", 0.6), ('"', 0.1)]),
        ("billing", [("▁bill", 0.75), ("ing", 0.8)]),
        # Only the first token is reported.
        ("billing", [("bill", 0.6)]),
    ],
)
def test_an_output_that_is_one_choice(answer, tokens):
    assert confidence(sent(*tokens), answer, "billing", TOPIC) == pytest.approx(0.6)


def test_a_character_that_is_split_between_tokens():
    pieces = [(b'{"topic":"', -3), (b"caf\xc3", -0.25), (b"\xa9", -0.25), (b'"}', -3)]
    logprobs = [{"token": "\ufffd", "bytes": list(piece), "logprob": number} for piece, number in pieces]
    assert confidence(logprobs, '{"topic":"café"}', {"topic": "café"}, SCHEMA) == math.exp(-0.5)


@pytest.mark.parametrize(("logprob", "chance"), [(-9999.0, 0.0), (1e-7, 1.0), (None, None), ("NaN", None)])
def test_odd_numbers(logprob, chance):
    logprobs = {"tokens": ['{"topic":"', "billing", '"}'], "token_logprobs": [-9999.0, logprob, -9999.0]}
    assert confidence(logprobs, '{"topic":"billing"}', BILLING, SCHEMA) == chance


@pytest.mark.parametrize(
    "logprobs",
    [None, [], {"content": None}, {"content": [1]}, sent(('{"', 0.9)), sent(("Let me think", 0.9))],
)
def test_logprobs_that_say_nothing_of_the_value_are_none(logprobs):
    assert confidence(logprobs, '{"topic":"billing"}', BILLING, SCHEMA) is None
