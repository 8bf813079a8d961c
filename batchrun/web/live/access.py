"""Who may use the page: a browser on this machine that has been given the address."""

import hmac
import re
import secrets

from aiohttp import web

# With any port, since a tunnel may use another. Any other name is a stranger's that points here.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")


class Access:
    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        # Opens the page once. Other users can read the command line that starts a browser.
        self.ticket = secrets.token_urlsafe(24)
        # Browsers share cookies between ports.
        self._cookie = f"batchrun-{port}"

    def check(self, request: web.Request) -> None:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text="This page answers only as 127.0.0.1 or localhost.")
        origin = request.headers.get("Origin")
        if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
            raise web.HTTPForbidden(text="This page takes requests only from itself.")
        given = request.query.get("token", "")
        if _is_same(given, self.ticket):
            self.ticket = secrets.token_urlsafe(24)
        elif not (_is_same(given, self.token) or _is_same(request.cookies.get(self._cookie, ""), self.token)):
            raise web.HTTPForbidden(
                text="First open the address that `batchrun view` printed, with its token. "
                "This link then works as it is."
            )

    def remember(self, response: web.StreamResponse) -> None:
        """So that links need no token, and can be bookmarked and passed on."""
        response.set_cookie(self._cookie, self.token, httponly=True, samesite="Strict")


def _is_same(given: str, secret: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, secret)
