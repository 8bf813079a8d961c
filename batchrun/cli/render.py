"""What the commands print."""

import os
import shlex
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoint.folder import find_state, jobs_in
from ..errors import PERSON_TYPES, UsageError
from ..events import STATUSES, EventKind
from ..exports import escape_notes
from ..job.locations import is_stored_url
from ..job.values import show_duration
from ..review.cascade import cascade_lines
from ..review.live import live_lines
from ..review.provenance import task_lines
from ..review.summary import Summary, options_to_go_on
from ..text import count_list, dollars, one_line, plural, usage_line
from .story import story_lines

if TYPE_CHECKING:
    from ..rehearsal import Rehearsal

CAUSES_LISTED = 20
APPROVALS_LISTED = 50
# A plain `retry` would change nothing for these.
_NOT_RETRIED = {"BadRow", *PERSON_TYPES}
_EVENT_NAMES = {
    EventKind.RETRY: "retries",
    EventKind.THROTTLE: "rate-limited calls",
    EventKind.PACE: "changes of pace",
    EventKind.OUTAGE: "calls into an outage",
    EventKind.BREAKER: "breaker changes",
    EventKind.REROUTE: "calls moved within a pool",
    EventKind.PAUSE: "pauses and their ends",
    EventKind.POOL: "changes in a pool",
    EventKind.FALLBACK: "fallback results",
}


def width() -> int:
    return max(shutil.get_terminal_size((120, 24)).columns, 60)


def _near(path: str | Path) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)


def _is_latest(summary: Summary) -> bool:
    latest = Path(summary["files"]["checkpoint"]).with_name("latest")
    return bool(latest.resolve().name == summary["batch"])


def command_line(summary: Summary, *words: str, then: tuple[str, ...] = ()) -> str:
    """A command line that finds this batch from the current folder."""
    state = Path(summary["files"]["checkpoint"]).parents[1]
    try:
        is_found = find_state(None) == state
    except UsageError:
        is_found = False
    reference = [summary["job"] if _is_latest(summary) else f"{summary['job']}/{summary['batch']}"]
    if _is_latest(summary) and len(jobs_in(state)) == 1 and words[0] == "show":
        reference = []
    return shlex.join(
        ["batchrun", *words, *reference, *then, *([] if is_found else ["--state", _near(state)])]
    )


