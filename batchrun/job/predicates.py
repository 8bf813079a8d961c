"""The functions that a job's rules name in `when`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import Failure
from .code import load_function, takes_extra
from .row import Row
from .rule_settings import RuleSettings

Predicate = Callable[[Failure, Row], bool]


def load_predicates(rules: Sequence[RuleSettings], folder: Path) -> dict[object, Predicate]:
    def load(when: Any, where: str) -> Predicate:
        function = load_function(when, folder, where)
        return function if takes_extra(function, "error, row", where) else lambda error, row: function(error)

    return {
        when: load(when, f"{rule.name}.when")
        for rule in rules
        for when in rule.when
        if callable(when) or ":" in when
    }
