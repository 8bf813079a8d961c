"""What a job's database settings come to: the table for its results, and how its input is read."""

import contextlib
import re
from pathlib import Path

from ..databases.connect import database_name
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..job.load import Job
from ..job.locations import Location, Url, is_database, location_of, may_be_database
from ..job.table_target import OUTCOME_COLUMNS, WHOLE_OUTPUT, TableTarget
from ..job.task_settings import PluginTaskSettings
from ..sinks.written import Written
from ..sources.copies import DatabaseInput

_ASIDES = re.compile(r"'[^']*'|--.*|/\*[\s\S]*?\*/")
_BRACKETS = re.compile(r"\([^()]*\)")


def check_database_input(given: object, settings: InputSettings) -> None:
    location = given if isinstance(given, Path | Url) else None
    if location and is_database(location) and not settings.is_database:
        raise UsageError(f"{given} is a database. Say what to read with input.query or input.table.")
    if settings.is_database and not (location and may_be_database(location)):
        where = "input.query" if settings.query else "input.table"
        raise UsageError(
            f"{where} is for a database, and {location or 'the input'} is none. "
            f"To read it as it is, add --set {where}=null."
        )


def table_target(job: Job) -> TableTarget | None:
    results, task = job.settings.results, job.settings.task
    if not results.to:
        return None
    location = location_of(results.to, job.source.folder, "results.to")
    if not results.table:
        if is_database(location):
            raise UsageError(f"results.to is a database, {location}. Name its table with results.table.")
        return None
    if not may_be_database(location):
        raise UsageError(
            f"results.table is set, but {location} is no database. Name a .db file, or a database's URL."
        )
    assert job.settings.input.key
    schema, last = job.output_schema, task.steps[-1].task if task.steps else task
    schemas = dict((schema or {}).get("properties", {}))
    # A function may return an object with any fields.
    may_have_fields = (
        schema.get("type") == "object" if schema else last.python or isinstance(last, PluginTaskSettings)
    )
    if not (schemas or may_have_fields):
        schemas = {WHOLE_OUTPUT: schema}
    is_read, is_input = _use_of_table(job)
    return TableTarget(
        results.to,
        str(job.source.folder),
        results.table,
        job.settings.input.key,
        results.columns or {field: field for field in schemas},
        bool(results.columns),
        schemas,
        is_read,
        is_input,
    )


def _use_of_table(job: Job) -> tuple[bool, bool]:
    """Whether the input names the results table, and whether its rows are from there."""
    settings, name = job.settings.input, (job.settings.results.table or "").rpartition(".")[2]
    if not settings.is_database:
        return False, False
    # A copy of the table in another database is another table.
    # `resume` needs none of the input's variables.
    with contextlib.suppress(UsageError):
        places = settings.path, job.settings.results.to
        if len({database_name(location_of(each, job.source.folder, "")) for each in places if each}) > 1:
            return False, False
    query = _ASIDES.sub(" ", settings.query or f"from {settings.table}")
    is_read = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", query, re.IGNORECASE)
    while _BRACKETS.search(query):
        query = _BRACKETS.sub(" _ ", query)
    first = re.search(r"\bfrom\s+(?:\S+\.)?(.*)", query, re.IGNORECASE | re.DOTALL)
    is_input = first and re.match(rf"[\"`\[]?{re.escape(name)}(?!\w)", first[1], re.IGNORECASE)
    return bool(is_read), bool(is_input)


def database_input(job: Job, location: Location, job_folder: Path) -> DatabaseInput:
    if not (job.settings.results.table and (target := table_target(job)) and target.is_read):
        return DatabaseInput(location)
    named = {name.casefold() for name in (*target.columns.values(), *OUTCOME_COLUMNS)}
    claimed = {name.casefold() for name in Written(job_folder, target).columns("claimed")}
    return DatabaseInput(location, named - {target.key.casefold()}, claimed - named)
