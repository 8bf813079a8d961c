"""What the rows of a run share."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.journal import Journal
from ..checkpoint.kept_calls import KeptCalls
from ..feeds.feed import Feed
from ..limits.control import Control
from ..limits.pause import JobPause
from ..tasks.call import Call
from ..tasks.prompt.replies import StoredReplies
from .deadlines import Deadlines
from .meter import Meter
from .plan import Plan
from .row_actions import ActionRules


@dataclass(frozen=True)
class Run:
    plan: Plan
    feed: Feed
    control: Control
    pause: JobPause
    deadlines: Deadlines
    journal: Journal
    meter: Meter
    replies: StoredReplies
    action_rules: ActionRules
    # The numbers of the rows with an action that an earlier run did not see end.
    rows_in_doubt: Collection[int]
    # For `cached` fallbacks: given a key, a step and a time, the last good output since then.
    last_good_output: Callable[[str, str | None, float], str | None]
    # Answers a function's `ctx.step`.
    serve: Callable[[Call, Any], Awaitable[Any]]
    # True for `try` and `compare`, which take no action.
    is_rehearsal: bool
    kept_calls: KeptCalls = field(default_factory=KeptCalls)
