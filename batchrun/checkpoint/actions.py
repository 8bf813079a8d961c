"""The record of actions, and of the rows that they belong to."""

import enum
import functools
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from .. import jsontext
from .database import Checkpoint


class ActionState(enum.StrEnum):
    # It was about to begin, and has not been seen to end.
    INTENDED = "intended"
    DONE = "done"
    # It is done by the word of `confirm` or a person, so there is no output to check.
    CONFIRMED = "confirmed"
    NOT_DONE = "not done"
    # It waits for a person's word.
    HELD = "held"
    # A person has said to leave it undone.
    DECLINED = "declined"
    # A person has said that the earlier action of its name stands for it.
    WAIVED = "waived"
    # It waits for approval.
    ASKED = "asked"
    APPROVED = "approved"
    DENIED = "denied"


MAY_HAVE_HAPPENED = "state IN ('intended', 'done', 'confirmed')"


def rows_with(state: ActionState) -> str:
    """A query for the rows in hand that have an action in this state."""
    return f"SELECT links.row FROM actions JOIN links USING (identity_id) WHERE state = '{state}'"


class Identity(NamedTuple):
    id: int
    scope: str
    key: str | None
    key_column: str | None
    content_id: int
    occurrence: int
    idempotency_key: str


class Action(NamedTuple):
    """See the table `actions`. One that is only asked for has the defaults."""

    kind: str
    name: str
    label: str
    arguments_digest: str = ""
    occurrence: int = 1
    within: str | None = None
    code: str | None = None
    input: str | None = None
    fallback: str | None = None
    rests_on: str = ""
    id: int = 0
    identity_id: int = 0
    work_id: int | None = None
    at: float = 0.0
    state: ActionState = ActionState.NOT_DONE
    idempotency_key: str = ""
    row_idempotency_key: str = ""
    row: str = ""
    row_digest: bytes = b""
    output: str | None = None
    approval_digest: str | None = None
    approval_rules: str | None = None
    reason: str | None = None
    answer: str | None = None

    @property
    def has_happened(self) -> bool:
        return self.state in (ActionState.DONE, ActionState.CONFIRMED)

    @property
    def is_for_element(self) -> bool:
        """Of a step with `for_each`. Its arguments are the element."""
        return self.kind == "step" and bool(self.arguments_digest)

    @property
    def step_name(self) -> str:
        """What the step around it is recorded as."""
        if not self.arguments_digest:
            return self.name
        return f"{self.name}:{self.arguments_digest}:{self.occurrence}"


def _put(table: str, fields: tuple[str, ...]) -> str:
    return f"INSERT OR REPLACE INTO {table} ({', '.join(fields)}) VALUES ({', '.join('?' * len(fields))})"


PUT_IDENTITY = _put("identities", Identity._fields)
PUT_ACTION = _put("actions", Action._fields)


def has_acted(db: Checkpoint, scope: str) -> bool:
    query = f"""SELECT 1 FROM actions JOIN identities ON identities.id = identity_id
        WHERE scope = ? AND {MAY_HAVE_HAPPENED}"""
    return db.has(query, (scope,))


def is_on_record(db: Checkpoint, kind: str, name: str, code: str | None) -> bool:
    """Whether any row has taken this action, under this name or another."""
    return db.has("SELECT 1 FROM actions WHERE (kind = ? AND name = ?) OR code = ?", (kind, name, code))


def set_code(db: Checkpoint, kind: str, name: str, code: str | None) -> None:
    db.execute(
        "UPDATE actions SET code = ?3 WHERE kind = ?1 AND name = ?2 AND code IS NOT ?3", (kind, name, code)
    )


class ActionStore:
    """Reads what the rows in hand have done. `identities.link_rows` must have run."""

    def __init__(self, db: Checkpoint) -> None:
        self._db = db
        self.knows_rows = db.has("SELECT 1 FROM links")
        # The journal writes later and in groups, so ids are given out here.
        self.identity_ids = itertools.count(self._next_id("identities"))
        self.action_ids = itertools.count(self._next_id("actions"))

    def _next_id(self, table: str) -> int:
        return int(self._db.execute(f"SELECT coalesce(max(id), 0) + 1 FROM {table}").fetchone()[0])

    def rows_in_doubt(self) -> set[int]:
        found = self._db.execute(rows_with(ActionState.INTENDED)) if self.knows_rows else ()
        return {row for (row,) in found}

    def link_to(self, batch_id: int, work_ids: Collection[int]) -> None:
        """For rows that are to run a second time in this run, so that they find what they did the first."""
        with self._db.transaction():
            self._db.execute(
                """INSERT OR IGNORE INTO links (identity_id, row)
                SELECT identity_id, items.row
                FROM actions CROSS JOIN items INDEXED BY items_by_work USING (work_id)
                WHERE batch_id = ? AND work_id IN (SELECT value FROM json_each(?))""",
                (batch_id, jsontext.dumps(list(work_ids))),
            )
        self.knows_rows = self._db.has("SELECT 1 FROM links")

    def has_denials(self) -> bool:
        return self.knows_rows and self._db.has(rows_with(ActionState.DENIED))

    @functools.cached_property
    def _times(self) -> dict[tuple[str, str], tuple[float, float]]:
        query = "SELECT kind, name, min(at), max(at) FROM actions GROUP BY 1, 2"
        return {(kind, name): (first, last) for kind, name, first, last in self._db.execute(query)}

    def came_after(self, later: Action, earlier: Action) -> bool:
        """Whether no row took an action of the one name until the last of the other name was taken."""
        first, _ = self._times.get((later.kind, later.name), (math.inf, 0))
        return first > self._times.get((earlier.kind, earlier.name), (0, math.inf))[1]

    def identity(self, row: int) -> Identity | None:
        """A row has several where it was edited before its input had a key. This is the latest."""
        if not self.knows_rows:
            return None
        query = f"""SELECT {", ".join(Identity._fields)} FROM links CROSS JOIN identities ON id = identity_id
            WHERE row = ? AND NOT is_guess ORDER BY id DESC"""
        return next(map(Identity._make, self._db.execute(query, (row,)).fetchall()), None)

    def actions(self, row: int) -> list[Action]:
        """The earliest first."""
        if not self.knows_rows:
            return []
        query = f"""SELECT {", ".join(Action._fields)} FROM actions
            WHERE identity_id IN (SELECT identity_id FROM links WHERE links.row = ?) ORDER BY +id"""
        found = map(Action._make, self._db.execute(query, (row,)))
        return [action._replace(state=ActionState(action.state)) for action in found]
