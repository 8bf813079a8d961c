"""The checkpoint's tables. Comments inside a statement are kept, so `.schema` explains itself."""

import sqlite3

from .results_view import STORED_VIEW

FORMAT_VERSION = 2

_SCHEMA = """
CREATE TABLE owner (
    -- What this job's name belongs to. It has one row at most.
    file TEXT,                 -- the job file; null for a job that has none
    relative_file TEXT,        -- the same from the state folder, so that the two can move together
    traits TEXT                -- JSON: digests of the prompts and code of a library job that has no name
);

CREATE TABLE tasks (
    version TEXT PRIMARY KEY,
    fingerprint TEXT UNIQUE,   -- null for a task from format 1, until it runs again
    parts TEXT NOT NULL,       -- JSON: a digest of each part, to say what changed
    model TEXT,
    description TEXT,
    output_schema TEXT,        -- JSON: what a person's answer has to fit
    has_attachments INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE lineages (
    -- Batches that share their results. --redo and --batch each start one.
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,        -- from --batch, else ''
    version TEXT NOT NULL,     -- the task that it began with
    kept_for TEXT,             -- the task under which --keep let older results stand
    is_open_redo INTEGER NOT NULL DEFAULT 0,  -- a redo that no run has reported complete
    replays_from INTEGER NOT NULL DEFAULT 0   -- for the batches of that redo
);

CREATE TABLE batches (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE, -- the id that people see
    lineage_id INTEGER NOT NULL REFERENCES lineages,
    input_digest TEXT NOT NULL,
    input_path TEXT,
    layout TEXT NOT NULL,      -- JSON: the input's format and columns
    reused INTEGER NOT NULL DEFAULT 0,
    job TEXT,                  -- JSON: where the job's settings come from
    version TEXT,              -- the task of its last run
    replays_from INTEGER NOT NULL DEFAULT 0,  -- it wants fresher replies than those of runs before this one
    fields TEXT NOT NULL DEFAULT '[]',  -- JSON: the output's declared fields
    output_path TEXT,
    results_table TEXT,        -- JSON: where results.table was in its last run
    table_writes INTEGER,      -- the rows that its last command wrote there; null while some may be missing
    workspace TEXT,            -- task.workspace in its last run
    state TEXT NOT NULL DEFAULT 'partial'
        CHECK (state IN ('running', 'complete', 'partial', 'stopped', 'interrupted')),
    stop_reason TEXT,
    stop_message TEXT,
    stop_setting TEXT,         -- KEY=VALUE that gets past the last stop
    signature TEXT,            -- of every setting in its last run
    files_stamp TEXT,          -- of the outcomes that its files show
    is_exact INTEGER NOT NULL DEFAULT 0,  -- results.exact in its last run
    explode TEXT,              -- results.explode in its last run
    cascade_target REAL,       -- task.cascade.agreement in its last run
    escaped INTEGER,           -- the cells that got a ' in its results; null until they are written that way
    created_at REAL NOT NULL,
    used_at REAL NOT NULL,
    UNIQUE (lineage_id, input_digest)
);

CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    batch_id INTEGER REFERENCES batches,  -- null once that is pruned, and for `compare`
    command TEXT NOT NULL,
    started_at REAL NOT NULL,
    ended_at REAL,             -- null while it runs, and for good if it was killed
    in_flight TEXT,            -- JSON: the work with a call under way
    input_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,  -- part of input_tokens
    cost_usd REAL,                             -- null where no price is known
    unconfirmed_usd REAL NOT NULL DEFAULT 0,   -- a guess, for calls that were cut off or are in flight
    dearest_usd REAL NOT NULL DEFAULT 0,       -- of one call
    replayed INTEGER NOT NULL DEFAULT 0        -- model calls that a stored reply made needless
);

CREATE TABLE contents (
    id INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    input TEXT NOT NULL        -- JSON: the row as the task sees it
);

CREATE TABLE work (
    -- One occurrence of one row's content, and its outcome. Batches share it.
    id INTEGER PRIMARY KEY,
    lineage_id INTEGER NOT NULL REFERENCES lineages,
    content_id INTEGER NOT NULL REFERENCES contents,
    occurrence INTEGER,        -- null for a row that was turned away as it was read
    status TEXT NOT NULL DEFAULT 'pending' CHECK (
        status = 'pending' OR status = 'succeeded' OR status = 'retried'
        OR status = 'failed' OR status = 'skipped'),
    attempts INTEGER NOT NULL DEFAULT 0,
    fallback TEXT,
    step TEXT,
    error_type TEXT CHECK ((error_type IS NOT NULL) = (status = 'failed' OR status = 'skipped')),
    error TEXT,
    provisional INTEGER NOT NULL DEFAULT 0,  -- a failure that could pass, or a value or cached result
    version TEXT,
    run_id INTEGER REFERENCES runs,
    failing_since INTEGER REFERENCES runs,
    finished_at REAL,
    input_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    cost_usd REAL,
    seconds REAL,                            -- that its calls took in all, without the waits
    pruned_key TEXT,           -- its key in a batch that is gone, for `cached`
    deaths INTEGER NOT NULL DEFAULT 0,       -- runs that died with it in flight
    deferrals INTEGER NOT NULL DEFAULT 0,    -- runs that stopped over it; it goes last
    agreement REAL,                          -- the share of task.samples that gave the output
    audit_id INTEGER REFERENCES audits,      -- for a cascade's guess, the audit that certified it
    -- JSON, or for a vector that came as 32-bit floats, a BLOB of them in little-endian order.
    -- It comes last, as SQLite reads through a long value to reach the columns after it.
    output TEXT CHECK ((output IS NOT NULL) = (status = 'succeeded' OR status = 'retried')),
    UNIQUE (lineage_id, content_id, occurrence)
);

CREATE TABLE items (
    batch_id INTEGER NOT NULL REFERENCES batches,
    row INTEGER NOT NULL,
    line INTEGER NOT NULL,
    key TEXT NOT NULL,
    work_id INTEGER NOT NULL REFERENCES work,
    input TEXT,                -- JSON, only where this batch spells the content another way, or it is fixed
    ignored TEXT,              -- JSON: the columns in input.ignore
    outdated_run INTEGER,      -- a provisional outcome from this run does not count here
    PRIMARY KEY (batch_id, row)
) WITHOUT ROWID;

CREATE INDEX items_by_work ON items (work_id);

CREATE TABLE fixes (
    -- Rows as a person edited them. The row as it came stays in contents, and is still its identity.
    content_id INTEGER NOT NULL REFERENCES contents,
    occurrence INTEGER NOT NULL,
    input TEXT NOT NULL,       -- JSON
    PRIMARY KEY (content_id, occurrence)
);

CREATE TABLE answers (
    -- Results that people have given. These outlive every batch.
    id INTEGER PRIMARY KEY,
    scope TEXT NOT NULL,       -- the name from --batch, else ''
    content_id INTEGER NOT NULL REFERENCES contents,  -- of the row as it was last seen
    occurrence INTEGER,
    input TEXT NOT NULL,       -- JSON: that row, with the columns that it has had before
    layout TEXT NOT NULL,      -- a digest of the format and the columns that it was last seen with
    output TEXT NOT NULL,      -- JSON
    replaced TEXT,             -- JSON: what the task had given
    at REAL NOT NULL
);

CREATE INDEX answers_by_content ON answers (content_id);

CREATE TABLE answered (
    -- The work whose outcome an answer overrules, with the latest wording of it that its task allows.
    work_id INTEGER PRIMARY KEY REFERENCES work,
    answer_id INTEGER NOT NULL REFERENCES answers,
    output TEXT NOT NULL,
    at REAL NOT NULL
);

CREATE INDEX answered_by_answer ON answered (answer_id);

CREATE TABLE steps (
    -- The finished pieces of an item.
    id INTEGER PRIMARY KEY,
    work_id INTEGER NOT NULL REFERENCES work,
    version TEXT,
    at REAL NOT NULL,
    name TEXT NOT NULL,        -- with its arguments' digest and its occurrence
    kind TEXT NOT NULL,        -- step, turn, review, tool, or code for ctx.step
    label TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state = 'done' OR state = 'failed'),
    basis TEXT NOT NULL,       -- a digest of what led to it
    input TEXT,                -- JSON
    output TEXT,               -- JSON; the error, if it failed
    fallback TEXT,
    provisional INTEGER NOT NULL,
    UNIQUE (work_id, name)
);

CREATE TABLE snapshots (
    -- What a row has done in its workspace.
    work_id INTEGER NOT NULL REFERENCES work,
    -- After its last step; at its end; or that of an earlier outcome, which has come with a person's answer.
    stage TEXT NOT NULL CHECK (stage IN ('step', 'outcome', 'answer')),
    run_id INTEGER NOT NULL REFERENCES runs,
    kind TEXT NOT NULL,        -- task.workspace
    base TEXT,                 -- the last commit that a patch is known to hold for; null once it is merged
    content BLOB NOT NULL,     -- a patch or a tar archive; empty if nothing was changed
    PRIMARY KEY (work_id, stage)
);

CREATE TABLE calls (
    -- Accepted replies of models. Equal requests have one each, for the row and step that last used it.
    id INTEGER PRIMARY KEY,
    request BLOB NOT NULL,     -- a digest of the request, and of the name from --batch
    key TEXT NOT NULL,
    step TEXT NOT NULL,
    row INTEGER NOT NULL,
    work_id INTEGER REFERENCES work,          -- null once that is pruned, or if only `compare` has used it
    run_id INTEGER NOT NULL REFERENCES runs,  -- that paid for it
    receipt TEXT,              -- JSON: the tokens and seconds that it took; null if it is from format 1
    text TEXT,                 -- a vector is as in work.output
    turn TEXT,                 -- JSON: an agent's messages, or a cascade's guess
    output_of INTEGER REFERENCES work,        -- in place of text, for a vector that is this work's output
    CHECK ((text NOT NULL) + (turn NOT NULL) + (output_of NOT NULL) = 1),
    UNIQUE (request, key, step)
);

CREATE INDEX calls_by_output ON calls (output_of) WHERE output_of NOT NULL;

CREATE TRIGGER keep_reply_of_changed_work BEFORE UPDATE OF output ON work WHEN old.output NOT NULL BEGIN
    UPDATE calls SET text = old.output, output_of = NULL WHERE output_of = old.id;
END;

CREATE TRIGGER keep_reply_of_deleted_work BEFORE DELETE ON work WHEN old.output NOT NULL BEGIN
    UPDATE calls SET text = old.output, output_of = NULL WHERE output_of = old.id;
END;

CREATE TABLE audits (
    -- A cascade's guesses, checked against the job's model on a random sample of them.
    id INTEGER PRIMARY KEY,
    batch_id INTEGER REFERENCES batches,  -- that it was drawn for; null once that may have another
    settings TEXT NOT NULL,    -- a digest of the task and task.cascade
    guesser TEXT NOT NULL,     -- task.cascade.first
    rate REAL NOT NULL,        -- each guess's chance of being in the sample
    tolerance INTEGER NOT NULL,  -- guesses are accepted, surest first, until more than this many are wrong
    is_over INTEGER NOT NULL DEFAULT 0,
    most_wrong INTEGER,        -- once it is over: the confidence bound on the wrong ones that it accepted
    calls_per_guess REAL       -- the calls that each has saved: under 1 if `dedupe` would have shared some
);

CREATE TABLE guesses (
    -- What an audit is about. Once it is over, only its sample stays.
    audit_id INTEGER NOT NULL REFERENCES audits,
    rank INTEGER NOT NULL,     -- the surest is first
    work_id INTEGER NOT NULL REFERENCES work,
    output TEXT NOT NULL,      -- JSON
    is_sampled INTEGER NOT NULL,
    PRIMARY KEY (audit_id, work_id)
) WITHOUT ROWID;

CREATE TABLE identities (
    -- A row that has begun an action, followed through edits to it and to the input's settings.
    id INTEGER PRIMARY KEY,
    scope TEXT NOT NULL,       -- the name from --batch, else ''
    key TEXT,                  -- null while it has only been in inputs with no key
    key_column TEXT,           -- '' where format 1 did not record it
    content_id INTEGER NOT NULL REFERENCES contents,  -- as it was last seen
    occurrence INTEGER NOT NULL,
    idempotency_key TEXT NOT NULL
);

CREATE INDEX identities_by_key ON identities (scope, key);

CREATE INDEX identities_by_content ON identities (content_id);

CREATE TABLE actions (
    -- What was done with `idempotent: false`, or put to a person with `approve`. These outlive every batch.
    id INTEGER PRIMARY KEY,
    identity_id INTEGER NOT NULL REFERENCES identities,
    work_id INTEGER REFERENCES work,  -- that last had to do with it; null once that is pruned
    at REAL NOT NULL,
    kind TEXT NOT NULL,        -- task, step, tool, or code for ctx.step
    name TEXT NOT NULL,
    arguments_digest TEXT NOT NULL,  -- or its element's; '' for a task or a plain step, known by its name
    occurrence INTEGER NOT NULL,
    label TEXT NOT NULL,       -- of what ran it, which may be a fallback
    within TEXT,               -- the task, step or tool that it is part of
    code TEXT,                 -- a digest of its function's name or its command, to know it under a new name
    state TEXT NOT NULL CHECK (
        state IN ('intended', 'done', 'confirmed', 'not done', 'held', 'declined', 'waived',
            'asked', 'approved', 'denied')),
    idempotency_key TEXT NOT NULL,
    row_idempotency_key TEXT NOT NULL,
    row TEXT NOT NULL,         -- JSON: the row as it was
    row_digest BLOB NOT NULL,
    input TEXT,                -- JSON: its arguments, or the outputs of the steps before it
    output TEXT,               -- JSON
    fallback TEXT,
    rests_on TEXT NOT NULL,    -- the fallbacks that gave the steps before it
    approval_digest TEXT,      -- of what a person was asked to approve
    approval_rules TEXT,       -- a digest of the job's `approve` settings when they were asked
    reason TEXT,               -- that they gave for denying it
    answer TEXT                -- JSON: a person's answer to the row, if that is what has settled it
);

CREATE INDEX actions_by_identity ON actions (identity_id);

CREATE INDEX actions_by_work ON actions (work_id);

CREATE TABLE submissions (
    -- Requests handed to a provider's batch API, until its results are fetched.
    token TEXT PRIMARY KEY,    -- in each request's custom_id
    address TEXT NOT NULL,
    size INTEGER NOT NULL,
    intended_at REAL NOT NULL,
    remote_id TEXT             -- null until the provider is known to have it
);

CREATE TABLE submitted (
    work_id INTEGER PRIMARY KEY REFERENCES work,
    token TEXT NOT NULL,
    version TEXT NOT NULL,
    sent_as INTEGER,           -- the work in its custom_id, where a changed row has taken the request over
    request BLOB,              -- as in calls
    estimate_usd REAL NOT NULL,
    status INTEGER,            -- HTTP; null until the reply is fetched
    reply TEXT                 -- JSON, kept until it has been judged
);

CREATE INDEX submitted_by_token ON submitted (token);

CREATE TABLE remote_files (
    -- What a submission has left with the provider. Each is deleted there once the submission is closed.
    address TEXT NOT NULL,
    path TEXT NOT NULL,
    token TEXT NOT NULL,
    PRIMARY KEY (address, path)
);

CREATE TABLE request_forms (
    -- The plainer form that a server wants a task's requests in, for runs that submit with no live call.
    address TEXT NOT NULL,
    version TEXT NOT NULL,
    form TEXT NOT NULL,        -- JSON
    PRIMARY KEY (address, version)
);

CREATE TABLE queue_limits (
    -- How many requests to submit at a time, where a provider's queue has been full.
    address TEXT NOT NULL,
    model TEXT NOT NULL,
    size INTEGER NOT NULL,
    learnt_at REAL NOT NULL,
    PRIMARY KEY (address, model)
);

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs,
    work_id INTEGER REFERENCES work,
    key TEXT,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    step TEXT NOT NULL,        -- 'task', or the name of a step, tool or fallback
    action TEXT NOT NULL,
    attempt INTEGER,
    error_type TEXT,
    rule TEXT,
    seconds REAL,              -- how long the call took
    wait REAL,
    message TEXT,
    traceback TEXT,
    decision TEXT,             -- after a failure: retry, wait, fall back, fail, skip, stop, ask and so on
    answer TEXT                -- that was rejected, or as JSON, the result that a person's word did away with
);

CREATE INDEX events_by_work ON events (work_id)
"""


def create_missing(db: sqlite3.Connection) -> None:
    """Make each table, index, trigger and view that the database lacks."""
    present = {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master")}
    for statement in [*map(str.strip, _SCHEMA.split(";\n\n")), STORED_VIEW]:
        if statement not in present:
            db.execute(statement)
