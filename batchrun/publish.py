"""A batch's own files: its results, its failures and its summary."""

import json
import logging

from .checkpoint import outcomes
from .checkpoint.batches import StoredBatch, update_batch
from .checkpoint.database import Checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.outcomes import Totals
from .delivery import Delivery
from .errors import WriteError
from .exports import export_to
from .job.locations import Url
from .review.summary import Summary, batch_files, summarize
from .sinks.atomic import replacing
from .sinks.failures import write_failures
from .sinks.registry import sink_for
from .workspaces.kept import write_kept


def publish(
    folder: JobFolder,
    db: Checkpoint,
    batch: StoredBatch,
    totals: Totals,
    *,
    delivery: Delivery | None = None,
    url: Url | None = None,
) -> Summary:
    """Write the files that are missing or stale. Notes that a person made in a current one stay.

    `url` is the batch's output, if that is one. Only a run gives it, having made sure that it can be written.
    """
    paths, is_stale = batch_files(folder, batch), batch.files_stamp != totals.stamp
    if is_stale or not paths["failures"].exists():
        failed = outcomes.results(db, batch, "failed") if totals.counts["failed"] else ()
        rejected = outcomes.rejected_answers(db, batch) if totals.counts["failed"] else None
        with replacing(paths["failures"]) as file:
            write_failures(file, failed, batch.layout, rejected)
    if batch.workspace and write_kept(db, batch):
        is_stale = True  # The results name each patch, and one that has been committed moves.
    escaped = batch.escaped if sink_for(paths["results"]).escapes_formulas else 0
    if is_stale or escaped is None or not paths["results"].exists():
        escaped = export_to(paths["results"], db, batch)
    batch = update_batch(db, batch, files_stamp=totals.stamp, escaped=escaped)
    output = url or paths.get("output")
    if output and (in_output := export_to(output, db, batch)) > escaped:
        batch = update_batch(db, batch, escaped=in_output)
    if delivery:
        batch = delivery.catch_up(db, batch)
    elif batch.results_table:
        try:
            batch = Delivery(folder, batch.results_table).catch_up(db, batch)
        except WriteError as error:
            # A person's word has been recorded, and that is what their command was for.
            logging.getLogger("batchrun").warning(f"{error} {error.remedy}.")
            batch = update_batch(db, batch, table_writes=None)
    summary = summarize(folder, db, batch, totals)
    with replacing(paths["summary"]) as file:
        file.write(json.dumps(summary, indent=2) + "\n")
    return summary