def labelled(label: str, lines: list[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield f"  {'' if index else label:<9} {line}"


def summary_lines(summary: Summary, seconds: float | None = None) -> Iterator[str]:
    counts, files = summary["counts"], summary["files"]
    took = f" ({show_duration(seconds)})" if seconds else ""
    yield f"{summary['job']}: batch {summary['batch']} is {summary['state']}{took}"
    if summary["stop_message"]:
        yield from labelled(
            "Stopped", [one_line(line, 400) for line in summary["stop_message"].splitlines()[-6:]]
        )
    rows = [f"{counts['total']:,}: {count_list(counts)}".removesuffix(": ")]
    notes = [(summary["reused"], "reused from earlier batches"), (summary["fallbacks"], "from a fallback")]
    notes.append((summary["submitted"], "with the provider's batch API"))
    notes.append((summary["needs_approval"], "waiting for approval"))
    notes.append((summary["by_person"], "answered by a person"))
    if 0 < summary["new_failures"] < counts["failed"]:
        notes.append((summary["new_failures"], "newly failed"))
    rows += filter(None, [", ".join(f"{count:,} {note}" for count, note in notes if count)])
    yield from labelled("Rows", rows)
    for label, lines in live_lines(summary, width() - 13).items():
        yield from labelled(label, lines)
    yield from labelled("Task", task_lines(summary))
    errors = [f"{error['count']:,} {error['type']}: {error['message']}" for error in summary["errors"]]
    yield from labelled("Errors", [one_line(error, width() - 13) for error in errors])
    yield from labelled("Events", list(_event_lines(summary.get("events", {}))))
    yield from labelled("Cascade", cascade_lines(summary["cascade"], counts))
    if summary["replayed"]:
        yield from labelled("Replayed", [f"{plural(summary['replayed'], 'model call')}, at no cost"])
    if usage := usage_line(summary["tokens"], summary["cost_usd"]):
        yield from labelled(usage[0], [usage[1]])
    written = [files[name] for name in ("results", "output") if name in files and os.path.exists(files[name])]
    if (
        is_stored_url(files.get("output"))
        and summary["state"] != "running"
        and summary["stop_reason"] != "write_failed"
    ):
        written.append(files["output"])
    yield from labelled("Results", [*map(_near, written), *escape_notes(summary["escaped"])])
    if table := summary["table"]:
        state = "not up to date" if table["written"] is None else f"{plural(table['written'], 'row')} written"
        yield from labelled("Table", [f"{table['name']}: {state}"])
    for name in ("patches", "files"):
        if name in files and os.path.exists(files[name]):
            yield from labelled(name.capitalize(), [_near(files[name])])
    if counts["failed"] and os.path.exists(files["failures"]):
        yield from labelled("Failures", [_near(files["failures"])])
    yield from _next_lines(next_steps(summary))


def _event_lines(events: dict[str, dict[str, int]]) -> Iterator[str]:
    for kind, name in _EVENT_NAMES.items():
        if types := events.get(kind):
            detail = ", ".join(f"{error} {count:,}" for error, count in types.items())
            total = f"{name}: {sum(types.values()):,}"
            has_cause = kind in (EventKind.RETRY, EventKind.OUTAGE, EventKind.REROUTE, EventKind.FALLBACK)
            yield f"{total} ({detail})" if has_cause else total


def next_steps(summary: Summary) -> list[tuple[str, str]]:
    """Each command, and what it is for."""
    counts, steps, options = summary["counts"], [], options_to_go_on(summary)
    if summary["needs_approval"]:
        others = " and why the others failed" if counts["failed"] > summary["needs_approval"] else ""
        steps.append((command_line(summary, "failures"), f"see what would be done{others}"))
        steps += _approval_commands(summary, "KEY")
    if summary["state"] == "running":
        return steps
    if counts["failed"]:
        steps = steps or [(command_line(summary, "failures"), "see why")]
        if any(error["type"] not in _NOT_RETRIED for error in summary["errors"]):
            rest = " and go on" if counts["pending"] else ""
            steps.append((command_line(summary, "retry", then=options), f"run the failed rows again{rest}"))
    if summary["stop_reason"] == "failure_rate":
        steps.append((command_line(summary, "resume"), "go on, but stop again if as many fail"))
        steps.append(
            (command_line(summary, "resume", then=("--max-failure-rate", "1")), "go on past the bad rows")
        )
    elif counts["pending"] or summary["stop_reason"] == "write_failed":
        purpose = "go on past the budget" if options else "go on with the rest"
        steps.append((command_line(summary, "resume", then=options), purpose))
    elif summary["fallbacks"] and not steps:
        steps.append((command_line(summary, "retry", then=("--fallbacks",)), "try the task itself again"))
    return steps


def _approval_commands(summary: Summary, key: str) -> list[tuple[str, str]]:
    return [
        (command_line(summary, "approve", key), "let it go ahead; takes several keys, or --all"),
        (command_line(summary, "deny", key), "refuse it; add --reason TEXT"),
    ]


def _next_lines(steps: list[tuple[str, str]]) -> Iterator[str]:
    longest = max((len(command) for command, _ in steps), default=0)
    return labelled("Next", [f"{command:<{longest}}  # {purpose}" for command, purpose in steps])


def _approval_lines(summary: Summary, waiting: list[dict[str, Any]]) -> Iterator[str]:
    """A person decides on each row, so each is shown, and in full."""
    yield f"\n{len(waiting):,} NeedsApproval"
    for row in waiting[:APPROVALS_LISTED]:
        yield from labelled(one_line(row["key"], 80), row["message"].splitlines())
    if rest := waiting[APPROVALS_LISTED:]:
        yield f"  ... and {len(rest):,} more, which --json and failures.csv have"
    yield from _next_lines(_approval_commands(summary, waiting[0]["key"]))


def failure_lines(
    summary: Summary, causes: list[dict[str, Any]], waiting: list[dict[str, Any]]
) -> Iterator[str]:
    counts = summary["counts"]
    yield (
        f"{summary['job']}: {counts['failed']:,} of {plural(counts['total'], 'row')} failed in "
        f"batch {summary['batch']}"
    )
    if waiting:
        yield from _approval_lines(summary, waiting)
    for cause in causes[:CAUSES_LISTED]:
        if waiting and cause["type"] == "NeedsApproval":
            continue
        yield ""
        yield one_line(f"{cause['count']:,} {cause['type']}: {cause['message']}", 2 * width())
        more = ", ..." if cause["count"] > len(cause["keys"]) else ""
        yield from labelled("Keys", [one_line(", ".join(cause["keys"]), width() - 20) + more])
        yield from labelled("Advice", textwrap.wrap(cause["suggestion"], width() - 13))
        steps = [command_line(summary, "show", cause["keys"][0])]
        if cause["type"] == "Repeat":
            steps.append(
                command_line(summary, "resolve", then=("--error", "Repeat", "--done")) + "  # leave them all"
            )
            steps.append(
                command_line(summary, "retry", then=("--error", "Repeat")) + "  # act again on them all"
            )
        if cause["type"] not in _NOT_RETRIED:
            is_whole_type = [other["type"] for other in causes].count(cause["type"]) == 1
            choice = ("--error", cause["type"]) if is_whole_type else ("--cause", cause["id"])
            steps.append(command_line(summary, "retry", then=choice))
        yield from labelled("Next", steps)
    if causes:
        rarer = causes[CAUSES_LISTED:]
        rest = f"{plural(len(rarer), 'rarer cause')} not shown. " if rarer else ""
        path = _near(summary["files"]["failures"])
        yield f"\n{rest}Every failed row: {path}"
        if any(cause["type"] not in PERSON_TYPES for cause in causes):
            yield f"Edit its cells, then: {command_line(summary, 'retry', then=('--from', path))}"


def list_lines(summaries: list[Summary]) -> Iterator[str]:
    if not summaries:
        yield "No batches here yet. `batchrun run` starts one."
        return
    numbers = ["total", *STATUSES[1:], "pending"]
    table = [["job", "batch", "state", *numbers, "version", "model or task"]]
    for summary in summaries:
        tasks = summary["versions"] or [summary]
        table.append(
            [
                *(summary[name] for name in ("job", "batch", "state")),
                *(f"{summary['counts'][name]:,}" for name in numbers),
                tasks[0]["version"] if len(tasks) == 1 else f"{len(tasks)} mixed",
                " + ".join(dict.fromkeys(task["model"] or task["task"] or "unknown" for task in tasks)),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(table[0], row, widths, strict=True)
        yield "  ".join(
            cell.rjust(n) if name in numbers else cell.ljust(n) for name, cell, n in cells
        ).rstrip()


def forecast_lines(forecast: dict[str, Any]) -> Iterator[str]:
    rows, stop, limits, worst = (forecast[name] for name in ("rows", "stop", "limits", "worst_case"))
    batch = f"go on with batch {forecast['batch']}" if forecast["batch"] else "start a new batch"
    yield (
        f"{forecast['job']}: a run would {batch}, "
        f"with {rows['new'] + rows['changed'] + rows['unfinished']:,} to do"
    )
    shown = [
        f"{count:,} {kind}"
        for kind, count in rows.items()
        if kind in ("new", "changed", "reused") or (count and kind != "total")
    ]
    total = f"{rows['total']:,}"
    if forecast["sampled_from"]:
        total = f"a sample of {total} of {forecast['sampled_from']:,}"
    yield from labelled("Rows", [f"{total}: {', '.join(shown)}"])
    yield from labelled("Calls", _call_lines(forecast["calls"]) if forecast["calls"] else [])
    yield from labelled(
        "Note", [line for note in forecast["notes"] for line in textwrap.wrap(note, width() - 13)]
    )
    policy = []
    for rule in forecast["policy"]:
        name = "" if rule["rule"] == "default" else f" [{rule['rule']}]"
        policy += [rule["when"] + name, f"    {rule['action']}"]
    if not forecast["idempotent"]:
        policy += [
            "An action that is cut off or ends in a timeout, reset or 5xx",
            "    ask `confirm`; with no answer, fail as InDoubt",
        ]
    yield from labelled("Policy", policy)
    yield from labelled("Task", [_approval_text(forecast["approve"])] if forecast["approve"] else [])
    yield from labelled("Parts", [line for part in forecast["parts"] for line in _part_lines(part)])
    yield from labelled("Fallback", [", then ".join(forecast["fallbacks"]) or "none"])
    if stop["min_items"]:
        judged = f"among the last {stop['min_items']} to {stop['window']} items"
    else:
        judged = f"among the last {stop['window']} items, or sooner where chance cannot explain it"
    stops = [f"above {stop['failure_rate'] * 100:g}% failed, {judged}"]
    if stop["max_failures"]:
        stops.append(f"at {stop['max_failures']} failures")
    yield from labelled("Stop", [*stops, f"after {show_duration(forecast['breaker']['give_up'])} of outage"])
    given = [
        f"concurrency {limits['concurrency'] or 'auto'}",
        f"timeout {show_duration(forecast['timeout'])}",
    ]
    given += [f"{name} {value:g}" for name, value in limits.items() if value and name != "concurrency"]
    yield from labelled("Limits", [", ".join(given)])
    yield from labelled("Notify", [f"{each['to']}, when: {each['when']}" for each in forecast["notify"]])
    yield (
        f"  Worst case for one item: {plural(worst['calls'], 'call')} and "
        f"{show_duration(worst['seconds'])}, rate limits and outages aside"
    )


def _call_lines(calls: dict[str, int]) -> list[str]:
    if calls["open_rows"] and not (calls["paid"] or calls["replayed"]):
        return [f"only running can tell how many {plural(calls['open_rows'], 'row')} will make"]
    lines = [f"{calls['paid']:,} to pay for, {calls['replayed']:,} to replay at no cost"]
    if calls["open_rows"]:
        lines.append(f"{plural(calls['open_rows'], 'row')} may make more, which only running can tell")
    return lines


def _approval_text(approve: bool | str) -> str:
    return "needs approval" if approve is True else f"needs approval if {approve}"


def _part_lines(part: dict[str, Any]) -> Iterator[str]:
    facts = ["optional"] if part["optional"] else []
    if not part["idempotent"]:
        facts.append("never repeated")
    if part["approve"]:
        facts.append(_approval_text(part["approve"]))
    if part["fallbacks"]:
        facts.append(f"falls back on {', then '.join(part['fallbacks'])}")
    yield ": ".join(filter(None, [part["name"], ", ".join(facts)]))
    yield from (f"    {rule['when']}: {rule['action']}" for rule in part["policy"])


def rehearsal_lines(rehearsal: Rehearsal) -> Iterator[str]:
    yield from rehearsal.summary["input_notes"]
    for story in rehearsal.stories:
        yield from story_lines(story, brief=True)
        yield ""
    if stop_message := rehearsal.summary["stop_message"]:
        yield f"A run would stop here. {stop_message}"
        return
    projected = rehearsal.projected
    yield f"Tried {len(rehearsal.stories):,} of {plural(projected.rows, 'row')} to do; nothing was stored."
    if projected.seconds:
        yield from labelled(
            "Time", [f"about {show_duration(projected.seconds)} for all, at {projected.concurrency} at once"]
        )
    if projected.tokens:
        cost = "this model's price is unknown" if projected.cost_usd is None else dollars(projected.cost_usd)
        yield from labelled("Cost", [f"about {projected.tokens:,} tokens; {cost}"])
    elif projected.cost_usd:
        yield from labelled("Cost", [f"about {dollars(projected.cost_usd)}"])
