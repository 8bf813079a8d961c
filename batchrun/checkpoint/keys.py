"""The keys that batchrun makes up. They have been given out, so their formulas must never change."""

import hashlib

# SQL for what names a row of an input that has no key.
CONTENT_KEY = "lower(hex(substr(digest, 1, 6))) || iif(occurrence > 1, '-' || occurrence, '')"


def idempotency_key_from(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:32]


def content_idempotency_key(job: str, scope: str, digest: bytes, occurrence: int) -> str:
    """For a row that is known by its content. Format 1 gave every row this one."""
    return idempotency_key_from(job, scope, str(occurrence), digest.hex())


def row_idempotency_key(job: str, scope: str, key: str | None, digest: bytes, occurrence: int) -> str:
    if key is None:
        return content_idempotency_key(job, scope, digest, occurrence)
    return idempotency_key_from(job, scope, "key", key)


def step_idempotency_key(row_key: str, step_name: str) -> str:
    return row_key if step_name == "task" else idempotency_key_from(row_key, step_name)
