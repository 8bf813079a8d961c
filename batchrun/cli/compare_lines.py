"""What `compare` prints."""

import textwrap
from collections.abc import Iterator
from typing import Any

from ..comparing.comparison import Comparison
from ..text import dollars, one_line, plural
from ..web.wording import duration, percent
from .render import labelled, width
from .score_lines import table_lines

UNKNOWN = "-"
LONGEST_NAME = 160


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    variants, judged = comparison.variants, comparison.field or "output"
    measure = "accuracy" if comparison.gold else "agreement"
    yield (
        f"{comparison.job}: {judged} against {comparison.gold or 'the job as written'}, "
        f"on {comparison.sample:,} of {plural(comparison.rows, 'row')}"
    )
    yield ""
    heading = ["", measure.capitalize(), "95% interval", "Failed", "Latency", "Time", "Cost"]
    cells = (_cells(number, variant, measure) for number, variant in enumerate(variants, 1))
    # Names come last, where a long one does not push the figures apart.
    names = ["Variant", *(one_line(variant["name"], LONGEST_NAME) for variant in variants)]
    yield from map("{}  {}".format, table_lines(">" * len(heading), heading, *cells), names, strict=True)
    yield ""
    numbered = list(enumerate(variants, 1))
    yield from labelled(
        "Verdict", [f"{n}: {_verdict(one)}" for n, one in numbered if one["p_value"] is not None]
    )
    problems = {
        "Stopped": [
            f"{n}: with {plural(one['pending'], 'row')} to go. {one['stop_message']}"
            for n, one in numbered
            if one["stop_reason"]
        ],
        "Errors": [
            f"{n}: {error['count']:,} {error['type']}: {one_line(error['message'], 200)}"
            for n, one in numbered
            for error in one["errors"][:3]
        ],
        "Fallback": [
            f"{n}: answered {plural(one['fallbacks'], 'row')}" for n, one in numbered if one["fallbacks"]
        ],
        "Skipped": [f"{n}: {plural(one['skipped'], 'row')}" for n, one in numbered if one["skipped"]],
        "Note": comparison.notes,
    }
    for label, texts in problems.items():
        lines = (textwrap.wrap(one_line(text, 600), width() - 13, subsequent_indent="   ") for text in texts)
        yield from labelled(label, [line for wrapped in lines for line in wrapped])
    at_once = " or ".join(dict.fromkeys(str(one["concurrency"]) for one in variants))
    yield from labelled(
        "Basis", [f"time and cost are for all {plural(comparison.rows, 'row')}, afresh and {at_once} at once"]
    )
    spent, replayed = (sum(one[name] for one in variants) for name in ("spent_usd", "replayed"))
    paid = [dollars(spent)] if any(one["cost_usd"] is not None for one in variants) else []
    paid += [f"{plural(replayed, 'model call')} replayed, at no cost"] if replayed else []
    yield from labelled("Spent", ["; ".join(paid)] if paid else [])


def _cells(number: int, variant: dict[str, Any], measure: str) -> list[str]:
    has_interval = variant["interval"] and (measure == "accuracy" or number > 1)
    cost = f"{variant['tokens']:,} tokens" if variant["tokens"] else UNKNOWN
    return [
        str(number),
        percent(variant[measure]),
        " to ".join(map(percent, variant["interval"])) if has_interval else UNKNOWN,
        f"{variant['failed']:,}",
        *(duration(variant[name]) if variant[name] else UNKNOWN for name in ("latency", "seconds")),
        cost if variant["cost_usd"] is None else dollars(variant["cost_usd"]),
    ]


def _verdict(variant: dict[str, Any]) -> str:
    better, worse, p_value = variant["better"], variant["worse"], variant["p_value"]
    if not variant["rows"]:
        return "no row to judge it by"
    if not (better or worse):
        return "right on the same rows as 1"
    odds = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    rows = f"gains {plural(better, 'row')} and loses {worse:,}, {odds}"
    if variant["may_be_chance"]:
        return f"the difference from 1 may be chance ({rows})"
    return f"{'better' if better > worse else 'worse'} than 1 ({rows})"
