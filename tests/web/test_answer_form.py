"""From an output and its schema to a form, and back."""

import enum

import pydantic
import pytest

from batchrun.errors import UsageError
from batchrun.web.live.answer_form import fields_of, output_from


class Team(enum.Enum):
    BILLING = "billing"
    OTHER = "other"


class Ticket(pydantic.BaseModel):
    team: Team
    urgent: bool | None
    tags: list[str]
    note: str | None = None


def filled_in(fields, *typed):
    return output_from(fields, {f"field.{number}": text for number, text in enumerate(typed)})


def test_a_pydantic_class_gives_choices_and_optional_fields():
    fields = fields_of(Ticket.model_json_schema(), None, None)
    assert [list(field.choices.values()) for field in fields] == [
        ["billing", "other"],
        ["true", "false", "null"],
        [],
        [],
    ]
    assert filled_in(fields, '"other"', "null", '["a"]', "") == {
        "team": "other",
        "urgent": None,
        "tags": ["a"],
    }
    with pytest.raises(UsageError, match="team is blank"):
        filled_in(fields, "", "true", "[]", "")


@pytest.mark.parametrize(
    ("output", "like", "typed", "expected"),
    [
        ('"four"', None, ["5"], "5"),
        ("4", None, ["5"], 5),
        ("true", None, ["false"], False),
        (None, None, ["two\r\nlines"], "two\nlines"),
        (None, '{"size": 1, "code": "a"}', ["0", "007"], {"size": 0, "code": "007"}),
        ('{"": 1, "none": null}', None, ["2", ""], {"": 2, "none": None}),
    ],
)
def test_with_no_schema_a_value_keeps_its_type(output, like, typed, expected):
    assert filled_in(fields_of({}, output, like), *typed) == expected


def test_a_blank_form_is_no_answer():
    for like in (None, '{"size": 1}'):
        with pytest.raises(UsageError, match="answer is blank"):
            filled_in(fields_of({}, None, like), "")
