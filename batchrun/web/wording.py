"""How the report writes numbers, times and long text."""

from datetime import datetime

from ..job.values import show_duration


def share(part: float, whole: int) -> str:
    """Rounding never turns a few into none, or most into all."""
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 0.1:
        return "<0.1%"
    if 99.9 < percent < 100:
        return ">99.9%"
    return f"{percent:.1f}".removesuffix(".0") + "%"


def percent(fraction: float | None) -> str:
    """With one decimal, so that a column of them lines up."""
    if fraction is None:
        return "-"
    return share(fraction, 1) if 0 < fraction < 0.001 or 0.999 < fraction < 1 else f"{fraction:.1%}"


def duration(seconds: float) -> str:
    return f"{round(seconds * 1000, 2):g}ms" if seconds < 0.01 else show_duration(seconds)


def clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M %Z}"


def clip(text: str, most: int) -> str:
    """Both ends stay: a traceback's point is at its end."""
    if len(text) <= most + 40:
        return text
    half = most // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
