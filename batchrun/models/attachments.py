"""Images and PDFs for a model. Nothing else is sent, whatever file a row names."""

import base64
import re
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import Failure
from .wire import Attachment

SIZE_LIMIT = 50_000_000
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_SIGN_OF_PDF = re.compile(r"\.pdf\b|/pdf(/|\?|$)|=pdf\b|application(/|%2F)pdf", re.IGNORECASE)


def is_of_unknown_type(address: str) -> bool:
    return not address.startswith("data:") and not urlsplit(address).path.lower().endswith(_IMAGE_SUFFIXES)


def looks_like_pdf(address: str) -> bool:
    return bool(_SIGN_OF_PDF.search(address))


def web_attachment(address: str, *, is_pdf: bool) -> Attachment:
    """The provider fetches it. batchrun never does, since a row could name any machine on this network."""
    name = Path(urlsplit(address).path).name
    return Attachment(name, "application/pdf" if is_pdf else "image/*", address, None)


def load_attachment(place: Path | str) -> Attachment:
    if isinstance(place, str):
        return web_attachment(place, is_pdf=Path(urlsplit(place).path).suffix.lower() == ".pdf")
    try:
        if not place.is_file():
            raise Failure(
                "BadRow", f"the attachment {place} is no file; paths start from the job file's folder"
            )
        if place.stat().st_size > SIZE_LIMIT:
            raise Failure("TooLong", f"the attachment {place} is over {SIZE_LIMIT:,} bytes")
        content = place.read_bytes()
    except OSError as error:
        raise Failure("BadRow", f"the attachment {place} cannot be read: {error.strerror}") from None
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            return Attachment(place.name, media_type, None, base64.b64encode(content).decode())
    raise Failure("BadRow", f"the attachment {place} is no PNG, JPEG, GIF, WebP or PDF")
