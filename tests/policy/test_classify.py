"""What an HTTP reply means, and what its headers say about waiting."""

import json
from datetime import UTC, datetime

import pytest

from batchrun.policy.classify import classify_reply
from batchrun.policy.rate_headers import Allowance, allowances, retry_after

NOW = datetime(2026, 3, 4, 12, 0, tzinfo=UTC).timestamp()
# A row's own words, which must never be taken for the provider's.
TICKET = "Why does it say my credit balance is too low?"


def openai(message="No.", code=None, type="invalid_request_error", param=None, **more):
    return {"error": {"message": message, "type": type, "param": param, "code": code, **more}}


def anthropic(type, message="No.", code=None):
    details = {"details": {"error_code": code}} if code else {}
    return {"type": "error", "error": {"type": type, "message": message, **details}, "request_id": "req_1"}


def router(code, message="No.", **metadata):
    return {"error": {"code": code, "message": message, "metadata": metadata}}


def local(code, type, message="No."):
    return {"error": {"code": code, "type": type, "message": message}}


def gemini(code, status, message, *details):
    return [{"error": {"code": code, "message": message, "status": status, "details": list(details)}}]


def gemini_limit(quota_id, limit=15):
    return gemini(
        429,
        "RESOURCE_EXHAUSTED",
        f"You exceeded your current quota, please check your plan and billing details. limit: {limit}.",
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota_id}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "34.07s"},
    )


def completion(finish_reason, refusal=None, **more):
    message = {"role": "assistant", "content": TICKET, "refusal": refusal}
    return {"choices": [{"message": message, "finish_reason": finish_reason, **more}]}


def page(title):
    return f"<!DOCTYPE html>\n<html><head><title>{title}</title></head><body><h1>Oh no</h1></body></html>"


def classify(status, body, headers=None, **options):
    raw = body if isinstance(body, str) else json.dumps(body, indent=1)
    return classify_reply(status, headers or {}, raw.encode(), NOW, **options)


