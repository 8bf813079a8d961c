"""Turn any exception into a Failure. Libraries are known by their shape and never imported."""

import contextlib
import errno
import os
import re
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..errors import ERROR_TYPES, Failure, FatalError, PermanentError, Skip, TransientError
from .classify import classify_reply

_OWN = {Skip: "Skip", TransientError: "Transient", PermanentError: "Permanent", FatalError: "Fatal"}
_MODEL_LIBRARIES = {"openai", "anthropic", "litellm"}
_MODEL_PATH = re.compile(r"(/chat/completions|/v1/(messages|responses|embeddings)|:\w*[gG]enerateContent)/?$")
_SDK_ENDINGS = {"LengthFinishReasonError": "Truncated", "ContentFilterFinishReasonError": "Refused"}
_TIMEOUTS = {
    *("TimeoutError", "Timeout", "TimeoutException", "APITimeoutError", "TimeoutExpired"),
    *("ReadTimeoutError", "ConnectTimeoutError"),
}
_CONNECTION_ERRORS = {
    *("ConnectionError", "APIConnectionError", "TransportError", "ChunkedEncodingError", "URLError"),
    *("ClientConnectionError", "ClientPayloadError", "IncompleteRead", "gaierror", "ProtocolError"),
    *("ConnectionClosedError", "ResponseStreamingError", "IncompleteReadError", "BadStatusLine"),
    *("NewConnectionError", "HttpProcessingError"),
}
_UNSENT = {
    *("ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout", "ConnectTimeoutError"),
    *("ClientConnectorError", "ConnectionTimeoutError", "NewConnectionError", "EndpointConnectionError"),
    "PoolTimeout",
}
_BAD_URLS = {"UnsupportedProtocol", "LocalProtocolError"}
# The machine has run out of something, so the next row would fare no better.
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
NO_THREAD = (
    "The system allows no more threads. Lower limits.concurrency, or raise `ulimit -u`, `ulimit -v` "
    "or the container's limit."
)
_AWS_CODES = [
    (re.compile("Throttl|TooManyRequests|SlowDown|RequestLimitExceeded|ProvisionedThroughput"), "RateLimit"),
    (re.compile("ExpiredToken|UnrecognizedClient|InvalidClientTokenId|InvalidAccessKeyId|Signature"), "Auth"),
    (re.compile("RequestTimeout|ModelTimeout"), "Timeout"),
]
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LONGEST_CHAIN = 50
# How long a reply's unread body is waited for, in seconds.
_BODY_WAIT = 0.25


def classify_exception(error: BaseException, wall_time: float) -> Failure:
    error, *siblings = _leaves(error)
    if isinstance(error, Failure):
        return error
    chain = list(_chain(error))
    readings = [_read(link, wall_time) for link in chain]
    own = next((kind for cls, kind in _OWN.items() if isinstance(error, cls)), None)
    # `raise Mine from error` stands for its cause; an error raised while handling another is its own.
    cause = 0
    while readings[cause] is None and chain[cause].__cause__ is not None and cause + 1 < len(chain):
        cause += 1
    failure = readings[cause] or Failure(_type_name(error), "")
    if own:
        failure.type = own
    if own or cause or not failure.message:
        failure.message = _text(error) or failure.message or type(error).__name__
    failure.classes = tuple(name for link in chain[: cause + 1] for name in _names(link))
    failure.unsent, failure.uncertain = _delivery(chain, readings)
    for sibling in siblings:
        other = classify_exception(sibling, wall_time)
        failure.unsent &= other.unsent
        failure.uncertain |= other.uncertain
    failure.exception = error
    if own != "Skip":
        failure.traceback = _traceback(error)
    return failure


def is_out_of_threads(error: BaseException) -> bool:
    """Python has no class for it."""
    return isinstance(error, RuntimeError) and _text(error) == "can't start new thread"


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


def _chain(error: BaseException) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        yield error
        below = (error.__cause__, error.__context__, *error.args)
        link = next((link for link in below if isinstance(link, BaseException)), None)
        if link is None:
            return
        error = _leaves(link)[0]


def _delivery(chain: list[BaseException], readings: list[Failure | None]) -> tuple[bool, bool]:
    """Whether nothing was sent, and whether something may have happened.

    A chain can span several calls, as when a task tries a second server while handling the first one's
    error. A refused connection speaks only for its own call.
    """
    calls = [[0]]
    for index in range(1, len(chain)):
        if not _wraps(chain[index - 1], chain[index]):
            calls.append([])
        calls[-1].append(index)
    unsent, uncertain = [], False
    for call in calls:
        names = {name for index in call for name in _names(chain[index])}
        # A library may retry by itself, so a refused connection proves nothing if a reset came first.
        unsent.append(bool(names & _UNSENT) and not names & {"ConnectionResetError", "BrokenPipeError"})
        known = filter(None, (readings[index] for index in call))
        uncertain |= not unsent[-1] and any(reading.uncertain for reading in known)
    return unsent[0] and not uncertain, uncertain


