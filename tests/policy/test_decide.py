"""What follows a failed call."""

import pytest

from batchrun.errors import Failure
from batchrun.job.row import Row
from batchrun.job.rule_settings import RetrySettings, RuleSettings
from batchrun.policy.decide import (
    AskPerson,
    Fail,
    FallBack,
    Health,
    Pause,
    Reroute,
    Retry,
    Skip,
    Tries,
    WaitForEndpoint,
    decide,
)
from batchrun.policy.rules import Rules
from batchrun.policy.stop import Stop, StopReason


def decision(kind, attempts=1, health=Health.UP, then=None, **options):
    failure = Failure(kind, "no luck")
    rules = Rules(RetrySettings(), [RuleSettings((kind,), then)] if then else [])
    rule = rules.match(failure, Row(), is_model=True)
    return decide(failure, rule, Tries(0.0, attempts), health, now=1.0, chance=0.0, **options)


@pytest.mark.parametrize(
    ("kind", "attempts", "health", "expected"),
    [
        ("Server", 1, Health.UP, Retry(0.5)),
        ("Server", 2, Health.SILENT, Retry(1.0)),
        ("Server", 3, Health.UP, FallBack()),
        ("Server", 3, Health.SILENT, WaitForEndpoint()),
        ("Server", 2, Health.SILENT_TOO_LONG, Retry(1.0)),
        ("Server", 3, Health.SILENT_TOO_LONG, Stop.for_outage(1.0, Failure("Server", "no luck"))),
        ("Server", 1, Health.DOWN, WaitForEndpoint()),
        ("Quota", 1, Health.PARTLY_DOWN, Reroute()),
        ("Invalid", 2, Health.UP, Retry(0.0)),
        ("Invalid", 3, Health.UP, FallBack()),
        ("TooLong", 1, Health.UP, FallBack()),
        ("BadRequest", 1, Health.UP, Fail()),
        ("Skip", 1, Health.UP, Skip()),
        ("InDoubt", 1, Health.UP, AskPerson()),
    ],
)
def test_the_defaults(kind, attempts, health, expected):
    assert decision(kind, attempts, health) == expected


def test_a_dead_key_stops_the_run_unless_it_is_only_a_fallbacks():
    assert decision("Auth").reason is StopReason.FATAL
    assert decision("Auth", is_fallback=True) == Fail(disables_fallback=True)
    assert isinstance(decision("Fatal", is_fallback=True), Stop)
    assert "rule errors.0" in decision("Auth", then="stop", is_fallback=True).message


def test_a_pause_outlasts_the_attempts_unless_the_error_is_the_rows_own():
    assert decision("Quota", 99, then="pause") == Pause(RetrySettings().wait)
    assert decision("Quota", health=Health.SERVES_OTHERS, then="pause") == Fail()


def test_a_rule_that_stops_on_a_doubt_still_asks_the_person():
    asked = decision("InDoubt", then="stop")
    assert isinstance(asked, AskPerson) and asked.stop.reason is StopReason.FATAL
