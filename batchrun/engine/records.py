"""The steps on record for one item, and which of them still hold."""

from collections.abc import Iterator

from ..checkpoint.journal import Journal
from ..checkpoint.queue import QueuedItem
from ..checkpoint.steps import StepRecord


class Records:
    def __init__(self, journal: Journal, queued: QueuedItem) -> None:
        self._journal, self._work_id = journal, queued.work_id
        self._steps: dict[str, StepRecord] = {}
        self._used: set[str] = set()
        self.all_hold = True
        for step, is_current in journal.steps(queued.work_id):
            if is_current and _still_holds(step, queued):
                self._steps[step.name] = step
            else:
                self.all_hold = False
                journal.forget_step(self._work_id, step)

    def __iter__(self) -> Iterator[StepRecord]:
        return iter(list(self._steps.values()))

    def __contains__(self, name: object) -> bool:
        return name in self._steps

    def get(self, name: str) -> StepRecord | None:
        self._used.add(name)
        return self._steps.get(name)

    def put(self, step: StepRecord) -> None:
        self._used.add(step.name)
        self._steps[step.name] = step
        self._journal.put_step(self._work_id, step)

    def forget(self, step: StepRecord) -> None:
        if self._steps.pop(step.name, None):
            self._journal.forget_step(self._work_id, step)

    def forget_dead_ends(self) -> None:
        """Drop the turns of a conversation that went another way this time."""
        spoken = {step.label for step in self if step.kind == "turn" and step.name in self._used}
        for step in self:
            if step.kind == "turn" and step.label in spoken and step.name not in self._used:
                self.forget(step)


def _still_holds(step: StepRecord, queued: QueuedItem) -> bool:
    if queued.work_status == "pending":
        return True
    if step.kind in ("step", "sample") and step.state == "failed":
        return False
    # A good result is being redone: all of it, or what it owes to a fallback.
    return queued.work_status in ("failed", "skipped") or bool(queued.fallback and not step.fallback)