def _wraps(outer: BaseException, inner: BaseException) -> bool:
    if outer.__cause__ is inner or any(argument is inner for argument in outer.args):
        return True
    # httpcore cuts the link from a timeout while connecting to the socket's own.
    return isinstance(inner, TimeoutError) and "ConnectTimeout" in _names(outer)


def _type_name(error: BaseException) -> str:
    """A class that only shares a name with an error type, like queue.Empty, must not be handled as one."""
    cls = type(error)
    taken = cls.__name__ in ERROR_TYPES or cls.__name__ == "Skip"
    return f"{cls.__module__.strip('_')}.{cls.__name__}" if taken else cls.__name__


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
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        remedy = (
            "Make room" if error.errno in _EXHAUSTED[:2] else "Lower the concurrency, or raise `ulimit -n`"
        )
        return Failure("Fatal", f"{_text(error)}. {remedy}.", uncertain=True)
    if is_out_of_threads(error):
        return Failure("Fatal", NO_THREAD, uncertain=True)
    names = set(_names(error))
    from_sdk = any(cls.__module__.partition(".")[0] in _MODEL_LIBRARIES for cls in type(error).__mro__)
    if error.__cause__ is not None and "HttpProcessingError" in _names(error.__cause__):
        return None  # aiohttp gives a reply that it could not parse the status 400
    with contextlib.suppress(Exception):  # a look-alike's attributes may hold, or raise, anything
        if "ClientError" in names and isinstance(getattr(error, "response", None), dict):
            return _read_aws(error, wall_time)
        if failure := _read_http(error, from_sdk, wall_time):
            return failure
    if "NoCredentialsError" in names or (from_sdk and "api_key" in _text(error).lower()):
        return Failure("Auth", _text(error))
    if from_sdk and (ending := _SDK_ENDINGS.get(type(error).__name__)):
        return Failure(ending, _text(error))
    # urllib wraps everything, a mistyped URL included, in URLError.
    reason = getattr(error, "reason", None) if "URLError" in names else None
    if names & _BAD_URLS or isinstance(reason, str | FileNotFoundError):
        return None
    # requests reports a stalled body as a ConnectionError that holds the timeout.
    for held in error.args if names & _CONNECTION_ERRORS else ():
        if isinstance(held, BaseException):
            names.update(_names(held))
    # In urllib3 a refused connection is a kind of timeout.
    if names & _TIMEOUTS and "NewConnectionError" not in names:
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
        body = _body(carrier)
    url = str(getattr(carrier, "url", None) or getattr(getattr(error, "request_info", None), "url", ""))
    model_api = from_sdk or bool(_MODEL_PATH.search(urlsplit(url).path))
    # The exception's own text comes last: it holds the URL, whose words say nothing about the error.
    phrases = (getattr(carrier, name, None) for name in ("reason_phrase", "reason", "message"))
    body = body or next(filter(None, phrases), None) or ("" if url else _text(error))
    failure = classify_reply(status, headers, body, wall_time, model_api=model_api)
    if url and not model_api:
        failure.message = failure.message.replace(f"HTTP {status}", f"HTTP {status} from {url}", 1)
    return failure


def _body(reply: Any) -> Any:
    """urllib, and requests when streaming, leave the body on the socket, where it may never arrive."""
    found = []
    is_file = isinstance(reply, OSError) and hasattr(reply, "read")  # urllib

    def read() -> None:
        with contextlib.suppress(Exception):  # it may be cut off, closed or an unread stream
            found.append(reply.read(65_536) if is_file else reply.text)

    if getattr(reply, "_content_consumed", True) and not is_file:
        read()
    else:
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        reader.join(_BODY_WAIT)
    return found[0] if found else None


def _read_aws(error: Any, wall_time: float) -> Failure:
    metadata = error.response.get("ResponseMetadata", {})
    is_model = error.operation_name.startswith(("InvokeModel", "Converse"))
    status, headers = metadata.get("HTTPStatusCode", 400), metadata.get("HTTPHeaders", {})
    failure = classify_reply(status, headers, _text(error), wall_time, model_api=is_model)
    if failure.type == "Quota":  # A day's limit has the same code as a minute's.
        return failure
    for words, kind in _AWS_CODES:
        if words.search(error.response.get("Error", {}).get("Code", "")):
            failure.type, failure.uncertain = kind, kind == "Timeout"
    return failure
