"""What the variants' answers are held against. Whatever can be checked is checked before any call."""

from collections.abc import Sequence
from typing import Any

from .. import jsontext
from ..checkpoint.history import Record
from ..engine.plan import Plan
from ..errors import UsageError
from ..job.row import Row
from ..layout import Layout
from ..review.score import gold_column, is_blank
from ..review.verdicts import Answers, field_to_judge, fields_in


class Judge:
    def __init__(self, gold: str | None, field: str | None) -> None:
        self.gold, self._asked = gold, field
        # By row, the gold values that are not blank.
        self.wanted: dict[int, Any] = {}
        # The first that was chosen, which is the job's own.
        self.field: str | None = None

    def read_gold(self, layout: Layout, sample: Sequence[Record]) -> None:
        if self.gold is None:
            return
        self.gold = gold_column(self.gold, layout.columns)
        for item in sample:
            cells = Row(jsontext.loads(item["input"]) | jsontext.loads(item["ignored"] or "{}"))
            if not is_blank(value := cells.get(self.gold)):
                self.wanted[item["row"]] = value
        if not self.wanted:
            raise UsageError(
                f"--gold {self.gold!r} is blank in every row of the sample. "
                "Name another column, or take a larger --sample."
            )

    def check(self, plan: Plan) -> None:
        if (fields := _declared_fields(plan)) is not None:
            self._field_among(fields)

    def answers(self, plan: Plan, items: Sequence[Record]) -> Answers:
        fields = _declared_fields(plan) or fields_in(items)
        has_outputs = any(item["output"] is not None for item in items)
        return Answers(items, plan.job.output_schema, self._field_among(fields) if has_outputs else None)

    def _field_among(self, fields: Sequence[str]) -> str | None:
        # A variant that gives a plain answer can be held against one field of the job's.
        field = (
            field_to_judge(fields, self.gold, self._asked, self.field) if fields or not self.field else None
        )
        self.field = self.field or field
        return field


def _declared_fields(plan: Plan) -> list[str] | None:
    """None where only the outputs can tell."""
    schema = plan.job.output_schema
    if schema is None:
        return [] if plan.step.prompt else None
    if "properties" in schema:
        return list(schema["properties"])
    return None if schema.get("type", "object") == "object" and "enum" not in schema else []