BILLING_CODES = [
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "billing_not_active",
]
CAP_CODES = ["enforced_spend_limit_reached", "contract_spend_limit_reached", "organization_on_hold"]
MEDIA_CODES = ["media_download_failed", "media_processing_failed", "image_dimensions_too_large"]
IN_FLIGHT = router(402, limit_source="openrouter_in_flight_budget")
REPLIES = {
    "Quota": [
        *((429, openai(code=code)) for code in BILLING_CODES),
        *((429, anthropic("rate_limit_error", code=code)) for code in CAP_CODES),
        (429, openai(type="insufficient_quota")),
        (429, gemini_limit("GenerateRequestsPerDayPerProjectPerModel")),
        (429, gemini_limit("DailyRequests")),
        (429, gemini_limit("GenerateRequestsPerMinute", limit=0)),
        (400, anthropic("invalid_request_error", "Your credit balance is too low to access the API.")),
        (400, anthropic("invalid_request_error", "You have reached your specified API usage limits.")),
        (429, openai("Rate limit reached for m on requests per day (RPD): Limit 200, Used 200.")),
        (429, router(429, "Rate limit exceeded: free-models-per-day.")),
        (429, gemini(429, "RESOURCE_EXHAUSTED", "Your project has exceeded its monthly spending cap.")),
        (429, gemini(429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted.")),
        (403, {"error": "Your team has either used all available credits or reached its spending limit."}),
        (429, openai("Please try again in 23h59m1.5s.")),
        (429, openai("Please retry after 86400 seconds.")),
        (429, openai("It resets in 2 days 3 hours.")),
        (429, router(429, headers={"X-RateLimit-Reset": str(int(NOW + 9000) * 1000)})),
        (402, openai("Insufficient Balance")),
        (402, anthropic("billing_error")),
        (402, router(402, "Insufficient credits")),
        (403, router(403, limit_source="key_budget", resets_at="2026-04-01T00:00:00Z")),
        (200, router(402)),
        (200, openai(code="insufficient_quota")),
    ],
    "RateLimit": [
        (429, openai("Limit 500, Used 500. Add a payment method under billing.", "rate_limit_exceeded")),
        (429, openai(code="slow_down")),
        (429, openai("Limit reached on requests per min. You have 3 per min and 200 per day.")),
        (429, openai("Please try again in 6m0s.")),
        (429, openai("Please try again in 900 milliseconds.")),
        (429, anthropic("rate_limit_error")),
        (429, anthropic("rate_limit_error", code="ramp_limit_exceeded")),
        (429, openai("The service is at capacity.", "429", type=None)),
        (429, gemini_limit("GenerateRequestsPerMinute")),
        (429, gemini_limit("GenerateRequestsPerMinute", limit=0.5)),
        (429, page("Too Many Requests")),
        (429, ""),
        (402, IN_FLIGHT),
        (200, router(429)),
        (200, anthropic("rate_limit_error")),
        (200, completion("error", error=router(429)["error"])),
    ],
    "TooLong": [
        (400, openai(code="context_length_exceeded")),
        (400, anthropic("invalid_request_error", "prompt is too long: 250000 tokens > 200000 maximum")),
        (400, local(400, "BadRequestError", "This model's maximum context length is 4096 tokens.")),
        (400, local(400, "exceed_context_size_error")),
        (500, local(500, "exceed_context_size_error")),
        (400, gemini(400, "INVALID_ARGUMENT", "The input exceeds the maximum number of tokens allowed.")),
        (400, router(400, error_type="context_length_exceeded")),
        (400, openai("the input is longer than the context length")),
        (402, router(402, reason="weight_exceeds_budget")),
        (402, router(402, reason="weight_exceeds_budget", limit_source="openrouter_in_flight_budget")),
        (413, anthropic("request_too_large")),
        (413, page("413")),
        (429, openai("Request too large for m: Limit 30000, Requested 41000.", "rate_limit_exceeded")),
        (200, openai(code="context_length_exceeded")),
    ],
    "Refused": [
        (400, openai(code="content_filter", type=None)),
        (400, openai(innererror={"code": "ResponsibleAIPolicyViolation"})),
        (400, openai(code="content_policy_violation")),
        (400, anthropic("invalid_request_error", "Output blocked by content filtering policy")),
        (400, openai("Your prompt was flagged as potentially violating our usage policy.", "invalid_prompt")),
        (400, openai("Content Exists Risk")),
        (400, openai(code="data_inspection_failed")),
        (400, router(400, error_type="content_policy_violation")),
        (400, router(400, error_type="refusal")),
        (403, router(403, reasons=["violence"], flagged_input="...")),
        (403, router(403, reasons=["fraud"], flagged_input=f'She wrote "{TICKET}"')),
        (403, router(403, patterns=["card number"])),
        (200, completion("content_filter")),
        (200, completion("stop", refusal="I cannot help with that.")),
        (200, {"content": [], "stop_reason": "refusal"}),
    ],
    "Invalid": [
        (400, openai(code="tool_use_failed", failed_generation=TICKET)),
        (400, openai(code="json_validate_failed", param="response_format")),
        (200, openai(code="output_parse_failed", type=None)),
    ],
    "Truncated": [
        (200, completion("length")),
        (200, {"content": [{"type": "text", "text": TICKET}], "stop_reason": "max_tokens"}),
    ],
    "BadRequest": [
        *((400, anthropic("invalid_request_error", code=code)) for code in MEDIA_CODES),
        (400, router(400, error_type="invalid_image")),
        (404, router(404, error_type="image_not_found")),
        (400, openai(param="messages[0].content")),
        (400, local(400, "BadRequestError", str([{"msg": "Field required", "input": TICKET}]))),
        (422, {"detail": [{"msg": "Field required", "input": {"role": "user", "content": TICKET}}]}),
        (400, page("Bad Request")),
        (200, anthropic("invalid_request_error")),
    ],
    "Auth": [
        (401, openai(code="invalid_api_key")),
        (401, anthropic("authentication_error")),
        (401, ""),
        (400, gemini(400, "INVALID_ARGUMENT", "No.", {"reason": "API_KEY_INVALID"})),
        (400, gemini(400, "INVALID_ARGUMENT", "Please pass a valid API key")),
        (403, anthropic("permission_error")),
        (403, openai(code="unsupported_country_region_territory")),
        (403, page("Attention Required!")),
        (200, anthropic("authentication_error")),
    ],
    "ModelNotFound": [
        (404, openai(code="model_not_found")),
        (404, anthropic("not_found_error")),
        (404, "404 page not found"),
        (400, openai(code="model_not_found")),
        (400, {"error": {"code": 400, "message": "No.", "availability": {"code": "model_not_found"}}}),
    ],
    "Fatal": [
        (400, openai(code="unsupported_parameter", param="max_tokens")),
        (400, openai(code="unsupported_value")),
        (400, openai("Invalid schema.", param="response_format")),
        (400, openai("Invalid schema.", param="tools[0].function.parameters")),
        (422, openai("Out of range.", param="temperature")),
        (400, anthropic("invalid_request_error", "seed: Extra inputs are not permitted")),
        (501, local(501, "not_supported_error")),
        (405, ""),
        (307, ""),
    ],
    "Timeout": [(408, ""), (200, router(408))],
    "Transient": [(409, openai("Lock conflict"))],
    "Server": [
        (500, anthropic("api_error")),
        (500, "Internal Server Error"),
        (504, anthropic("timeout_error")),
        (529, anthropic("overloaded_error")),
        (503, local(503, "unavailable_error", "Loading model")),
        (503, openai("server busy, maximum pending requests exceeded")),
        (503, router(503, "No provider is available")),
        *((status, page("Origin is down")) for status in (502, 503, 504, 520, 521, 522, 523, 524)),
        (502, ""),
        (200, router(502)),
        (200, anthropic("overloaded_error")),
        (200, completion("error", error=router(502)["error"])),
        (200, completion("error")),
        (200, completion("insufficient_system_resource")),
        (200, completion("aborted")),
        (200, completion(None)),
        (200, {"choices": []}),
        (200, page("Sign in to the network")),
        (200, '{"choices": [{"mess'),
        (200, ""),
        (204, ""),
    ],
}


@pytest.mark.parametrize(
    ("kind", "status", "body"), [(kind, *reply) for kind, replies in REPLIES.items() for reply in replies]
)
def test_a_model_reply_gets_its_type_raw_or_parsed(kind, status, body):
    assert classify(status, body).type == kind
    assert classify_reply(status, {}, body, NOW).type == kind


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *((status, "", "BadRequest") for status in (400, 401, 402, 403, 404, 405, 410)),
        (401, openai(code="invalid_api_key"), "BadRequest"),
        (403, {"error": "usage_limit_exceeded"}, "BadRequest"),
        (404, "There is no page called spend_limit", "BadRequest"),
        (404, "There is no page called request_too_large", "BadRequest"),
        (429, "Remaining limit: 0", "RateLimit"),
        (429, openai(code="insufficient_quota"), "Quota"),
        (501, "", "Server"),
    ],
)
def test_a_plain_url_speaks_for_its_row_only(status, body, kind):
    assert classify(status, body, model_api=False).type == kind


