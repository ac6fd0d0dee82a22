"""What Stillhouse's HTTP servers share: a loopback default, and protection from other sites open in a browser."""

import re
from collections.abc import Collection

LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_HOSTS = (LOOPBACK_ADDRESS, "localhost", "[::1]")
PAGE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; style-src 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_allowed_host(host_header: str, allowed_hosts: Collection[str] = LOOPBACK_HOSTS) -> bool:
    """False for a DNS rebinding, whose Host header names the other site. An SSH tunnel may change the port."""
    return normalize_host(host_header) in allowed_hosts


def normalize_host(host: str) -> str:
    """`host` in lower case, and without its port."""
    return re.sub(r":\d*$", "", host).lower()


def is_same_origin(origin_header: str, host_header: str) -> bool:
    """Whether a browser sent the request from this server's own page, directly or through a TLS proxy."""
    return origin_header in (f"http://{host_header}", f"https://{host_header}")
