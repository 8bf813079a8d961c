"""From an output and its schema to a form, and back."""

import enum

import pydantic
import pytest

from batchrun.errors import UsageError
from batchrun.web.live.answer_form import AnswerForm


class Team(enum.Enum):
    BILLING = "billing"
    OTHER = "other"


class Ticket(pydantic.BaseModel):
    team: Team
    urgent: bool | None
    tags: list[str]
    note: str | None = None


def filled_in(form, *typed):
    return form.output_from({f"field.{number}": text for number, text in enumerate(typed)})


def test_a_pydantic_class_gives_choices_and_optional_fields():
    form = AnswerForm(Ticket.model_json_schema(), None, None)
    assert [field.choices for field in form.fields] == [
        ["billing", "other", ""],
        ["true", "false", ""],
        [],
        [],
    ]
    assert filled_in(form, "other", "", '["a"]', "") == {"team": "other", "urgent": None, "tags": ["a"]}
    with pytest.raises(UsageError, match="team"):
        filled_in(form, "", "true", "[]", "")


@pytest.mark.parametrize(
    ("output", "like", "typed", "expected"),
    [
        ('"four"', None, ["5"], "5"),
        ('"as it is"', None, ["as it is"], "as it is"),
        ("4", None, ["5"], 5),
        ("true", None, ["false"], False),
        (None, None, ["two\r\nlines"], "two\nlines"),
        (None, '{"size": 1, "code": "a"}', ["0", "007"], {"size": 0, "code": "007"}),
        ('{"": 1, "none": null}', None, ["2", ""], {"": 2, "none": None}),
    ],
)
def test_with_no_schema_a_value_keeps_its_type(output, like, typed, expected):
    assert filled_in(AnswerForm(None, output, like), *typed) == expected


def test_a_blank_form_is_no_answer():
    for like in (None, '{"size": 1}'):
        with pytest.raises(UsageError, match="answer is blank"):
            filled_in(AnswerForm(None, None, like), "")
