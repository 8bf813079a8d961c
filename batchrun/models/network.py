"""The way to a server: its proxy, whose certificates to trust, and the socket."""

import contextlib
import ipaddress
import os
import platform
import socket
import ssl
import urllib.request
from typing import Any

from yarl import URL

from ..errors import UsageError

_LOOPBACK = ("127.0.0.0/8", "::1")
_AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
# In seconds. macOS calls the first TCP_KEEPALIVE.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 30}


def kept_alive_socket(address: tuple[Any, ...]) -> socket.socket:
    """Routers forget a connection that is silent for minutes, and the reply to a long call is then lost."""
    made = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, seconds in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
    return made


def proxy_for(url: str) -> URL | None:
    """Worked out once: aiohttp would ask a thread on every call."""
    target, proxies = URL(url), urllib.request.getproxies()
    scheme = target.scheme if target.scheme in proxies else "all"
    if scheme not in proxies or _is_exempt(target, proxies.get("no", "")):
        return None
    with contextlib.suppress(ValueError):
        proxy = URL(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    # Its value is not shown, as it may hold a password.
    raise UsageError(
        f"{scheme.upper()}_PROXY is no http:// or https:// address, and batchrun uses no other kind of "
        f"proxy. Set {target.scheme.upper()}_PROXY to one, or add {target.host} to NO_PROXY."
    )


def _is_exempt(target: URL, no_proxy: str) -> bool:
    # urllib knows names, but no ranges of addresses.
    for entry in (*_LOOPBACK, *no_proxy.split(",")):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(target.host or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return target.host == "localhost" or bool(urllib.request.proxy_bypass(f"{target.host}:{target.port}"))


def tls_context() -> ssl.SSLContext:
    """OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR."""
    context: ssl.SSLContext
    # On Linux OpenSSL reads the system's store itself, where truststore would do so for every connection.
    if platform.system() == "Darwin" and not any(map(os.environ.get, _AUTHORITY_VARIABLES)):
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE"):
        try:
            context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle, None)))
        except OSError as error:
            raise UsageError(
                f"REQUESTS_CA_BUNDLE is {bundle}, which cannot be read: {error.strerror}. "
                "Name a file of PEM certificates, or unset it."
            ) from None
    return context
