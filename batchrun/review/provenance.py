"""Which model and task made a batch's results."""

from collections.abc import Mapping
from typing import Any

from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.versions import task_facts


def provenance(db: Checkpoint, batch: StoredBatch, good_results: int) -> dict[str, Any]:
    """The summary's fields. They name the one task that gave results, or else that of the last run."""
    tasks = task_facts(db)
    used = {}
    if good_results:
        # With one task there is no need to read the rows.
        used = outcomes.results_by_version(db, batch) if len(tasks) > 1 else {batch.version: good_results}
    main = next(iter(used)) if len(used) == 1 else batch.version
    versions = [tasks[version]._asdict() | {"results": count} for version, count in used.items()]
    return tasks[main]._asdict() | {"versions": versions}


def task_text(facts: Mapping[str, Any]) -> str:
    """As in `agent on ollama/qwen3, version 3f2a9c0b71de`."""
    what = " on ".join(filter(None, [facts["task"], facts["model"]]))
    return f"{what}, version {facts['version']}" if what else f"version {facts['version']}"


def task_lines(summary: Mapping[str, Any]) -> list[str]:
    if len(summary["versions"]) < 2:
        return [task_text(summary)]
    return [f"{facts['results']:,} from {task_text(facts)}" for facts in summary["versions"]]
