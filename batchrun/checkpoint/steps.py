"""The record of a finished step."""

from typing import Literal, NamedTuple

# The job's own task, a named step, a model turn, a reviewer's turn, a sample, a tool call, and a `ctx.step`.
StepKind = Literal["task", "step", "turn", "review", "sample", "tool", "code"]
# These only ask a model.
MODEL_KINDS = ("turn", "review", "sample")


class StepRecord(NamedTuple):
    """See the table `steps`."""

    name: str
    kind: StepKind
    label: str
    state: Literal["done", "failed"]
    basis: str = ""
    input: str | None = None
    output: str | None = None
    fallback: str | None = None
    provisional: bool = False
