"""Passes the page's requests on to a running engine."""

import asyncio
import urllib.parse
from collections.abc import Sequence
from typing import Annotated

import httpx
from fastapi import APIRouter, Header, HTTPException, Response
from fastapi.params import Depends as Dependency

from kvq_plugin.admin.download import in_chunks
from kvq_plugin.admin.router import PREFIX
from kvq_plugin.admin.source import TIMEOUT_SECONDS
from kvq_plugin.errors import cause_of
from kvq_plugin.urls import server_root

# For the whole reply. Longer than the engine waits for its workers, so that its own 503 arrives.
DEADLINE_SECONDS = 2 * TIMEOUT_SECONDS

_RELAYED = ("status", "scales", "metrics", "profile")


def create_relay(url: str, guards: Sequence[Dependency], engine_key: str | None) -> APIRouter:
    """Behind `guards` the caller's key is this server's own, so the engine gets `engine_key`."""
    base, tls = server_root(url, "--url"), httpx.create_ssl_context()
    router = APIRouter(prefix=PREFIX, dependencies=guards)

    async def get(path: str, authorization: str | None) -> httpx.Response:
        headers = {b"Authorization": authorization.encode("latin-1")} if authorization else {}
        # A client for each request, so that callers share no cookies. A redirect could carry the
        # key to another host.
        async with httpx.AsyncClient(verify=tls, timeout=None, follow_redirects=False) as client:
            return await client.get(f"{base}{PREFIX}/{path}", headers=headers)

    @router.get("/{route:path}")
    async def relay(
        route: str, authorization: Annotated[str | None, Header()] = None, per_layer: bool = True
    ) -> Response:
        path = _path_of(route) + ("" if per_layer else "?per_layer=false")
        if guards:
            authorization = engine_key and f"Bearer {engine_key}"
        try:
            reply = await asyncio.wait_for(get(path, authorization), DEADLINE_SECONDS)
        except asyncio.TimeoutError:
            cause = f"the engine at {base} did not answer within {DEADLINE_SECONDS:g} seconds"
            raise HTTPException(503, cause) from None
        except httpx.HTTPError as error:
            cause = f"the engine at {base} did not answer: {cause_of(error)}"
            raise HTTPException(503, cause) from None
        if reply.is_redirect:
            raise HTTPException(502, "the engine redirects; give --url its final address")
        if guards and reply.status_code in (401, 403):
            # Passed on, it would make the page blame the key that the caller typed.
            cause = "refused the key" if engine_key else "needs a key"
            raise HTTPException(502, f"the engine {cause}; give its own with --engine-api-key")
        # The sandbox keeps whatever the engine sent from running as a page of this origin.
        headers = {"Content-Security-Policy": "sandbox"}
        media_type = reply.headers.get("Content-Type")
        return in_chunks(reply.content, reply.status_code, headers, media_type)

    return router


def _path_of(route: str) -> str:
    name, _, layer = route.partition("/")
    if name not in _RELAYED or (layer and name != "scales") or layer in (".", ".."):
        raise HTTPException(404, "no such route")
    return f"{name}/{urllib.parse.quote(layer, safe='')}" if layer else name
