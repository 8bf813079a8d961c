"""When a usage limit lifts, by its message."""

import time
from datetime import UTC, datetime

import pytest

from batchrun.errors import Failure
from batchrun.policy.classify import classify_reply
from batchrun.policy.reset_times import seconds_to_reset

# It is 13:00 in London, and 08:00 in New York, which is the local time here.
NOW = datetime(2026, 7, 1, 12, tzinfo=UTC).timestamp()
HOUR = 3600


@pytest.fixture(autouse=True)
def in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        (f"exit 1: usage limit reached|{NOW + 90:.0f}", 90),
        (f"usage limit reached|{NOW - 90:.0f}", 0),
        (f"limit resets at {NOW + 5:.0f}000", 5),
        ("5-hour limit reached ∙ resets 3pm (Europe/London)", 2 * HOUR),
        ("Your limit will reset at 12:30am (America/Argentina/Buenos_Aires).", 15.5 * HOUR),
        ("resets at 15:00", 7 * HOUR),
        ("Resets at 15:00:30 UTC", 3 * HOUR + 30),
        ("resets 7am", 23 * HOUR),
        ("resets 12pm", 4 * HOUR),
        ("resets at 7:59", 0),
        ("Weekly limit reached, resets Jul 3, 9am (Europe/London)", 44 * HOUR),
        ("or try again at Jul 2nd, 2026 8:05 AM.", 24 * HOUR + 300),
        ("You will regain access on 2026-07-02 at 00:00 UTC.", 12 * HOUR),
        ("resets at 2026-07-01T14:00:00+01:00", HOUR),
        ("try again in 2 hours 5 minutes", 2 * HOUR + 300),
        ("Try again in 1 Day, 2 hours and 5 minutes.", 26 * HOUR + 300),
        ("Your quota will reset after 1h2m3s.", HOUR + 123),
        ("usage limit reached", None),
        ("resets 5 times a day", None),
        ("resets in 1 month", None),
        ("try again in 99999999999999 days", None),
        ("resets at 25:61", None),
        ("resets 3pm (Mars/Olympus)", None),
        ("resets Feb 30, 3pm", None),
    ],
)
def test_a_message(message, seconds):
    assert seconds_to_reset(Failure("CommandFailed", message), NOW) == seconds


def test_a_replys_headers_and_fields():
    body = {"error": {"message": "The usage limit has been reached", "resets_in_seconds": 7200}}
    assert seconds_to_reset(classify_reply(429, {}, body, NOW), NOW) == 7200
    assert seconds_to_reset(classify_reply(402, {"Retry-After": "90"}, "no credit", NOW), NOW) == 90
