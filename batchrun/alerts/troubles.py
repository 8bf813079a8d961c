"""What a person should hear of, and the words for it."""

import shlex
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.night import Night
from ..job.values import show_duration
from ..policy.stop import CHANCE, chance_of
from ..review.summary import Summary, options_to_go_on
from ..text import count_list, dollars, one_line, plural

# Fewer rows than this say too little about a night, unless they are the whole batch.
FEWEST_ROWS = 5
# A job is taken to need its fallbacks for a share of its results within these bounds, whatever it last did.
_USUAL_FALLBACKS = (0.05, 0.5)
_JUMP = 0.1
_LINE = 300


@dataclass(frozen=True)
class Trouble:
    # The same for as long as it is the same trouble.
    key: str
    headline: str
    # The words after `batchrun` of the command to type next.
    remedy: tuple[str, ...] = ("status",)
    # Whether this run has gone wrong. If not, the trouble is left from an earlier one.
    is_of_this_run: bool = True
    # Trouble that has been told of is news again once this has grown.
    size: int = 0


def clock_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def of_error(message: str, *, has_started: bool) -> Trouble:
    what = "ended with an error" if has_started else "could not start"
    lines = "\n".join(one_line(line, 2 * _LINE) for line in message.splitlines()[:8])
    # Counts and times in a message change while the trouble stays.
    return Trouble("error " + "".join(filter(str.isalpha, lines)), f"The run {what}. {lines}")


def of_signal(number: int) -> Trouble:
    or_stop = " or `batchrun stop`" if number == signal.SIGTERM else ""
    headline = f"The run was ended by {signal.Signals(number).name}{or_stop}."
    return Trouble(f"signal {time.time()}", headline, ("resume",))


def of_overlap(held_since: float) -> Trouble:
    age = show_duration(time.time() - held_since)
    return Trouble(
        f"overlap {held_since}", f"The run was left out, as an earlier one still goes on after {age}."
    )


def of_deaths(starts: Sequence[float], key: str) -> Trouble:
    which = "The run" if len(starts) == 1 else f"{len(starts)} runs in a row, up to that"
    headline = (
        f"{which} of {clock_time(starts[-1])} died: killed, out of memory, or the machine went down. "
        "Finished rows were kept."
    )
    return Trouble(key, headline, is_of_this_run=False)


def of_run(summary: Summary, night: Night, usual_fallbacks: float, command: str) -> Iterator[Trouble]:
    """The gravest comes first."""
    counts = summary["counts"]
    if summary["state"] == "stopped":
        # A run that got further before it stopped is news again.
        key = f"stop {summary['stop_reason']} {counts['total'] - counts['pending']}"
        remedy = ("resume", *options_to_go_on(summary))
        if summary["stop_reason"] in ("failure_rate", "max_failures"):
            # Rows that end on a fallback's value count towards the rate, but are no failures.
            remedy = ("failures" if counts["failed"] else "status",)
        yield Trouble(key, f"The run stopped early. {one_line(summary['stop_message'], 2 * _LINE)}", remedy)
    if new := summary["new_failures"]:
        what = "failed" if counts["failed"] > sum(night.waiting.values()) else "in need of a person"
        yield Trouble(f"failures {time.time()}", f"{plural(new, 'row')} newly {what}.", ("failures",))
    for error_type, count in night.waiting.items():
        headline = f"Waiting for a person: {plural(count, 'row')} ({error_type})."
        yield Trouble(error_type, headline, ("failures",), is_of_this_run=False, size=count)
    if command == "run" and not counts["total"]:
        yield Trouble("no rows", "The input has no rows. Check what writes it.")
    elif (command == "run" and counts["skipped"] == counts["total"]) or (
        night.skipped >= FEWEST_ROWS and not (night.results or night.failed or counts["pending"])
    ):
        headline = f"Every new row was skipped, as in: {one_line(night.skip_reason or '', _LINE)}"
        yield Trouble("only skips", headline, ("export", "--status", "skipped"))
    if _is_jump(night, usual_fallbacks):
        headline = f"{night.fallbacks:,} of {plural(night.results, 'new result')} came from a fallback."
        is_most = night.fallbacks > night.results / 2
        yield Trouble("mostly fallbacks" if is_most else "fallbacks", headline, ("retry", "--fallbacks"))


def _is_jump(night: Night, last_share: float) -> bool:
    if not night.fallbacks:
        return False
    if night.fallbacks == night.results >= FEWEST_ROWS:
        return True
    lowest, highest = _USUAL_FALLBACKS
    share, usual = night.fallbacks / night.results, min(max(last_share, lowest), highest)
    return share >= usual + _JUMP and chance_of(share, night.results, usual) < CHANCE


def describe(job: str, state: Path | None, troubles: Sequence[Trouble], summary: Summary) -> str:
    headlines = [trouble.headline for trouble in troubles]
    if summary.get("batch"):
        counts = summary["counts"]
        cost = f"; {dollars(summary['cost_usd'])}" if summary["cost_usd"] else ""
        rows = f"{plural(counts['total'], 'row')}: {count_list(counts)}".removesuffix(": ")
        headlines.append(f"Batch {summary['batch']} is {summary['state']}, with {rows}{cost}.")
        headlines += [
            one_line(f"{error['count']:,} {error['type']}: {error['message']}", _LINE)
            for error in summary["errors"][:3]
        ]
    if troubles and state:
        verb, *options = troubles[0].remedy if summary.get("batch") else ("status",)
        headlines.append(f"Next: {shlex.join(['batchrun', verb, job, *options, '--state', str(state)])}")
    text = f"{job} on {socket.gethostname()}: " + "\n".join(headlines)
    return text.encode(errors="backslashreplace").decode()