@pytest.mark.parametrize(
    ("status", "body", "should_retry", "kind"),
    [
        (500, "", "false", "Permanent"),
        (429, "", "false", "Permanent"),
        (500, "", "true", "Server"),
        (400, "", "true", "Transient"),
        (400, "", "false", "BadRequest"),
        (429, openai(code="insufficient_quota"), "true", "Quota"),
        (429, openai(code="insufficient_quota"), "false", "Quota"),
    ],
)
def test_x_should_retry_outranks_the_status_but_not_a_hopeless_body(status, body, should_retry, kind):
    assert classify(status, body, {"X-Should-Retry": should_retry}).type == kind


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, openai("Wrong key."), "HTTP 401: Wrong key."),
        (400, gemini(400, "INVALID_ARGUMENT", "Bad field."), "HTTP 400: Bad field."),
        (404, {"error": "no such model"}, "HTTP 404: no such model"),
        (422, {"detail": "Too short"}, "HTTP 422: Too short"),
        (502, page("Bad gateway"), "HTTP 502: Bad gateway"),
        (503, "<h1>Back\n  soon</h1>", "HTTP 503: Back soon"),
        (500, "", "HTTP 500"),
        (200, completion("error", error={"message": "Gone."}), "error inside an HTTP 200: Gone."),
        (200, completion("aborted"), "error inside an HTTP 200: the reply ended with aborted"),
    ],
)
def test_the_message_is_the_servers_own_words(status, body, message):
    assert classify(status, body).message == message


