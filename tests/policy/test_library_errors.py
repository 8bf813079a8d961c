"""The exceptions that real HTTP libraries raise, provoked by a server on loopback."""

import asyncio
import json
import os
import pickle
import queue
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import botocore.config
import botocore.session
import httpx
import pytest
import requests
import urllib3
from groups import with_sdks

from batchrun.errors import Failure, FatalError, PermanentError, Skip, TransientError
from batchrun.policy.exceptions import classify_exception
from batchrun.policy.secrets import Redactor

pytestmark = with_sdks
PATIENT, HASTY = 10.0, 0.05
CHAT = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
BILLING = {"error": {"message": "Pay up.", "type": "insufficient_quota", "code": "insufficient_quota"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.script(self)

    def log_message(self, *arguments):
        pass


def reply(status, body=None, headers=None, missing=0):
    """`missing` is how many more bytes are promised than sent."""
    body = {"error": {"message": "No luck."}} if body is None else body
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    sent = {"Content-Type": "application/json", "Content-Length": len(data) + missing, **(headers or {})}

    def script(handler):
        handler.send_response(status)
        for name, value in sent.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(data)

    return script


def silence(handler):
    handler.server.released.wait(PATIENT)


def stall(status):
    def script(handler):
        reply(status, missing=100)(handler)
        silence(handler)

    return script


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    os.close(handler.connection.detach())


def hang_up(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


def garble(handler):
    handler.wfile.write(b"this is not HTTP\r\n\r\n")


@pytest.fixture(scope="module", autouse=True)
def no_outside_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("AWS_", "OPENAI_", "ANTHROPIC_")):
                patch.delenv(name)
        patch.setenv("no_proxy", "*")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "NETRC"):
            patch.setenv(name, os.devnull)
        yield


@pytest.fixture
def serve():
    """Sets what the server does with a request, and returns its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.released = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

        def set_script(script):
            server.script = script
            return f"http://127.0.0.1:{server.server_port}"

        yield set_script
        server.released.set()
        server.shutdown()


@pytest.fixture
def closed_url(serve):  # after the server has its port, so that it cannot take this one
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def via_openai(url, timeout=PATIENT, stream=False):
    import openai

    with openai.OpenAI(base_url=url, api_key="dummy", max_retries=0, timeout=timeout) as client:
        list(client.chat.completions.create(**CHAT, stream=stream))


def via_anthropic(url, timeout=PATIENT, stream=False):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0, timeout=timeout) as client:
        list(client.messages.create(**CHAT, stream=stream))


def via_httpx(url, timeout=PATIENT):
    # Plain HTTP needs no certificates, and loading them is slow.
    httpx.post(url, timeout=timeout, trust_env=False, verify=False).raise_for_status()


def via_requests(url, timeout=PATIENT, stream=False):
    requests.post(url, timeout=timeout, stream=stream).raise_for_status()


def via_aiohttp(url, timeout=PATIENT):
    async def call():
        limit = aiohttp.ClientTimeout(sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limit) as session, session.post(url) as response:
            response.raise_for_status()
            await response.read()

    asyncio.run(call())


def via_urllib(url, timeout=PATIENT):
    with urllib.request.urlopen(url, b"", timeout) as response:
        response.read()


@pytest.fixture(scope="module", autouse=True)
def aws_session(no_outside_settings):
    """One for all tests, because it caches the service descriptions."""
    aws.session = botocore.session.Session()


def aws(service, url, timeout):
    return aws.session.create_client(
        service,
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(retries={"max_attempts": 0}, read_timeout=timeout, proxies={}),
    )


def via_bedrock(url, timeout=PATIENT):
    aws("bedrock-runtime", url, timeout).invoke_model(modelId="m", body=b"{}")["body"].read()


def via_dynamodb(url, timeout=PATIENT):
    aws("dynamodb", url, timeout).describe_table(TableName="orders")


PLAIN = [via_httpx, via_requests, via_aiohttp, via_urllib]
SDKS = [via_openai, via_anthropic]
ALL = [*PLAIN, *SDKS, via_bedrock, via_dynamodb]


def raised(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


def classify(error):
    return classify_exception(error, time.time())


def failure_of(call, *arguments, **options):
    return classify(raised(call, *arguments, **options))


def verdict(failure):
    return failure.type, failure.unsent, failure.uncertain


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("call", [*PLAIN, via_dynamodb])
def test_a_plain_urls_refusal_is_the_rows(serve, call, status):
    failure = failure_of(call, serve(reply(status)))
    assert (failure.status, *verdict(failure)) == (status, "BadRequest", False, False)


@pytest.mark.parametrize(("status", "kind"), [(401, "Auth"), (403, "Auth"), (404, "ModelNotFound")])
@pytest.mark.parametrize("call", [*SDKS, via_bedrock])
def test_a_model_sdks_refusal_is_the_accounts(serve, call, status, kind):
    failure = failure_of(call, serve(reply(status)))
    assert (failure.status, *verdict(failure)) == (status, kind, False, False)


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/v1/chat/completions?api-version=1", "Auth"),
        ("/v1/messages", "Auth"),
        ("/v1beta/models/m:generateContent", "Auth"),
        ("/v1/messages/17", "BadRequest"),
        ("/search?q=/chat/completions", "BadRequest"),
    ],
)
@pytest.mark.parametrize("call", PLAIN)
def test_a_model_called_by_hand_is_known_by_its_path(serve, call, path, kind):
    assert failure_of(call, serve(reply(401)) + path).type == kind


@pytest.mark.parametrize("call", PLAIN)
def test_a_url_is_shown_but_its_words_are_no_evidence(serve, call):
    url = serve(reply(429, "")) + "/docs/insufficient_quota"
    failure = failure_of(call, url)
    assert (failure.type, failure.message) == ("RateLimit", f"HTTP 429 from {url}: Too Many Requests")


@pytest.mark.parametrize("call", ALL)
def test_a_rate_limit_keeps_its_retry_after(serve, call):
    failure = failure_of(call, serve(reply(429, headers={"Retry-After": "7"})))
    assert (failure.retry_after, *verdict(failure)) == (7, "RateLimit", False, False)


@pytest.mark.parametrize("call", [*SDKS, via_httpx, via_requests, via_urllib])  # aiohttp keeps no body
def test_a_billing_429_is_no_rate_limit(serve, call):
    failure = failure_of(call, serve(reply(429, BILLING)))
    assert failure.type == "Quota"
    assert failure.message.endswith("Pay up.")


@pytest.mark.parametrize("call", ALL)
def test_a_server_error_may_have_acted(serve, call):
    failure = failure_of(call, serve(reply(500)))
    assert (failure.status, *verdict(failure)) == (500, "Server", False, True)


@pytest.mark.parametrize("script", [silence, stall(200)], ids=["no reply", "half a body"])
@pytest.mark.parametrize("call", ALL)
def test_a_timeout_may_have_acted(serve, call, script):
    assert verdict(failure_of(call, serve(script), HASTY)) == ("Timeout", False, True)


@pytest.mark.parametrize("script", [reset, hang_up, garble, pytest.param(reply(200, missing=99), id="cut")])
@pytest.mark.parametrize("call", ALL)
def test_a_broken_connection_may_have_acted(serve, call, script):
    assert verdict(failure_of(call, serve(script))) == ("Connection", False, True)


def via_urllib3(url):
    urllib3.request("POST", url, retries=0)


def via_async_httpx(url):
    async def call():
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            await client.post(url)

    asyncio.run(call())


@pytest.mark.parametrize("call", [*ALL, via_urllib3, via_async_httpx])
def test_a_refused_connection_sent_nothing(closed_url, call):
    assert verdict(failure_of(call, closed_url)) == ("Connection", True, False)


@pytest.mark.parametrize("call", [*SDKS, via_httpx, via_requests, via_bedrock])
def test_a_timeout_while_connecting_sent_nothing(closed_url, call, monkeypatch):
    def time_out(*arguments):
        raise TimeoutError("timed out")

    monkeypatch.setattr(socket.socket, "connect", time_out)
    assert verdict(failure_of(call, closed_url)) == ("Timeout", True, False)


@pytest.mark.parametrize("refused_first", [True, False])
@pytest.mark.parametrize("script", [silence, hang_up, pytest.param(reply(500), id="500")])
@pytest.mark.parametrize("call", [*PLAIN, via_openai, via_bedrock])
def test_one_servers_refusal_does_not_clear_a_call_to_another(serve, closed_url, call, script, refused_first):
    first, second = (closed_url, serve(script))[:: 1 if refused_first else -1]

    def task():
        try:
            call(first, HASTY)
        except Exception:
            call(second, HASTY)

    failure = failure_of(task)
    assert (failure.unsent, failure.uncertain) == (False, True)


@pytest.mark.parametrize("call", PLAIN)
def test_a_mistyped_url_is_not_worth_retrying(call):
    error = raised(call, "htp://127.0.0.1/")
    assert verdict(classify(error)) == (type(error).__name__, False, False)


@pytest.mark.parametrize(
    ("call", "event", "kind"),
    [
        (via_openai, {"error": {"message": "Busy.", "code": 503}}, "Server"),
        (via_openai, BILLING, "Quota"),
        (via_anthropic, {"type": "error", "error": {"type": "overloaded_error"}}, "Server"),
        (via_anthropic, {"type": "error", "error": {"type": "rate_limit_error"}}, "RateLimit"),
    ],
)
def test_an_error_in_the_middle_of_a_stream(serve, call, event, kind):
    url = serve(reply(200, f"event: error\ndata: {json.dumps(event)}\n\n"))
    assert failure_of(call, url, stream=True).type == kind


@pytest.mark.parametrize(("ending", "kind"), [("length", "Truncated"), ("content_filter", "Refused")])
def test_openais_parser_rejecting_an_unfinished_reply(serve, ending, kind):
    import openai

    url = serve(reply(200, {"choices": [{"finish_reason": ending, "message": {"content": "Hel"}}]}))
    with openai.OpenAI(base_url=url, api_key="dummy", max_retries=0) as client:
        assert failure_of(client.chat.completions.parse, **CHAT).type == kind


@pytest.mark.parametrize("call", SDKS)
def test_an_sdk_passes_on_bodies_that_are_not_its_own(serve, call):
    assert (
        failure_of(call, serve(reply(502, "<title>Bad gateway</title>"))).message == "HTTP 502: Bad gateway"
    )
    array = [{"error": {"code": 429, "details": [{"retryDelay": "3s"}]}}]
    assert failure_of(call, serve(reply(429, array))).retry_after == 3


@pytest.mark.parametrize(
    ("code", "kind"),
    [("ThrottlingException", "RateLimit"), ("ExpiredTokenException", "Auth"), ("Validation", "BadRequest")],
)
def test_aws_says_what_a_400_means_in_its_code(serve, code, kind):
    assert failure_of(via_dynamodb, serve(reply(400, {"__type": code, "message": "No."}))).type == kind


@pytest.mark.parametrize(("call", "options"), [(via_urllib, {}), (via_requests, {"stream": True})])
def test_an_error_body_that_never_arrives_is_not_waited_for(serve, call, options):
    error = raised(call, serve(stall(503)), **options)
    started = time.monotonic()
    assert classify(error).type == "Server"
    assert time.monotonic() - started < PATIENT / 2


def test_a_long_body_is_not_cut_in_the_middle_of_a_key(serve):
    key = "0123456789abcdef" * 2
    failure = failure_of(via_httpx, serve(reply(403, f"{key} " * 100)))
    assert "0" not in Redactor({"SHOP_KEY": key}, ()).clean(failure).message.partition(": ")[2]


class LookupFailed(Exception):
    pass


def wrapped(wrapper, call, url):
    try:
        call(url)
    except Exception as error:
        raise wrapper("no order") from error


@pytest.mark.parametrize("call", ALL)
def test_a_wrapped_error_stands_for_its_cause(serve, closed_url, call):
    error = raised(wrapped, LookupFailed, call, serve(reply(429, headers={"Retry-After": "7"})))
    failure = classify(error)
    assert (failure.type, failure.status, failure.retry_after) == ("RateLimit", 429, 7)
    assert failure.message == "no order"
    assert {"LookupFailed", type(error.__cause__).__name__} <= set(failure.classes)
    assert verdict(failure_of(wrapped, LookupFailed, call, closed_url)) == ("Connection", True, False)


@pytest.mark.parametrize(
    ("wrapper", "kind"),
    [(Skip, "Skip"), (TransientError, "Transient"), (PermanentError, "Permanent"), (FatalError, "Fatal")],
)
def test_a_tasks_own_verdict_wins_but_the_doubt_stays(serve, wrapper, kind):
    failure = failure_of(wrapped, wrapper, via_requests, serve(reply(500)))
    assert (failure.message, *verdict(failure)) == ("no order", kind, False, True)


def test_a_bug_in_an_error_handler_is_a_bug(serve):
    def task():
        try:
            via_requests(serve(reply(503)))
        except requests.HTTPError as error:
            return error.response.json()["reason"]

    failure = failure_of(task)
    assert (failure.status, *verdict(failure)) == (None, "KeyError", False, True)
    assert '["reason"]' in failure.traceback


def test_a_group_is_its_first_error_and_in_doubt_if_any_is(serve, closed_url):
    errors = [raised(via_httpx, closed_url), raised(via_httpx, serve(reset))]
    assert verdict(classify(ExceptionGroup("", errors[:1]))) == ("Connection", True, False)
    assert verdict(classify(ExceptionGroup("", errors))) == ("Connection", False, True)


def test_a_wrapped_group_stands_for_its_error():
    error = LookupFailed()
    error.__cause__ = ExceptionGroup("", [TimeoutError()])
    assert verdict(classify(error)) == ("Timeout", False, True)


def test_a_failure_passes_through_even_from_a_group():
    failure = Failure("InDoubt", "cut off")
    assert classify(failure) is failure
    assert classify(ExceptionGroup("", [ExceptionGroup("", [failure])])) is failure


def test_a_class_named_like_an_error_type_is_not_taken_for_it():
    failure = failure_of(queue.Queue().get_nowait)
    assert (failure.type, failure.classes[0]) == ("queue.Empty", "Empty")


def test_an_exception_that_misbehaves_keeps_its_name():
    class Odd(Exception):
        def __str__(self):
            raise RuntimeError

        response = reason = property(__str__)

    error = Odd()
    error.__cause__ = error
    assert str(classify(error)) == "Odd: Odd"


def test_an_sdk_failure_can_leave_a_worker_process(serve):
    failure = failure_of(via_openai, serve(reply(429, headers={"Retry-After": "7"})))
    assert vars(pickle.loads(pickle.dumps(failure))) == vars(failure) | {"exception": None}


def test_the_classifier_imports_none_of_these_libraries():
    program = (
        "import sys; from batchrun.policy.exceptions import classify_exception;"
        "print(classify_exception(ConnectionResetError(), 0).type, *sys.modules)"
    )
    kind, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    libraries = {"openai", "anthropic", "httpx", "httpx2", "requests", "urllib3", "aiohttp", "botocore"}
    assert kind == "Connection"
    assert not set(modules) & {*libraries, "urllib.request", "urllib.error"}
