"""Turn any exception into a Failure. Libraries are known by their shape and never imported."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import Failure, FatalError, PermanentError, Skip, TransientError
from .classify import classify_reply

_OWN = {Skip: "Skip", TransientError: "Transient", PermanentError: "Permanent", FatalError: "Fatal"}
_MODEL_LIBRARIES = {"openai", "anthropic", "litellm"}
_MODEL_PATH = re.compile(r"/(chat/completions|v1/(messages|responses|embeddings))\b")
_TIMEOUTS = {
    *("TimeoutError", "Timeout", "TimeoutException", "APITimeoutError", "TimeoutExpired"),
    *("ReadTimeoutError", "ConnectTimeoutError"),
}
_CONNECTION_ERRORS = {
    *("ConnectionError", "APIConnectionError", "TransportError", "ChunkedEncodingError", "URLError"),
    *("ClientConnectionError", "ClientPayloadError", "IncompleteRead", "gaierror", "ProtocolError"),
}
_UNSENT = {
    *("ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout", "ConnectTimeoutError"),
    *("ClientConnectorError", "ConnectionTimeoutError", "NewConnectionError", "EndpointConnectionError"),
}
_BAD_URLS = {"UnsupportedProtocol", "LocalProtocolError"}
_AWS_CODES = [
    (re.compile("Throttl|TooManyRequests|SlowDown|RequestLimitExceeded|ProvisionedThroughput"), "RateLimit"),
    (re.compile("ExpiredToken|UnrecognizedClient|InvalidClientTokenId|InvalidAccessKeyId|Signature"), "Auth"),
    (re.compile("RequestTimeout|ModelTimeout"), "Timeout"),
]
_PACKAGE = str(Path(__file__).parents[1])


def classify_exception(error: BaseException, wall_time: float) -> Failure:
    if isinstance(error, Failure):
        return error
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    chain = list(_chain(error))
    readings = [_read(link, wall_time) for link in chain]
    own = next((kind for cls, kind in _OWN.items() if isinstance(error, cls)), None)
    # `raise Mine from error` stands for its cause; an error raised while handling another is its own.
    cause = 0
    while readings[cause] is None and chain[cause].__cause__ is not None and cause + 1 < len(chain):
        cause += 1
    failure = readings[cause] or Failure(type(error).__name__, "")
    if own:
        failure.type = own
    if own or cause or not failure.message:
        failure.message = _text(error) or failure.message or type(error).__name__
    failure.classes = tuple(name for link in chain[: cause + 1] for name in _names(link))
    # An SDK retries by itself, so a refused connection proves nothing if a reset came first.
    reset = any(isinstance(link, ConnectionResetError | BrokenPipeError) for link in chain)
    failure.unsent = not reset and any(_UNSENT.intersection(_names(link)) for link in chain)
    failure.uncertain = not failure.unsent and any(reading and reading.uncertain for reading in readings)
    failure.exception = error
    if own != "Skip":
        failure.traceback = _traceback(error)
    return failure


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: Any = error
    for _ in range(10):
        yield link
        link = link.__cause__ or link.__context__ or getattr(link, "reason", None)
        if not isinstance(link, BaseException):
            return


def _names(error: BaseException) -> list[str]:
    return [cls.__name__ for cls in type(error).__mro__[:-1]]


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames, limit=-20))


def _read(error: BaseException, wall_time: float) -> Failure | None:
    """What one exception says by itself; None if it is nothing we know."""
    if isinstance(error, Failure):
        return None
    names = set(_names(error))
    from_sdk = any(cls.__module__.partition(".")[0] in _MODEL_LIBRARIES for cls in type(error).__mro__)
    with contextlib.suppress(Exception):  # a look-alike's attributes may hold, or raise, anything
        if "ClientError" in names and isinstance(getattr(error, "response", None), dict):
            return _read_aws(error, wall_time)
        if failure := _read_http(error, from_sdk, wall_time):
            return failure
    if "NoCredentialsError" in names or (from_sdk and "api_key" in _text(error).lower()):
        return Failure("Auth", _text(error))
    # urllib wraps everything, a mistyped URL included, in URLError.
    reason = getattr(error, "reason", None) if "URLError" in names else None
    if names & _BAD_URLS or isinstance(reason, str | FileNotFoundError):
        return None
    if names & _TIMEOUTS or isinstance(reason, TimeoutError):
        return Failure("Timeout", _text(error), uncertain=True)
    if names & _CONNECTION_ERRORS:
        return Failure("Connection", _text(error), uncertain=True)
    return None


def _read_http(error: Any, from_sdk: bool, wall_time: float) -> Failure | None:
    response = getattr(error, "response", None)  # a requests response is falsy when it is an error
    status = getattr(response, "status_code", None) or getattr(error, "status_code", None)
    if status is None and hasattr(error, "headers"):  # aiohttp, urllib
        status = getattr(error, "status", None)
    body = getattr(error, "body", None)
    if from_sdk and body and status is None:  # an error in the middle of a stream
        status = 200
    if not isinstance(status, int) or (status < 400 and not (from_sdk and body)):
        return None
    carrier = error if response is None else response
    headers = {name.lower(): value for name, value in (getattr(carrier, "headers", None) or {}).items()}
    if body is None:
        with contextlib.suppress(Exception):  # an unread stream has no text
            body = error.read(65_536) if hasattr(error, "read") else carrier.text
    url = getattr(carrier, "url", None) or getattr(getattr(error, "request_info", None), "url", "")
    model_api = from_sdk or bool(_MODEL_PATH.search(str(url)))
    failure = classify_reply(status, headers, body or _text(error), wall_time, model_api=model_api)
    if body and url and not model_api:
        failure.message = f"{failure.message[:300]} ({url})"
    return failure


def _read_aws(error: Any, wall_time: float) -> Failure:
    metadata = error.response.get("ResponseMetadata", {})
    is_model = error.operation_name.startswith(("InvokeModel", "Converse"))
    status, headers = metadata.get("HTTPStatusCode", 400), metadata.get("HTTPHeaders", {})
    failure = classify_reply(status, headers, _text(error), wall_time, model_api=is_model)
    for words, kind in _AWS_CODES:
        if words.search(error.response.get("Error", {}).get("Code", "")):
            failure.type, failure.uncertain = kind, kind == "Timeout"
    return failure