@pytest.mark.parametrize(
    ("headers", "kind"),
    [
        ({"retry-after": "86000"}, "Quota"),
        ({"retry-after": "600"}, "RateLimit"),
        ({"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "23h59m"}, "Quota"),
        *(
            (
                {
                    "x-ratelimit-limit-requests": "200",
                    "x-ratelimit-remaining-requests": left,
                    "x-ratelimit-reset-requests": "23h59m",
                },
                kind,
            )
            for left, kind in (("0", "Quota"), ("5", "RateLimit"))
        ),
    ],
)
def test_a_limit_that_lifts_only_hours_from_now_is_a_spent_account(headers, kind):
    assert classify(429, "", headers).type == kind
    assert classify(429, "", headers, model_api=False).type == "RateLimit"


def test_a_redirect_says_where_to():
    assert "/v2/chat" in classify(308, "", {"location": "/v2/chat"}).message


@pytest.mark.parametrize(
    "body",
    [
        *(None, 7, [], [[]], {}, {"error": None}, {"error": {"message": ["a"]}}, {"choices": [None]}),
        *({"error": {"message": "\ud83d"}}, {"error": {"at": object()}}, b"\xff\xfe\x00"),
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
@pytest.mark.parametrize("status", [200, 503])
def test_a_body_of_any_shape_is_classified(status, body):
    assert classify_reply(status, {}, body, NOW).type == "Server"


def test_one_bad_byte_does_not_hide_the_error_code():
    body = b'{"error": {"message": "caf\xe9", "code": 429}}'
    assert classify_reply(200, {}, body, NOW).type == "RateLimit"


@pytest.mark.parametrize(
    ("status", "uncertain"), [(500, True), (408, True), (200, True), (429, False), (409, False), (400, False)]
)
def test_only_a_fault_on_the_way_leaves_the_effect_in_doubt(status, uncertain):
    assert classify(status, "").uncertain is uncertain


def test_the_status_for_rules_is_the_one_inside_a_200():
    assert classify(200, router(503)).status == 503


def test_a_limit_on_calls_at_once_is_told_from_a_limit_on_rate():
    assert classify(402, IN_FLIGHT).crowded
    assert classify(429, openai("Too many concurrent requests")).crowded
    assert not classify(429, openai("Too many requests per minute")).crowded


def test_geminis_wait_is_in_the_body_unless_a_header_gives_one():
    body = gemini_limit("GenerateRequestsPerMinute")
    assert classify(429, body).retry_after == 34.07
    assert classify(429, body, {"Retry-After": "2"}).retry_after == 2


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("7", 7),
        ("0", 0),
        ("1.5", 1.5),
        (" 1m30s ", 90),
        ("Wed, 04 Mar 2026 12:00:30 GMT", 30),
        ("Wednesday, 04-Mar-26 12:00:30 GMT", 30),
        ("Wed Mar  4 12:00:30 2026", 30),
        ("Wed, 04 Mar 2026 11:00:00 GMT", 0),
        ("2026-03-04T13:00:30+01:00", 30),
        (str(int(NOW) + 30), 30),
        *((junk, None) for junk in ("", " ", "-1", "-1s", "nan", "inf", "1e999", "soon", "2026-13-45")),
        ("Wed, 99 Mar 2026 12:00:30 GMT", None),
        pytest.param("9" * 400 + "s", None, id="endless"),
    ],
)
def test_retry_after(value, seconds):
    assert classify(429, "", {"retry-after": value}).retry_after == seconds


@pytest.mark.parametrize(("milliseconds", "seconds"), [("250", 0.25), ("0", 0), ("-5", 9), ("x", 9)])
def test_a_usable_retry_after_ms_comes_first(milliseconds, seconds):
    assert retry_after({"retry-after-ms": milliseconds, "retry-after": "9"}, NOW) == seconds


def family(name, remaining, limit, reset):
    return {name.format("remaining"): remaining, name.format("limit"): limit, name.format("reset"): reset}


REQUESTS, TOKENS = "x-ratelimit-{}-requests", "x-ratelimit-{}-tokens"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (
            family(REQUESTS, "59", "60", "20ms") | family(TOKENS, "0", "9000", "6m0s"),
            [("requests", 59, 60, 0.02), ("tokens", 0, 9000, 360)],
        ),
        (family(REQUESTS, "1", "60", "1h2m3.5s"), [("requests", 1, 60, 3723.5)]),
        (family(TOKENS, "5", "10", "12"), [("tokens", 5, 10, 12)]),
        (
            family("anthropic-ratelimit-requests-{}", "4", "50", "2026-03-04T12:00:55Z")
            | family("anthropic-ratelimit-tokens-{}", "1000", "8000", "2026-03-04T11:59:59Z"),
            [("requests", 4, 50, 55), ("tokens", 1000, 8000, 0)],
        ),
        (family("x-ratelimit-{}", "0", "20", str(int(NOW + 40) * 1000)), [("requests", 0, 20, 40)]),
        (family(TOKENS, "-1", "-1", "0"), []),
        (family(TOKENS, "0", "0", "1s"), []),
        (family(TOKENS, "5", "10", "later"), []),
        ({"x-ratelimit-remaining-tokens": "5"}, []),
        ({}, []),
    ],
)
def test_rate_limit_headers(headers, expected):
    assert allowances(headers, NOW) == [Allowance(*fields) for fields in expected]


def test_a_model_that_cannot_take_tools_fails_every_row_alike():
    body = openai("registry.example/library/small:latest does not support tools", type="api_error")
    assert classify_reply(400, {}, body, NOW).type == "Fatal"
