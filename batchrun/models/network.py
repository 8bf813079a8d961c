"""What the environment says about the way to a server: its proxy, and whose certificates to trust."""

import contextlib
import ipaddress
import os
import ssl
import urllib.request

from yarl import URL

from ..errors import UsageError

_LOOPBACK = ("127.0.0.0/8", "::1")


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
