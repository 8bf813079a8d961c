"""A job's effective error policy, in words."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ERROR_TYPES, REJECTED_TYPES, SETUP_TYPES, TRANSIENT_TYPES, UNREPEATABLE_TYPES
from ..job.code import label
from ..job.load import Job
from ..job.task_parts import parts_of
from ..job.task_settings import FallbackSettings, StepSettings, TaskSettings
from ..job.values import show_duration
from ..policy.rules import Rule, Rules, worst_case

OTHER = "other exceptions"
ANY = "any error"
_ORDER = (TRANSIENT_TYPES, REJECTED_TYPES, UNREPEATABLE_TYPES, SETUP_TYPES, ERROR_TYPES)
_TYPES = [
    *dict.fromkeys(kind for group in _ORDER for kind in sorted(group, key=lambda k: (k == "RateLimit", k))),
    OTHER,
]


def _rules_of(job: Job) -> Rules:
    return Rules(job.settings.retry, job.settings.errors)


def _effective_rules(rules: Rules, task: TaskSettings) -> Iterator[tuple[str, Rule]]:
    """What each rule is for, in the order that they are tried."""
    is_model = bool(task.workspace) or any(part.model for part in parts_of(task))
    covered = set() if task.is_agent or task.steps else {"Limit"}
    for rule in rules.listed:
        for when in rule.when or [ANY]:
            name = when if isinstance(when, str) else label(when)
            if not rule.matches:
                covered.add(name)
            shown = f"{name} matching {rule.matches!r}" if rule.matches else name
            yield shown, rules.merge(_usual_type(name), is_model, rule, rule.name)
    yield from ((kind, rules.merge(kind, is_model)) for kind in _TYPES if kind not in covered)


def _usual_type(when: str) -> str:
    return {"429": "RateLimit", "408": "Timeout"}.get(when, "Server" if when[0] == "5" else when)


def policy_table(job: Job, part: StepSettings | None = None) -> list[dict[str, str]]:
    rules = _rules_of(job).under(part) if part else _rules_of(job)
    effective = _effective_rules(rules, job.settings.task)
    told = ((when, rule.name, _describe(rule, job)) for when, rule in effective)
    return [
        {"when": ", ".join(when for when, *_ in group), "rule": name, "action": action}
        for (name, action), group in itertools.groupby(told, lambda entry: entry[1:])
    ]


def parts_table(job: Job) -> list[dict[str, Any]]:
    """Each step and tool, and where its policy is not the job's."""
    usual = policy_table(job)
    return [
        {
            "name": part.name or part.where,
            "idempotent": part.task.idempotent,
            "approve": part.task.approve or False,
            "optional": part.optional,
            "fallbacks": [fallback.name for fallback in part.fallbacks],
            "policy": [rule for rule in policy_table(job, part) if rule not in usual],
        }
        for task in parts_of(job.settings.task)
        for part in (*task.steps, *task.tools)
    ]


def _describe(rule: Rule, job: Job) -> str:
    if rule.then == "pause":
        wait = show_duration(rule.retry.wait)
        return f"pause the job, using no attempt; one row probes at the reset time, or else every {wait}"
    ending = {"fallback": "fall back" if job.fallbacks else "fail", "stop": "stop the run"}.get(
        rule.then, rule.then
    )
    retry = rule.retry
    if not rule.uses_attempts:
        return f"slow down for up to {show_duration(retry.deadline)}, using no attempt, then {ending}"
    if retry.attempts == 1:
        return ending
    waits = f", {show_duration(retry.wait)} apart" if retry.wait else ""
    if retry.wait and retry.backoff == "exponential":
        waits += " and doubling"
    return f"{retry.attempts} attempts{waits}, then {ending}"


def worst_item(job: Job) -> tuple[int, float]:
    """The most calls and seconds for one item, apart from tool calls, rate limits and outages."""
    return _worst_step(_rules_of(job), job.settings.task, job.fallbacks)


def _worst_step(rules: Rules, main: TaskSettings, fallbacks: Sequence[FallbackSettings]) -> tuple[int, float]:
    cases = [_worst_task(rules, task) for task in (main, *(each.task for each in fallbacks)) if task]
    return sum(calls for calls, _ in cases), sum(seconds for _, seconds in cases)


def _worst_task(rules: Rules, task: TaskSettings) -> tuple[int, float]:
    if task.steps:
        cases = [_worst_step(rules.under(step), step.task, step.fallbacks) for step in task.steps]
        return sum(calls for calls, _ in cases), sum(seconds for _, seconds in cases)
    cases = [
        worst_case(rule, task.timeout) for _, rule in _effective_rules(rules, task) if rule.uses_attempts
    ]
    turns = task.max_steps if task.tools else 1
    if task.reflect:
        turns += 2  # A review, and a revision.
    calls, seconds = max(calls for calls, _ in cases), max(seconds for _, seconds in cases)
    return task.samples * turns * calls, task.samples * seconds
