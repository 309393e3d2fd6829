"""A server's address, as a user gives it."""

import urllib.parse

import httpx

from kvq_plugin.errors import InputError


def server_root(url: str, name: str) -> str:
    """Without the /v1 or /kvq that people copy with it. `name` is the argument's."""
    try:
        parts = urllib.parse.urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.port != 0
        is_valid = is_valid and bool(httpx.URL(url.strip()).host)
    except (ValueError, httpx.InvalidURL):
        is_valid = False
    if not is_valid or parts.query or "@" in parts.netloc:
        raise InputError(f"{name} must look like http://HOST:PORT, with no password or query")
    path = parts.path.rstrip("/").removesuffix("/kvq").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
