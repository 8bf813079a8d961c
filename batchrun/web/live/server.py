"""The page's addresses, and the server that answers them."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable

from aiohttp import web

from ...checkpoint.database import open_checkpoint
from ...errors import UsageError, WriteError
from . import batches, changes, rows, score
from .access import Access
from .visit import ASSETS, BatchVisit, Site, Visit

# A fixed one keeps bookmarks working from day to day.
USUAL_PORT = 8760
LARGEST_FORM = 32_000_000
_HEADERS = {
    "Content-Security-Policy": f"{ASSETS.policy}; connect-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Screen = Callable[[Visit], web.Response]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def listen(port: int | None) -> socket.socket:
    """On loopback. With no port named, the usual one, or a free one if that is taken."""
    if port is None:
        with contextlib.suppress(UsageError):
            return listen(USUAL_PORT)
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise UsageError(f"--port {port} cannot be used: {error.strerror}. Choose another.") from None


def serve(site: Site, access: Access, listener: socket.socket) -> None:
    """Until a signal comes."""
    # A request gives up the interpreter at each step of a query, and must not wait long for a scan each time.
    sys.setswitchinterval(0.0002)
    app = application(site, access)
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)


def application(site: Site, access: Access) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        access.check(request)
        try:
            response = await handler(request)
        except (UsageError, WriteError) as error:
            response = Visit(site, {}, {}).page("problem.html", 400, problem=str(error))
        except web.HTTPClientError as error:
            response = Visit(site, {}, {}).page("problem.html", error.status, problem=error.text)
        if "token" in request.query:
            access.remember(response)
        return response

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app = web.Application(middlewares=[guard], client_max_size=LARGEST_FORM)
    app.on_response_prepare.append(add_headers)
    batch = "/jobs/{job}/{batch}"
    routes = [
        ("GET", "/", batches.jobs),
        ("GET", "/jobs/{job}", batches.jobs),
        ("GET", batch, _of_batch(batches.overview)),
        ("GET", f"{batch}/failures", _of_batch(batches.failures)),
        ("GET", f"{batch}/compare", _of_batch(batches.compare)),
        ("GET", f"{batch}/score", _of_batch(score.score)),
        ("GET", f"{batch}/rows", _of_batch(rows.rows)),
        ("GET", f"{batch}/rows/{{row}}", _of_batch(rows.story)),
        ("GET", f"{batch}/results.{{format}}", _of_batch(rows.download)),
        ("POST", f"{batch}/{{change}}", _of_batch(changes.carry_out)),
        ("POST", "/dismiss", _dismiss),
    ]
    app.add_routes(web.route(method, path, _handler(site, screen)) for method, path, screen in routes)
    return app


def _handler(site: Site, screen: Screen) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            form = await request.post() if request.method == "POST" else request.query
        except ValueError, LookupError:
            raise UsageError("The form cannot be read. Go back, and send it again.") from None
        given = {name: value for name, value in form.items() if isinstance(value, str)}
        job, seen = request.match_info.get("job"), request.headers.get("Seen")
        stamp = site.stamp(job)
        if stamp and stamp == seen:
            return web.Response(status=204)
        return await asyncio.to_thread(
            screen, Visit(site, request.match_info, given, stamp, seen is not None)
        )

    return handle


def _of_batch(screen: Callable[[BatchVisit], web.Response]) -> Screen:
    def show(visit: Visit) -> web.Response:
        folder = batches.find_job(visit, visit.path["job"])
        with open_checkpoint(folder.checkpoint) as db:
            return screen(BatchVisit(visit, folder, db, batches.find_batch(db, visit.path["batch"])))

    return show


def _dismiss(visit: Visit) -> web.Response:
    visit.site.commands.dismiss(visit.number("command", 0))
    return web.Response(status=204)
