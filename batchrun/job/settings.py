"""The job file's sections, each key with its type and its default. values.py says how the types are read."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from ..errors import UsageError
from . import values as v
from .input_settings import InputSettings
from .locations import WrittenLocation
from .notify_settings import NotifySettings, notify_settings
from .rule_settings import RetrySettings, Rule
from .setting_types import (
    RawSection,
    check_concurrency,
)
from .task_settings import (
    TaskSettings,
    task_settings,
)
from .values import Count, Duration, Fraction, Positive, Text, TimeLimit

FolderName = Annotated[
    Text,
    Meta(
        pattern=r"^\w[\w .()+@=-]{0,79}\Z",
        description="usable as a folder name: up to 80 letters, digits, spaces, '.', '_' and '-'",
    ),
]


@dataclass(frozen=True)
class StopSettings:
    failure_rate: Fraction = 0.5
    window: Count = 200
    min_items: Count | None = None
    max_failures: Count | None = None
    grace: Duration = 30.0


@dataclass(frozen=True)
class BreakerSettings:
    failure_rate: Fraction = 0.8
    min_calls: Count = 20
    cooldown: TimeLimit = 1.0
    give_up: Duration = 300.0


@dataclass(frozen=True)
class LimitSettings:
    concurrency: Annotated[int, check_concurrency] | None = None
    rpm: Positive | None = None
    tpm: Positive | None = None
    max_cost: Positive | None = None
    max_runtime: TimeLimit | None = None


def _columns(value: Any, where: str) -> dict[str, str]:
    """By field. A list has fields whose columns are called the same."""
    if isinstance(value, dict):
        columns = {str(field): v.check(Text, name, f"{where}.{field}") for field, name in value.items()}
    else:
        columns = {name: name for name in v.check(tuple[Text, ...], value, where)}
    if len(set(columns.values())) < len(columns):
        raise v.bad(where, value, "a column of its own for each field")
    return columns


@dataclass(frozen=True)
class ResultSettings:
    to: WrittenLocation | None = None
    table: Text | None = None
    columns: Annotated[dict[str, str], _columns] | None = None
    exact: bool = False
    explode: Text | None = None


@dataclass(frozen=True)
class Settings:
    name: FolderName = ""
    input: InputSettings = InputSettings()
    task: Annotated[TaskSettings, task_settings] = TaskSettings()
    retry: RetrySettings = RetrySettings()
    errors: tuple[Rule, ...] = ()
    # As written; each becomes FallbackSettings once the task that it inherits from is known.
    fallback: tuple[RawSection, ...] = ()
    stop: StopSettings = StopSettings()
    breaker: BreakerSettings = BreakerSettings()
    limits: LimitSettings = LimitSettings()
    results: ResultSettings = ResultSettings()
    # One of executors.EXECUTORS, which checks it.
    executor: Text = "thread"
    notify: Annotated[tuple[NotifySettings, ...], notify_settings] = ()


def check_table_settings(settings: Settings) -> None:
    results = settings.results
    if results.columns and not results.table:
        raise UsageError("results.columns needs results.table: it names that table's columns.")
    if results.table and not results.to:
        raise UsageError("results.table needs results.to: a SQLite file, or a database's URL.")
    if results.table and not settings.input.key:
        raise UsageError("results.table needs input.key: the column that its rows are found by.")
    if results.table and results.explode:
        raise UsageError(
            "results.explode cannot go with results.table, which has one row for each key. "
            "Remove it, and the list is one JSON cell."
        )
