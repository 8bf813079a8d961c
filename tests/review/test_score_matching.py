"""Which answers match which gold values, the choice of a field, and the interval."""

import pytest

from batchrun.errors import UsageError
from batchrun.job.output import output_schema
from batchrun.review.score import Classes, choose_field, wilson_interval


def classes(output, examples):
    return Classes(output and output_schema({"label": output}, "output"), "label", examples)


@pytest.mark.parametrize(
    ("output", "answer", "same", "different"),
    [
        (None, "Billing", ["billing", " BILLING\xa0"], ["billing.", "bill ing"]),
        (None, "café au lait", ["CAFE\u0301  au\tlait"], ["cafe au lait"]),
        (None, 3, ["3", "3.0", 3.0, " +3 ", "03", "3,0"], ["3.5", "-3", "30"]),
        (None, "3", ["3.0", 3], ["003"]),
        (None, 1200, ["1,200", "1200.00", "1.2E+03"], ["1,2"]),
        (None, 0.1 + 0.2, ["0.3", ".30", "0,3"], ["0.3001"]),
        (None, 10**20 + 1, ["100000000000000000001"], ["100000000000000000000"]),
        (None, True, ["TRUE", "yes", "Y", "1", 1, "1.0"], ["FALSE", "0", "2"]),
        (None, "No", [False, "0", "n"], ["yes"]),
        (None, 1, ["TRUE", "1.0"], ["FALSE"]),
        (None, ["a", 2], ['["A", 2.0]'], ['["a"]', "a"]),
        ("boolean", False, ["False", "no", "0", "F"], ["true", "maybe"]),
        (["card_arrival", "top_up"], "card_arrival", ["Card arrival", "card-arrival "], ["card", "top_up"]),
        (["yes", "no"], "yes", [True, "TRUE", "1"], [False]),
        (["US", "us"], "US", ["US", " US "], ["us", "Us"]),
        (["1.1", "1.10"], "1.10", ["1.10"], ["1.1", 1.1]),
        (["yes", "true", "1"], "yes", ["YES"], ["true", True, "1", "y"]),
        (["A", "A-", "A+"], "A", ["a"], ["a-", "a+"]),
        (["A", "F"], "F", ["f"], ["no", "0"]),
        ([1, 2, 3], 3, ["3.0"], [True]),
        ([1, "1"], 1, [1], ["1"]),
    ],
)
def test_gold_matches_as_people_save_it_and_no_further(output, answer, same, different):
    of = classes(output, [answer]).of
    assert [gold for gold in [*same, *different] if of(gold) == of(answer)] == same


def test_choices_are_found_behind_a_reference():
    field = {"anyOf": [{"$ref": "#/$defs/Label"}, {"type": "null"}]}
    schema = {"properties": {"label": field}, "$defs": {"Label": {"enum": ["Spam", "spam", "Ham"]}}}
    found = Classes(schema, "label")
    assert found.of("Spam") != found.of("spam")
    assert found.name("HAM ") == "Ham"


@pytest.mark.parametrize(
    ("fields", "gold", "asked", "chosen"),
    [
        ([], "gold", None, None),
        (["label"], "gold", None, "label"),
        (["label", "reason"], "Label", None, "label"),
        (["label", "reason"], "true_label", None, "label"),
        (["label", "reason"], "label", "Reason", "reason"),
        (["label", "reason"], "label", "output.label", "label"),
        (["label", "reason"], "gold", "output", None),
    ],
)
def test_the_field_is_chosen(fields, gold, asked, chosen):
    assert choose_field(fields, gold, asked) == chosen


def test_a_field_is_not_guessed():
    with pytest.raises(UsageError, match="--field: id, label"):
        choose_field(["id", "label"], "valid")
    with pytest.raises(UsageError, match="Did you mean 'label'"):
        choose_field(["id", "label"], "gold", "lable")


def test_the_interval_has_the_values_that_newcombe_published():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(1, 29) == pytest.approx((0.0061, 0.1718), abs=1e-4)
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=1e-4))
    assert wilson_interval(20, 20) == (pytest.approx(0.8389, abs=1e-4), 1)
