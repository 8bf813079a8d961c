"""Turn an HTTP reply into a Failure. Exceptions that carry a reply come here too."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import OUTAGE_TYPES, TRANSIENT_TYPES, Failure
from ..job.values import show_duration
from .rate_headers import retry_after, seconds_until, used_up_for
from .reset_times import stated_waits


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_BILLING = _any_of(
    "insufficient_quota|credit_balance_exhausted|spend_limit|usage_limit_exceeded|organization_on_hold",
    "billing_not_active|billing_error|credit balance is too low|reached your specified",
    "billing_hard_limit|exceeded_current_quota|insufficient[ _](account )?(balance|credits|funds)|Arrearage",
    r"(exceeded|reached|hit) (\w+ ){0,3}spend(ing)? (cap|limit)",
    r"spend(ing)? (cap|limit) (\w+ ){0,2}(exceeded|reached)",
    r"(credits?|balance) (\w+ ){0,2}(depleted|exhausted|used up)|out of credits|used all available credits",
)
# A limit that lifts later than this many seconds from now is not worth waiting for.
FAR_OFF = 3600.0
_LONG_PERIOD = _any_of(r"per[ _-](day|week|month)|(daily|weekly|monthly)[ _](\w+[ _]){0,2}(limit|quota|cap)")
_SHORT_PERIOD = _any_of(r"per[ _-]?(sec|min)")
_DAILY_QUOTA = _any_of(r'"quotaId":"[^"]*(PerDay|Daily)', r"\blimit: 0(?!\.?\d)")
_TOO_LONG = _any_of(
    "context_length_exceeded|exceed_context_size|exceeds the available context|maximum context length",
    "prompt is too long|input is too long|exceeds the maximum number of tokens",
    "longer than the context length|request too large|request_too_large|weight_exceeds_budget",
    "too large to process|larger than the max context size|maximum input length",
)
_REFUSED = _any_of(
    "content_filter|content_policy_violation|ResponsibleAIPolicyViolation",
    r':"(refusal|\w+_policy|\w+_policy_violation|moderation_blocked)"|PROHIBITED_CONTENT',
    "content (filter|management policy|policy|moderation)",
    "violat(es?|ing) (our |the )?usage (polic|guideline)",
    "(blocked|rejected|flagged) (by|for|due to|as a result of) (our |the )?(safety|moderation|guardrail)",
    "Content Exists Risk|data_?inspection_?failed|inappropriate content|considered high risk",
)
# The server has turned down what its own model wrote, so another try may do better.
_BAD_GENERATION = _any_of('tool_use_failed|json_validate_failed|output_parse_failed|"failed_generation":')
_MODERATED = _any_of('"(reasons|flagged_input|patterns)":')
_BAD_KEY = _any_of("API_KEY_INVALID|valid API key|invalid_api_key")
_NO_MODEL = _any_of("model_not_found|model not exist|is not a valid model|model identifier is invalid")
_BAD_SETUP = _any_of(
    "unsupported_parameter|unsupported_value|unknown_parameter|invalid_json_schema|data_residency_mismatch",
    "does not support (tools|thinking)",
    "Unrecognized request argument|Unknown name|Extra inputs are not permitted",
    r'"param":"(response_format|text\.format|tools|tool_choice|temperature|top_p|reasoning)',
    # Anthropic has no `param`, and begins its message with the field.
    r'"message":"`?(tools\.\d|output_config|thinking|temperature|top_[pk]|max_tokens:|Schema is too complex)',
)
_CROWDED = _any_of("concurren|in_flight|simultaneous|parallel requests")
# For errors inside a 200, which have a name but may have no status.
_STATUS_BY_NAME = [
    (_any_of("rate_limit|RESOURCE_EXHAUSTED"), 429),
    (_any_of("authentication_error|permission_error"), 401),
    (_any_of("not_found_error"), 404),
    (_any_of(r'invalid_request|"code":"(invalid_prompt|data_residency_mismatch|\w*image\w*)"'), 400),
]
ENDINGS = {
    "length": "Truncated",
    "max_tokens": "Truncated",
    "max_output_tokens": "Truncated",
    "model_context_window_exceeded": "Truncated",
    "model_length": "Truncated",
    "max_messages": "Truncated",
    "reasoning_deadline_exceeded": "Truncated",
    "pause_turn": "Truncated",
    "schema_enforcement_failed": "Invalid",
    "content_filter": "Refused",
    "refusal": "Refused",
}
# Where servers quote the row back. A ticket that says "my credit balance is too low" is no billing error.
_ECHOED_FIELD = re.compile(r'("(?:flagged_input|failed_generation|input|content|text)":)"(?:[^"\\]|\\.)*"')
_ECHOED_REPR = re.compile(r"'input': .*")


def classify_reply(
    status: int, headers: Mapping[str, str], body: Any, wall_time: float, *, model_api: bool = True
) -> Failure:
    """`model_api` is false for some URL that a task fetched: its 401 or 404 says nothing of an account."""
    headers = {name.lower(): value for name, value in headers.items()}
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    if isinstance(body, str):
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(body)
    error = _inner_error(body)
    message = _message(error)
    evidence = _as_text(error) if isinstance(error, dict) else message
    evidence = _ECHOED_REPR.sub("", _ECHOED_FIELD.sub(r"\1", evidence))
    shown = f"HTTP {status}"
    if 200 <= status < 300:
        if ending := _ending(error):
            message = evidence = f"the reply ended with {ending}"
            if ending in ENDINGS:
                return Failure(ENDINGS[ending], message)
        status, shown = _inner_status(error, evidence), f"error inside an HTTP {status}"
    kind, reset = _kind(status, evidence, model_api), _reset(headers, evidence, wall_time)
    if kind == "RateLimit" and model_api and reset > FAR_OFF:
        kind, shown = "Quota", f"{shown}, for another {show_duration(reset)}"
    should_retry = headers.get("x-should-retry")
    if should_retry == "false" and kind in TRANSIENT_TYPES:
        kind = "Permanent"
    elif should_retry == "true" and kind == "BadRequest":
        kind = "Transient"
    wait = retry_after(headers, wall_time)
    if wait is None and (delay := re.search(r'"retryDelay":"([\d.]+s)"', evidence)):
        wait = seconds_until(delay[1], wall_time)
    if 300 <= status < 400 and model_api:
        message = (
            f"redirected to {headers.get('location', 'another address')}, which model calls never follow"
        )
    return Failure(
        kind,
        f"{shown}: {message}" if message else shown,
        status=status,
        retry_after=wait,
        uncertain=status >= 500 or kind in OUTAGE_TYPES,
        crowded=kind == "RateLimit" and bool(_CROWDED.search(evidence)),
        resets_in=reset or None,
    )


def _kind(status: int, evidence: str, model_api: bool) -> str:
    # Wording outranks the status: providers send hopeless errors as 429, and account errors as 400.
    if status < 500 and (model_api or status == 429) and _BILLING.search(evidence):
        return "Quota"
    if status == 413 or (status not in (401, 403, 404) and _TOO_LONG.search(evidence)):
        return "TooLong"
    if status == 402 and "in_flight_budget" in evidence:
        return "RateLimit"
    if status == 429:
        return "Quota" if model_api and _is_long_quota(evidence) else "RateLimit"
    if status >= 500:
        return "Fatal" if status == 501 and model_api else "Server"
    if status in (408, 409):
        return "Timeout" if status == 408 else "Transient"
    if not model_api or "image_not_found" in evidence:
        return "BadRequest"
    if _REFUSED.search(evidence) or (status == 403 and _MODERATED.search(evidence)):
        return "Refused"
    if _BAD_GENERATION.search(evidence):
        return "Invalid"
    if status == 402 or (status == 403 and "limit_source" in evidence):
        return "Quota"
    if status == 404 or _NO_MODEL.search(evidence):
        return "ModelNotFound"
    if status in (401, 403, 407) or _BAD_KEY.search(evidence):
        return "Auth"
    return "Fatal" if status < 400 or status == 405 or _BAD_SETUP.search(evidence) else "BadRequest"


def _is_long_quota(evidence: str) -> bool:
    """A message about a minute's limit may go on to list the day's."""
    names_long_period = _LONG_PERIOD.search(evidence) and not _SHORT_PERIOD.search(evidence)
    return bool(names_long_period or _DAILY_QUOTA.search(evidence))


def _reset(headers: Mapping[str, str], evidence: str, wall_time: float) -> float:
    """The longest wait that the reply names for a limit that is used up."""
    waits = [
        retry_after(headers, wall_time),
        *used_up_for(headers, wall_time),
        *stated_waits(evidence, wall_time),
    ]
    return max(filter(None, waits), default=0.0)


def _inner_error(body: Any) -> Any:
    if isinstance(body, list) and body:  # Gemini wraps it in an array
        body = body[0]
    for holder in (body, _first_choice(body)):
        if isinstance(holder, dict) and isinstance(holder.get("error"), dict):
            return holder["error"]
    return body


def _first_choice(body: Any) -> dict[str, Any]:
    match body:
        case {"choices": [dict() as choice, *_]}:
            return choice
    return {}


def _ending(body: Any) -> str:
    """Why a completion stopped; empty for any other body."""
    if not isinstance(body, dict) or body.get("error"):
        return ""
    match _first_choice(body):
        case {"message": {"refusal": str(refusal)}} if refusal:
            return "refusal"
        case choice:
            details = body.get("incomplete_details")
            incomplete = details.get("reason") if isinstance(details, dict) else None
            return _as_text(choice.get("finish_reason") or body.get("stop_reason") or incomplete)


def _inner_status(error: Any, evidence: str) -> int:
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    known = (_BILLING, _TOO_LONG, _REFUSED, _BAD_GENERATION, _BAD_KEY, _NO_MODEL)
    if any(words.search(evidence) for words in known):
        return 400
    return next((status for words, status in _STATUS_BY_NAME if words.search(evidence)), 502)


def _as_text(value: Any) -> str:
    # The standard encoder, because an SDK's parsed body may hold a lone surrogate.
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _message(error: Any) -> str:
    if isinstance(error, dict):
        return _as_text(error.get("message") or error.get("error") or error.get("detail") or error)
    text = _as_text(error)[:20_000]
    if text.lstrip().startswith("<"):
        title = re.search(r"<title>([^<]*)", text, re.IGNORECASE)
        text = title[1] if title else re.sub(r"<[^<>]*>", " ", text)
    return " ".join(text.split())
