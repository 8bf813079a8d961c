"""What each row has done, and whether an action that it asks for now is one of those."""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import jsontext
from ..checkpoint.actions import (
    Action,
    ActionState,
    ActionStore,
    Identity,
)
from ..checkpoint.journal import Journal
from ..checkpoint.keys import idempotency_key_from, row_idempotency_key, step_idempotency_key
from ..checkpoint.queue import QueuedItem
from ..errors import Failure
from ..job.task_settings import OnChange
from ..sources.likeness import by_column, changed_columns
from ..tasks.call import Call
from ..text import one_line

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
    # Each task, step and tool that acts in the job as it is today: its code's digest, by its kind and name.
    codes: Mapping[tuple[str, str], str | None]
    has_attachments: bool
    approval_rules: str
    # Whether a person had denied any row's action when the run began.
    has_denials: bool

    def new_idempotency_key(self, queued: QueuedItem) -> str:
        """For a row that nothing is known of."""
        key = None if self.key_column is None or self.on_change == "act" else queued.key
        return row_idempotency_key(self.job, self.scope, key, queued.digest, queued.occurrence)


class RowActions:
    def __init__(self, rules: ActionRules, queued: QueuedItem) -> None:
        self._rules, self._queued = rules, queued
        self._identity = rules.store.identity(queued.row)
        self._actions = {action.id: action for action in rules.store.actions(queued.row)}
        # By id, the actions begun in this run, each with the call that it was part of.
        self.begun: dict[int, Call] = {}
        # The ids of those that have ended, though their call may go on.
        self.ended: set[int] = set()
        # The ids of those that are a `ctx.step` with a `confirm`.
        self.confirmable: set[int] = set()
        # The ids of those whose `confirm` was asked in this run, and could not tell.
        self.doubted: set[int] = set()
        # A Repeat, kept because a function may catch it and go on.
        self.repeat: Failure | None = None
        # A person's word covers only what they were asked about.
        self._answered = queued.error_type if queued.error_type in rules.overruled else None
        self._allowed = {held.name for held in self._with(ActionState.HELD) if self._answered == "Repeat"}
        # For a step with `for_each`, that is all of its elements.
        self._allowed_steps = frozenset(self._allowed)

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
        changed = changed_columns(was, now, self._rules.key_column)
        return [f"{name}: {_shown(was[name])} -> {_shown(now[name])}" for name in changed]

    def find(self, wanted: Action, calls: Collection[Call]) -> Action | None:
        """The finished action that stands for this one, or None if it is to be done.

        `calls` are those that it is part of. Raises Failure where it is for a person to say.
        """
        finished = [action for action in self if action.has_happened]
        if wanted.is_for_element:
            finished = self._without_other_elements(finished, wanted, calls)
        named = [action for action in finished if self._has_name(action, wanted)]
        same = [action for action in named if _has_arguments(action, wanted)]
        if unchanged := [action for action in same if not self.changes_since(action)]:
            return unchanged[-1]
        if self._rules.on_change == "act":
            return None
        # The row has changed, but what is asked for has not. An element's step reads the row as well.
        if same and wanted.arguments_digest and not wanted.is_for_element:
            return same[-1]
        suspects = named or [action for action in finished if self._may_be_renamed(action, wanted)]
        repeated = [action for action in suspects if not self._is_part_of(action, calls)]
        if not repeated:
            return None
        if self.failed_before(wanted) and not any(map(self.changes_since, repeated)):
            return None
        if wanted.name in self._allowed or (wanted.is_for_element and wanted.name in self._allowed_steps):
            return None
        can_keep = same if wanted.is_for_element else named
        if (can_keep and self._rules.on_change == "keep") or self._was_answered(wanted, ActionState.WAIVED):
            return repeated[-1]
        if self._was_answered(wanted, ActionState.DECLINED):
            raise Failure("Skip", "resolved by hand after Repeat")
        raise self._hold(wanted, repeated[-1])

    def _without_other_elements(
        self, finished: list[Action], wanted: Action, calls: Collection[Call]
    ) -> list[Action]:
        """An element that has left the list stays, unless this one has acted: it may be this one, respelt."""
        if own := [a for a in finished if _has_arguments(a, wanted) and self._has_name(a, wanted)]:
            return own
        return [
            action
            for action in finished
            if not (action.is_for_element and any(action.step_name in call.inner_steps for call in calls))
        ]

    def _is_gone(self, action: Action) -> bool:
        """Whether the job no longer has it. Only running a function tells which `ctx.step`s that has."""
        return action.kind != "code" and (action.kind, action.name) not in self._rules.codes

    def _has_name(self, action: Action, wanted: Action) -> bool:
        if (action.kind, action.name) == (wanted.kind, wanted.name):
            return True
        # The job may have renamed it, or have made its task into a step or a tool.
        return self._is_gone(action) and (action.name == wanted.name or _has_code(action, wanted))

    def _may_be_renamed(self, action: Action, wanted: Action) -> bool:
        """An action that has taken another's place in the job may well do the same thing."""
        if action.kind == "code":
            is_replaced = _has_code(action, wanted)
        else:
            lives_on = action.code is not None and action.code in self._rules.codes.values()
            is_replaced = self._is_gone(action) and not lives_on
        return is_replaced and self._rules.store.came_after(wanted, action)

    def _was_answered(self, wanted: Action, state: ActionState) -> bool:
        """By `resolve`, for the row as it is now. Naming the row in `retry` asks the question again."""
        answers = (action for action in self._with(state) if action.name == wanted.name)
        return "Repeat" not in self._rules.overruled and any(not self.changes_since(a) for a in answers)

    def _is_part_of(self, action: Action, calls: Collection[Call]) -> bool:
        """Whether this very conversation or function has done or replayed it, and now asks for one more."""
        if not action.arguments_digest or self.changes_since(action):
            return False
        return any(
            action.step_name in call.inner_steps or action.within in call.inner_steps for call in calls
        )

    def failed_before(self, wanted: Action) -> bool:
        """A function may try again what it asked for beside its other actions, and what did not happen."""
        return wanted.kind == "code" and any(
            action.step_name == wanted.step_name and not self.changes_since(action)
            for action in self._with(ActionState.NOT_DONE)
        )

    def _hold(self, wanted: Action, earlier: Action) -> Failure:
        # A row has one question at a time.
        self._add(wanted, ActionState.HELD, next(iter(self._with(ActionState.HELD)), None))
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(earlier.at))
        message = f"not done again: {describe(earlier)} was done on {when}"
        if wanted.step_name != earlier.step_name:
            message += f", and now {describe(wanted)} is asked for"
        if changes := self.changes_since(earlier):
            more = ", ..." if len(changes) > _CHANGES_NAMED else ""
            message += f"; the row has changed since ({', '.join(changes[:_CHANGES_NAMED])}{more})"
        self.repeat = Failure("Repeat", message, step=wanted.label)
        return self.repeat

    def _about(self, wanted: Action, *states: ActionState) -> list[Action]:
        """The records of this very action, for the row as it is now."""
        return [
            action
            for action in self._with(*states)
            if (action.kind, action.step_name) == (wanted.kind, wanted.step_name)
            and not self.changes_since(action)
        ]

    def denial_of(self, wanted: Action) -> Action | None:
        """Naming a row that has ended in `retry` asks the question again."""
        if "NeedsApproval" in self._rules.overruled and self._queued.work_status != "pending":
            return None
        return next(iter(self._about(wanted, ActionState.DENIED)), None)

    def use_approval(self, wanted: Action) -> bool:
        """Whether a person has approved just this. Their word holds until it has happened."""
        for action in self._about(wanted, ActionState.APPROVED, ActionState.NOT_DONE):
            if action.approval_digest == wanted.approval_digest:
                # They were asked only once any `Repeat` had been settled.
                if action.state is ActionState.APPROVED:
                    self._allowed.add(action.name)
                return True
        return False

    def ask(self, wanted: Action) -> None:
        """Put it to a person. A row has one question at a time, and the same one keeps its record."""
        wanted = wanted._replace(approval_rules=self._rules.approval_rules)
        for asked in self._about(wanted, ActionState.ASKED):
            if asked.approval_digest == wanted.approval_digest:
                self.put(asked._replace(approval_rules=wanted.approval_rules))
                return
        # Approvals of other arguments stay, for a tool that is safe to repeat and so may be run again.
        earlier = self._with(ActionState.ASKED, ActionState.HELD) + [
            action for action in self._questions_about(wanted) if action.step_name == wanted.step_name
        ]
        # A denial that is asked about again is gone, though another question's record may be the one to use.
        for denial in self._about(wanted, ActionState.DENIED):
            self.put(denial._replace(state=ActionState.NOT_DONE, approval_digest=None))
        self._add(wanted, ActionState.ASKED, next(iter(earlier), None))

    def _questions_about(self, wanted: Action) -> list[Action]:
        """Those that its own record takes the place of, the most fitting first."""
        unused = self._with(ActionState.HELD, ActionState.APPROVED, ActionState.ASKED)
        found = [action for action in unused if action.name == wanted.name]
        found += self._about(wanted, ActionState.DENIED)
        return sorted(found, key=lambda action: action.step_name != wanted.step_name)

    def begin(self, wanted: Action) -> Action:
        """Record the intent. Another try at an action that did not happen keeps its idempotency key."""
        tries = [a for a in self._with(ActionState.NOT_DONE) if a.step_name == wanted.step_name]
        if tries:
            wanted = wanted._replace(idempotency_key=tries[-1].idempotency_key)
        action = self._add(
            wanted, ActionState.INTENDED, next(iter(self._questions_about(wanted) + tries), None)
        )
        self.ended.discard(action.id)
        return action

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
        if action.has_happened:  # a person's word is good for one action
            self._allowed.discard(action.name)
            self._void_approvals(action)
        return action

    def _void_approvals(self, done: Action) -> None:
        """Whoever gave one that is still unused did not know that this would be done."""
        for action in self._with(ActionState.APPROVED, ActionState.NOT_DONE):
            if action.approval_digest and action.name == done.name:
                self.put(action._replace(state=ActionState.NOT_DONE, approval_digest=None))


def _has_code(action: Action, wanted: Action) -> bool:
    return action.code is not None and action.code == wanted.code


def _has_arguments(action: Action, wanted: Action) -> bool:
    # A model that asks twice for the same gets it once. A function or a list that does so means it.
    is_same_time = wanted.kind == "tool" or action.occurrence == wanted.occurrence
    return action.arguments_digest == wanted.arguments_digest and is_same_time


def describe(action: Action) -> str:
    if action.kind == "task":
        return "the action"
    if action.is_for_element and action.input:
        return f"the step {action.label} for {_shown(jsontext.loads(action.input)['item'])}"
    if action.kind == "step":
        return f"the step {action.label}"
    arguments = action.input or ""
    if action.kind == "code":
        arguments = arguments[1:-1]
    return f"{action.label}({arguments[:500]})"


def _shown(value: Any) -> str:
    return one_line(repr(jsontext.as_text(value)), 80)
