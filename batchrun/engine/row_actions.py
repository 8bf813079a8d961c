"""What each row has done, and whether an action that it asks for now is one of those."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import jsontext
from ..checkpoint.actions import (
    Action,
    ActionState,
    ActionStore,
    Identity,
    content_idempotency_key,
    idempotency_key_from,
    step_idempotency_key,
)
from ..checkpoint.journal import Journal
from ..checkpoint.queue import QueuedItem
from ..errors import Failure
from ..files.likeness import by_column, changed_columns
from ..job.settings import OnChange
from ..review.text import one_line
from ..tasks.call import Call

_CHANGES_NAMED = 3


@dataclass(frozen=True)
class ActionRules:
    """What holds for every row of a run."""

    store: ActionStore
    journal: Journal
    job: str
    # The name from --batch, which sets its rows apart from all others.
    scope: str
    key_column: str | None
    on_change: OnChange
    # The errors that a person has answered, by naming the rows in `retry`.
    overruled: Collection[str]
    # The kind and name of each task, step and tool that acts in the job as it is today.
    names: Collection[tuple[str, str]]
    has_attachments: bool

    def new_idempotency_key(self, queued: QueuedItem) -> str:
        """For a row that nothing is known of."""
        if self.key_column is None or self.on_change == "act":
            return content_idempotency_key(self.job, self.scope, queued.digest, queued.occurrence)
        return idempotency_key_from(self.job, self.scope, "key", queued.key)


class RowActions:
    def __init__(self, rules: ActionRules, queued: QueuedItem) -> None:
        self._rules, self._queued = rules, queued
        self._identity = rules.store.identity(queued.row)
        self._actions = (
            {action.id: action for action in rules.store.actions(queued.row)} if self._identity else {}
        )
        # By id, the actions begun in this run, each with the call that it was part of.
        self.begun: dict[int, Call] = {}
        # The ids of those among them that are a `ctx.step` with a `confirm`.
        self.confirmable: set[int] = set()
        # The ids of those whose `confirm` was asked in this run, and could not tell.
        self.doubted: set[int] = set()
        # A Repeat, kept because a function may catch it and go on.
        self.repeat: Failure | None = None
        # A person's word covers only what they were asked about.
        self._answered = queued.error_type if queued.error_type in rules.overruled else None
        self._allowed = {held.name for held in self._with(ActionState.HELD) if self._answered == "Repeat"}

    def __iter__(self) -> Iterator[Action]:
        return iter(list(self._actions.values()))

    def get(self, action_id: int) -> Action:
        return self._actions[action_id]

    def _with(self, *states: ActionState) -> list[Action]:
        return [action for action in self if action.state in states]

    @property
    def doubt_is_overruled(self) -> bool:
        return self._answered == "InDoubt"

    @cached_property
    def idempotency_key(self) -> str:
        """The row's own. Its steps and actions make theirs from it."""
        for action in reversed(self._actions.values()):
            if not self.changes_since(action):
                return action.row_idempotency_key
        if self._identity and self._rules.on_change != "act":
            return self._identity.idempotency_key
        return self._rules.new_idempotency_key(self._queued)

    def standing(self) -> list[Action]:
        """The finished actions that would not be done again."""
        acts_again = self._rules.on_change == "act"
        return [a for a in self if a.has_happened and not (acts_again and self.changes_since(a))]

    def changes_since(self, action: Action) -> list[str]:
        """In words, how the row differs from what it was then."""
        queued = self._queued
        if (action.row, action.row_digest) == (queued.input, queued.digest):
            return []
        was, now = by_column(action.row), by_column(queued.input)
        if self._rules.has_attachments and was == now and action.row_digest != queued.digest:
            return ["an attachment"]
        return [f"{name}: {_shown(was[name])} -> {_shown(now[name])}" for name in changed_columns(was, now)]

    def find(self, wanted: Action, calls: Collection[Call]) -> Action | None:
        """The finished action that stands for this one, or None if it is to be done.

        `calls` are those that it is part of. Raises Failure where it is for a person to say.
        """
        earlier = [action for action in self if action.has_happened and self._has_name(action, wanted)]
        same = [action for action in earlier if _has_arguments(action, wanted)]
        if unchanged := [action for action in same if not self.changes_since(action)]:
            return unchanged[-1]
        if not earlier or self._rules.on_change == "act":
            return None
        if wanted.arguments_digest and same:
            return same[-1]
        others = [action for action in earlier if not self._is_part_of(action, calls)]
        if not others or self.failed_before(wanted):
            return None
        if self._rules.on_change == "keep":
            return others[-1]
        if wanted.name in self._allowed:
            return None
        raise self._hold(wanted, others[-1])

    def _has_name(self, action: Action, wanted: Action) -> bool:
        if (action.kind, action.name) == (wanted.kind, wanted.name):
            return True
        # The job may have renamed it, or have made its task into a step or a tool.
        is_gone = action.kind != "code" and (action.kind, action.name) not in self._rules.names
        return is_gone and (action.name == wanted.name or bool(action.code and action.code == wanted.code))

    def _is_part_of(self, action: Action, calls: Collection[Call]) -> bool:
        """Whether this very conversation or function has done or replayed it, and now asks for one more."""
        if not action.arguments_digest or self.changes_since(action):
            return False
        return any(action.step_name in call.taken or action.within in call.taken for call in calls)

    def failed_before(self, wanted: Action) -> bool:
        """A function may try again what it asked for beside its other actions, and what did not happen."""
        return wanted.kind == "code" and any(
            action.step_name == wanted.step_name and not self.changes_since(action)
            for action in self._with(ActionState.NOT_DONE)
        )

    def _hold(self, wanted: Action, earlier: Action) -> Failure:
        declined = [a for a in self._with(ActionState.DECLINED) if a.name == wanted.name]
        if "Repeat" not in self._rules.overruled and any(not self.changes_since(a) for a in declined):
            return Failure("Skip", "resolved by hand after Repeat")
        # A row has one question at a time.
        replaced = next(iter(self._with(ActionState.HELD) + declined), None)
        self._add(wanted, ActionState.HELD, replaced)
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(earlier.at))
        message = f"{describe(earlier)} was done on {when}"
        if wanted.arguments_digest:
            message += f", and now {describe(wanted)} is asked for"
        if changes := self.changes_since(earlier):
            more = ", ..." if len(changes) > _CHANGES_NAMED else ""
            message += f"; the row has changed since ({', '.join(changes[:_CHANGES_NAMED])}{more})"
        self.repeat = Failure("Repeat", f"{message}; it was not done again", step=wanted.label)
        return self.repeat

    def begin(self, wanted: Action) -> Action:
        """Record the intent. Another try at an action that did not happen keeps its idempotency key."""
        tries = [a for a in self._with(ActionState.NOT_DONE) if a.step_name == wanted.step_name]
        if tries:
            wanted = wanted._replace(idempotency_key=tries[-1].idempotency_key)
        held = [action for action in self._with(ActionState.HELD) if action.name == wanted.name]
        return self._add(wanted, ActionState.INTENDED, next(iter(held + tries), None))

    def _add(self, wanted: Action, state: ActionState, replaced: Action | None) -> Action:
        return self.put(
            wanted._replace(
                id=replaced.id if replaced else next(self._rules.store.action_ids),
                identity_id=self._identified().id,
                at=time.time(),
                state=state,
                idempotency_key=wanted.idempotency_key or self._unused_idempotency_key(wanted),
                row_idempotency_key=self.idempotency_key,
                row=self._queued.input,
                row_digest=self._queued.digest,
            )
        )

    def _unused_idempotency_key(self, wanted: Action) -> str:
        used = {action.idempotency_key for action in self if action.has_happened}
        key = step_idempotency_key(self.idempotency_key, wanted.step_name)
        while key in used:
            key = idempotency_key_from(key, "again")
        return key

    def _identified(self) -> Identity:
        if not self._identity:
            rules, queued = self._rules, self._queued
            self._identity = Identity(
                next(rules.store.identity_ids),
                rules.scope,
                None if rules.key_column is None else queued.key,
                rules.key_column,
                queued.content_id,
                queued.occurrence,
                self.idempotency_key,
            )
            rules.journal.put_identity(self._identity)
        return self._identity

    def put(self, action: Action) -> Action:
        action = self._actions[action.id] = action._replace(work_id=self._queued.work_id)
        self._rules.journal.put_action(action)
        return action


def _has_arguments(action: Action, wanted: Action) -> bool:
    # A model that asks twice for the same gets it once. A function that does so means it.
    is_same_time = wanted.kind != "code" or action.occurrence == wanted.occurrence
    return action.arguments_digest == wanted.arguments_digest and is_same_time


def describe(action: Action) -> str:
    if action.kind == "task":
        return "the action"
    if action.kind == "step":
        return f"the step {action.label}"
    arguments = action.input or ""
    if action.kind == "code":
        arguments = arguments[1:-1]
    return f"{action.label}({arguments[:500]})"


def _shown(value: Any) -> str:
    return one_line(repr(jsontext.as_text(value)), 80)
