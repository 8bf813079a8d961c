"""Proxies, certificate authorities and connections. Only the test's own proxy knows where NAME is."""

import asyncio
import base64
import contextlib
import gc
import http.server
import os
import platform
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
import trustme
import truststore
from aiohttp import web
from project import QUICK, nonzero, read_csv, read_json_lines, rows
from protocols import PROTOCOLS, Say

import batchrun
from batchrun.models.network import proxy_for

NAME = "models.test"
INTERNAL_ERROR_ALERT = bytes([21, 3, 3, 0, 2, 2, 80])
KEY = "key-0123456789abcdef"


def relay(near, port, opening=b""):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
        far.sendall(opening)
        while source := select.select([near, far], [], [])[0][0]:
            if not (data := source.recv(65_536)):
                return
            (far if source is near else near).sendall(data)


@contextlib.contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as listener:
        listener.daemon_threads, listener.port = True, listener.server_address[1]
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.fixture
def tls(project, server, monkeypatch):
    """The model server behind a certificate from the authority in ca.pem."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(NAME, "127.0.0.1").configure_cert(context)
    project.write("ca.pem", authority.cert_pem.bytes())

    class Front(socketserver.BaseRequestHandler):
        def handle(self):
            if front.alerts:
                front.alerts -= 1
                self.request.recv(65_536)
                self.request.sendall(INTERNAL_ERROR_ALERT)
                return
            with contextlib.suppress(OSError), context.wrap_socket(self.request, server_side=True) as near:
                relay(near, server.port)

    with serving(Front) as front:
        front.alerts = 0
        yield front


@pytest.fixture
def proxy(server, tls):
    class Proxy(http.server.BaseHTTPRequestHandler):
        rbufsize = 0

        def do_CONNECT(self):
            listener.seen.append(self)
            self.send_response_only(listener.status)
            self.end_headers()
            if listener.status == 200:
                relay(self.connection, tls.port)

        def do_POST(self):
            listener.seen.append(self)
            head = f"POST {urlsplit(self.path).path} HTTP/1.1\n{self.headers}".replace("\n", "\r\n")
            relay(self.connection, server.port, head.encode())

    with serving(Proxy) as listener:
        listener.seen, listener.status, listener.url = [], 200, f"http://127.0.0.1:{listener.port}"
        yield listener


def job(project, server, url, count=1, **task):
    project.input(rows(count))
    project.job(server.task(base_url=url, **task), retry=QUICK, limits={"concurrency": 1})


def given(**variables):
    return os.environ | {"MY_KEY": KEY, **variables}


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("HTTP_PROXY", "http"), ("HTTPS_PROXY", "https"), ("https_proxy", "https"), ("ALL_PROXY", "https")],
)
def test_calls_go_through_the_proxy_with_its_password(project, server, proxy, variable, scheme):
    job(project, server, f"{scheme}://{NAME}/v1")
    address = proxy.url.replace("//", "//me:p%40ss@")
    summary = project.run(env=given(**{variable: address}, SSL_CERT_FILE="ca.pem"))
    assert nonzero(summary["counts"]) == {"succeeded": 1}
    assert [seen.headers["Proxy-Authorization"] for seen in proxy.seen] == [
        f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    ]


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_a_proxy_never_sees_the_key(project, server, proxy, protocol):
    job(project, server, f"https://{NAME}/v1", protocol=protocol, api_key_env="MY_KEY")
    project.run(env=given(HTTPS_PROXY=proxy.url, SSL_CERT_FILE="ca.pem"))
    assert KEY in str(server.calls[0].headers)
    assert KEY not in str(proxy.seen[0].headers)


@pytest.mark.parametrize(
    ("host", "exempt", "is_direct"),
    [
        (NAME, "other.test, .test", True),
        (f"{NAME}:8000", NAME, True),
        (NAME, "*", True),
        (NAME, "els.test", False),
        ("192.0.2.7:8000", "192.0.2.0/24", True),
        ("192.0.2.7", "198.51.100.0/24", False),
        ("localhost:8000", "", True),
        ("[::1]:8000", "", True),
    ],
)
def test_no_proxy_and_loopback_are_reached_directly(project, monkeypatch, host, exempt, is_direct):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert str(proxy_for(f"https://{host}/v1")) == ("None" if is_direct else "http://127.0.0.1:3128")


@pytest.mark.parametrize("status", [407, 403, 503, None])
def test_a_proxy_that_refuses_or_is_down_stops_the_run_and_fails_no_row(project, server, proxy, status):
    job(project, server, f"https://{NAME}/v1", count=30)
    proxy.status = status
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = proxy.port if status else deaf.getsockname()[1]
        address = f"http://me:hunter2@127.0.0.1:{port}"
        summary = project.run("--set", "breaker.give_up=200ms", code=3, env=given(HTTPS_PROXY=address))
    assert nonzero(summary["counts"]) == {"pending": 30}
    assert f"the proxy http://127.0.0.1:{port}" in summary["stop_message"]
    assert "hunter2" not in str(summary)


@pytest.mark.parametrize(
    "variables", [{"ALL_PROXY": "socks5://me:hunter2@127.0.0.1:1080"}, {"REQUESTS_CA_BUNDLE": "gone.pem"}]
)
def test_a_setting_that_cannot_work_is_refused_by_name(project, server, tls, variables):
    job(
        project, server, f"https://{NAME}/v1" if "ALL_PROXY" in variables else f"https://127.0.0.1:{tls.port}"
    )
    said = project.cli("run", code=2, env=given(**variables)).stderr
    assert next(iter(variables)) in said and "hunter2" not in said


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", None])
def test_a_private_authority_is_trusted_only_when_a_variable_names_it(project, server, tls, variable):
    job(project, server, f"https://127.0.0.1:{tls.port}/v1")
    if not variable:
        assert "SSL_CERT_FILE" in project.run(code=3)["stop_message"]
        assert not server.calls
        return
    if variable == "SSL_CERT_DIR":
        project.write(
            f"trusted/{subject_hash(project.folder / 'ca.pem')}.0", (project.folder / "ca.pem").read_text()
        )
    project.run(env=given(**{variable: "trusted" if variable == "SSL_CERT_DIR" else "ca.pem"}))
    assert len(server.calls) == 1


def test_a_broken_handshake_is_tried_again(server, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    tls.alerts = 1
    task = server.task(base_url=f"https://127.0.0.1:{tls.port}/v1")
    batch = batchrun.run({"task": task, "retry": QUICK, "breaker": {"cooldown": 0.01}}, rows(2))
    assert (batch.state, batch.counts["failed"], tls.alerts, len(server.calls)) == ("complete", 0, 0, 2)


def test_on_macos_the_system_is_asked_whom_to_trust(server, tls, monkeypatch):
    class Keychain(truststore.SSLContext):
        def __init__(self, protocol):
            super().__init__(protocol)
            self.load_verify_locations("ca.pem")

    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(truststore, "SSLContext", Keychain)
    batch = batchrun.run({"task": server.task(base_url=f"https://127.0.0.1:{tls.port}/v1")}, rows(1))
    assert nonzero(batch.counts) == {"succeeded": 1}


def test_a_waiting_connection_is_kept_alive(project, server):
    def reply(call):
        peer = call.request.transport.get_extra_info("peername")
        for found in gc.get_objects():
            if type(found) is socket.socket and found.fileno() >= 0 and found.getsockname() == peer:
                return str(bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return "no socket"

    server.reply = reply
    assert (
        read_json_lines(batchrun.run({"task": server.task()}, rows(1)).files["results"])[0]["output"]
        == "True"
    )


def subject_hash(path):
    """The name under which OpenSSL looks for a certificate in a folder."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    return subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", path], text=True).strip()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_streams_connection_serves_the_next_call(project, server, protocol):
    peers = set()

    async def reply(call):
        peers.add(call.request.transport.get_extra_info("peername"))
        response = await call.stream(call.events(Say("ok")))
        # The end of the body follows the last event in a packet of its own.
        await asyncio.sleep(0.01)
        return response

    server.reply = reply
    job(project, server, server.url, count=10, protocol=protocol, stream=True)
    assert nonzero(project.run()["counts"]) == {"succeeded": 10}
    # A busy machine may miss the end now and then.
    assert len(peers) <= 3


def test_a_whole_stream_that_is_never_closed_is_an_answer(project, server):
    async def reply(call):
        await call.stream(call.events(Say("ok")))
        await asyncio.Future()

    server.reply = reply
    job(project, server, server.url, stream=True)
    assert nonzero(project.run()["counts"]) == {"succeeded": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_an_endless_reply_costs_only_its_row(project, server, stream):
    async def reply(call):
        if call.prompt != "row 1":
            return "ok"
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(call.request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(b"x" * 2**20)
        return response

    server.reply = reply
    job(project, server, server.url, count=3, stream=stream)
    results = read_csv(project.run(code=1)["files"]["results"])
    assert [row["output"] or row["_error"].split(":")[0] for row in results] == ["ok", "Limit", "ok"]
    assert len(server.calls) == 3
