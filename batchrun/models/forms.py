"""The form in which a request is sent, which steps down to what the server turns out to take.

Replies and an agent's turns are stored under the request that `Wire.request` builds. So whatever depends on
the server is applied here, to a copy, and a request stays the same one from run to run.
"""

import re
from typing import NamedTuple

from ..errors import Failure
from .attachments import is_of_unknown_type, looks_like_pdf, web_attachment
from .wire import Json, Wire

# How servers report a part of a request that they do not support.
_REFUSALS = ("BadRequest", "Fatal", "Server", "ModelNotFound")
# A 5xx counts only with such words, since a passing fault may name the same part.
_UNSUPPORTED = re.compile(
    r"support|invalid|unknown|unrecognized|not (allowed|implemented|available)|pars(e|ing)|compil|conver",
    re.IGNORECASE,
)
_ABOUT_FORMAT = re.compile(
    r"response.?format|output.?(config|format)|text\.format|schema|grammar|json.?(object|mode)"
    r"|structured.?output|guided.?(json|decoding)|requested parameters",
    re.IGNORECASE,
)
# Fields that batchrun adds and can do without, and the words in which servers refuse them.
_EXTRAS = {
    "include": re.compile(r"""encrypted.content|['"`]include\b|: include\b""", re.IGNORECASE),
    "stream_options": re.compile("stream_options|include_usage"),
    "encoding_format": re.compile("encoding.?format|base64", re.IGNORECASE),
}
_ABOUT_ATTACHMENT = re.compile("image|pdf|file|media|document", re.IGNORECASE)


class Form(NamedTuple):
    # An index into the wire's `formats`.
    format: int = 0
    left_out: frozenset[str] = frozenset()
    # A web address that shows no type is sent as a PDF where an image was guessed, and the reverse.
    second_guess: bool = False


def in_form(wire: Wire, request: Json, form: Form) -> Json:
    """Raises Failure for an attachment that the server cannot be given."""
    if wire.formats:
        request = wire.with_format(request, wire.formats[form.format])
        if not wire.instruction and (form.format or not wire.shows_schema):
            request = wire.with_instruction(request, wire.schema_in_words)
    if form.left_out:
        request = {name: value for name, value in request.items() if name not in form.left_out}
    if parts := wire.opening_parts(request):
        request = wire.with_opening_parts(request, [_part_in_form(wire, part, form) for part in parts])
    return request


def _part_in_form(wire: Wire, part: Json, form: Form) -> Json:
    if (address := _guessed_address(wire, part)) and looks_like_pdf(address) != form.second_guess:
        part = wire.attachment(web_attachment(address, is_pdf=True))
    return wire.fit_part(part)


def _guessed_address(wire: Wire, part: Json) -> str | None:
    address = wire.image_address(part)
    return address if address and is_of_unknown_type(address) else None


def next_form(wire: Wire, request: Json, form: Form, failure: Failure, error: str) -> Form | None:
    """What to try after this error; None if it is not about the form. `error` is the reply's whole body."""
    if failure.type not in _REFUSALS or (failure.type == "Server" and not _UNSUPPORTED.search(error)):
        return None
    for name, wording in _EXTRAS.items():
        is_ours = name in request and name not in wire.body
        if is_ours and name not in form.left_out and wording.search(error):
            return form._replace(left_out=form.left_out | {name})
    if form.format + 1 < len(wire.formats) and _ABOUT_FORMAT.search(error):
        return form._replace(format=form.format + 1)
    has_guessed = any(_guessed_address(wire, part) for part in wire.opening_parts(request))
    may_be_wrong = has_guessed and failure.type == "BadRequest" and _ABOUT_ATTACHMENT.search(error)
    if may_be_wrong and wire.takes_pdf_addresses and not form.second_guess:
        return form._replace(second_guess=True)
    return None
