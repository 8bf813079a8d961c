"""Bring a checkpoint of an earlier release to today's format.

`transform` and `add_column` would leave a table without the comments that explain its columns. So a table
that has changed is made anew from schema.py, and is then the same as in a new checkpoint.
"""

import sqlite3
from typing import Any

from sqlite_utils import Database

from .. import jsontext
from ..policy.setting_secrets import address_without_secrets, without_secrets
from .keys import CONTENT_KEY, content_idempotency_key, step_idempotency_key
from .schema import create_missing

# The tables whose columns are not those of format 1. Each is made anew, and keeps the columns that it had.
_RESHAPED = ("tasks", "lineages", "batches", "runs", "work", "steps", "submitted", "events")


def from_format_1(checkpoint: sqlite3.Connection, job_name: str) -> None:
    db = Database(checkpoint, execute_plugins=False)
    # Otherwise the references in other tables would follow a table that is set aside.
    db.execute("PRAGMA legacy_alter_table = ON")
    db.table("steps").drop_index("actions")
    db.table("submitted").drop_index("submitted_by_token")
    db.table("events").drop_index("events_by_work")
    db.execute("DROP VIEW results")
    db.table("_sqlite_migrations").drop(ignore=True)
    _remove_secrets(db)
    for name in _RESHAPED:
        db.rename_table(name, f"old_{name}")
    create_missing(checkpoint)
    for name in _RESHAPED:
        shared = ", ".join(db.table(name).columns_dict.keys() & db.table(f"old_{name}").columns_dict)
        # Actions were steps with a work_key, and have a table of their own now.
        where = "WHERE work_key IS NULL" if name == "steps" else ""
        db.execute(f"INSERT INTO {name} ({shared}) SELECT {shared} FROM old_{name} {where}")
    _describe_batches(db)
    # Format 1 has only the words of a decision, and those do not tell a failure from a fallback.
    db.execute("UPDATE events SET decision = 'fail' WHERE action LIKE 'give up%'")
    _move_actions(db, job_name)
    for name in _RESHAPED:
        db.table(f"old_{name}").drop()


def _remove_secrets(db: Database) -> None:
    for batch in list(db.table("batches").rows_where("job NOT NULL")):
        job = without_secrets(jsontext.loads(batch["job"]))
        db.table("batches").update(batch["id"], {"job": jsontext.dumps(job)})
    db.register_function(address_without_secrets)
    db.execute("UPDATE submissions SET address = address_without_secrets(address)")


def _describe_batches(db: Database) -> None:
    is_open_redo = "is_redo AND id NOT IN (SELECT lineage_id FROM batches WHERE state = 'complete')"
    for lineage in db.table("old_lineages").rows_where(is_open_redo):
        db.table("lineages").update(lineage["id"], {"is_open_redo": True})
    db.execute(
        """UPDATE batches SET version = coalesce(
            (SELECT version FROM results WHERE batch_id = batches.id AND version IS NOT NULL
                ORDER BY run_id DESC LIMIT 1),
            (SELECT coalesce(kept_for, version) FROM lineages WHERE id = lineage_id))"""
    )
    db.execute(
        f"""UPDATE batches SET layout = json_set(layout, '$.key_column', '') WHERE EXISTS (
            SELECT 1 FROM results JOIN contents ON contents.id = content_id
            WHERE batch_id = batches.id AND occurrence IS NOT NULL AND key != {CONTENT_KEY})"""
    )
    sources = [
        jsontext.loads(row["job"]) for row in db.table("batches").rows_where("job NOT NULL", [], "used_at")
    ]
    if sources and sources[-1]["file"]:
        db.table("owner").insert({"file": sources[-1]["file"]})
    # Format 1 kept only the digest of a task's model.
    models = {jsontext.digest(model): model for model in map(_model_in, sources) if model}
    for task in db.table("old_tasks").rows:
        model = models.get(jsontext.loads(task["parts"]).get("task.model"))
        db.table("tasks").update(task["version"], {"model": model})


def _model_in(source: dict[str, Any]) -> str | None:
    model = source["overrides"].get("task.model") or (source["written"].get("task") or {}).get("model")
    return model and str(model)


def _move_actions(db: Database, job_name: str) -> None:
    """Give an identity to each row that has acted, or whose code may have been given an idempotency key."""
    db.register_function(content_idempotency_key)
    db.execute(
        f"""CREATE TEMP TABLE old_rows AS
        SELECT w.id AS work_id, l.name AS scope, content_id, occurrence, digest,
            nullif(coalesce(i.key, pruned_key), {CONTENT_KEY}) AS key,
            content_idempotency_key(?, l.name, digest, occurrence) AS idempotency_key,
            w.id IN (SELECT work_id FROM old_steps WHERE work_key IS NOT NULL) AS has_actions
        FROM work w JOIN lineages l ON l.id = lineage_id JOIN contents c ON c.id = content_id
        LEFT JOIN (SELECT work_id, key, max(batch_id) FROM items GROUP BY work_id) i ON i.work_id = w.id
        WHERE occurrence IS NOT NULL AND (has_actions OR EXISTS (
            SELECT 1 FROM tasks WHERE parts LIKE '%.python"%' OR parts LIKE '%.command"%'))""",
        [job_name],
    )
    # With no key, a row's idempotency key is still made from its content. With one, its latest is kept.
    db.execute(
        """INSERT INTO identities (scope, key, key_column, content_id, occurrence, idempotency_key)
        SELECT scope, key, iif(key IS NULL, NULL, ''), content_id, occurrence, idempotency_key FROM (
            SELECT *, max(work_id) FROM old_rows WHERE key IS NOT NULL OR has_actions
            GROUP BY scope, key, iif(key IS NULL, idempotency_key, NULL))"""
    )
    found = db.query(
        """SELECT s.*, digest,
            coalesce(
                (SELECT input FROM fixes f WHERE f.content_id = r.content_id AND f.occurrence = r.occurrence),
                (SELECT input FROM contents WHERE id = r.content_id)) AS row,
            iif(key IS NULL,
                (SELECT id FROM identities i INDEXED BY identities_by_content
                    WHERE (i.content_id, i.occurrence, i.scope) = (r.content_id, r.occurrence, r.scope)),
                (SELECT id FROM identities i WHERE (i.scope, i.key) = (r.scope, r.key))) AS identity_id
        FROM old_steps s JOIN old_rows r USING (work_id) WHERE work_key IS NOT NULL"""
    )
    db.table("actions").insert_all(map(_action_from, found))
    db.execute("DROP TABLE temp.old_rows")


def _action_from(step: dict[str, Any]) -> dict[str, Any]:
    name = step_name = step["name"].removesuffix("!")
    arguments_digest, occurrence = "", "1"
    if step["kind"] in ("tool", "code"):
        name, arguments_digest, occurrence = step_name.rsplit(":", 2)
    return {
        **{column: step[column] for column in ("id", "identity_id", "work_id", "at", "kind", "label")},
        **{column: step[column] for column in ("state", "row", "input", "output", "fallback")},
        "name": name,
        "arguments_digest": arguments_digest,
        "occurrence": int(occurrence),
        "idempotency_key": step_idempotency_key(step["work_key"], step_name),
        "row_idempotency_key": step["work_key"],
        "row_digest": step["digest"],
        "rests_on": step["basis"],
    }
