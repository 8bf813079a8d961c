"""The `results` view, as the file has it and as batchrun's own connections see it."""

import sqlite3

from .. import jsontext

_RESULTS = """
SELECT i.batch_id, i.row, i.line, i.key,
    CASE WHEN a.work_id THEN 'succeeded' WHEN i.outdated_run = w.run_id THEN 'pending' ELSE w.status END
        AS status,
    coalesce(i.input, (SELECT input FROM contents WHERE id = w.content_id)) AS input,
    i.ignored,
    iif(a.work_id OR i.outdated_run = w.run_id, a.output, {output}) AS output,
    w.attempts,
    iif(a.work_id OR i.outdated_run = w.run_id, NULL, w.fallback) AS fallback,
    iif(a.work_id, NULL, w.step) AS step,
    iif(a.work_id OR i.outdated_run = w.run_id, NULL, w.error_type) AS error_type,
    iif(a.work_id OR i.outdated_run = w.run_id, NULL, w.error) AS error,
    w.provisional, iif(a.work_id, NULL, w.version) AS version,
    w.finished_at, w.input_tokens, w.output_tokens, w.cached_tokens, w.cost_usd,
    w.seconds, i.work_id, w.content_id, w.occurrence, w.run_id, w.failing_since, w.deaths, w.deferrals,
    w.status AS work_status, iif(a.work_id, 'person', NULL) AS given_by,
    iif(a.work_id OR i.outdated_run = w.run_id OR w.output IS NULL, NULL, w.agreement) AS agreement,
    iif(a.work_id OR i.outdated_run = w.run_id OR w.output IS NULL, NULL, w.audit_id) AS audit_id,
    iif(w.audit_id IS NULL OR a.work_id OR i.outdated_run = w.run_id OR w.output IS NULL, NULL,
        (SELECT guesser FROM audits WHERE id = w.audit_id)) AS guessed_by{more}
FROM items i CROSS JOIN work w ON w.id = i.work_id LEFT JOIN answered a ON a.work_id = w.id"""

STORED_VIEW = f"CREATE VIEW results AS{_RESULTS.format(output='w.output', more='')}"


def as_json(output: str) -> str:
    """SQL for a stored output as JSON. Only batchrun's own connections can run it."""
    return f"iif(typeof({output}) = 'blob', vector_as_json({output}), {output})"


WORK_OUTPUT = as_json("work.output")


def read_vectors_as_json(db: sqlite3.Connection) -> None:
    """On this connection, `results.output` is always JSON, and `results.vector` has a vector's bytes.

    The view in the file cannot call Python, as other programs read it too. So a temporary one of the same
    name is put in front of it. A query of `work.output` or `main.results` has to use `as_json` itself.
    """
    db.create_function("vector_as_json", 1, jsontext.of_stored, deterministic=True)
    vector = "iif(a.work_id OR i.outdated_run = w.run_id OR typeof(w.output) != 'blob', NULL, w.output)"
    query = _RESULTS.format(output=as_json("w.output"), more=f", {vector} AS vector")
    db.execute(f"CREATE TEMP VIEW results AS {query}")
