"""The admin server on its own: over a profile, or in front of a running engine."""

import secrets
import urllib.error
import urllib.parse
import urllib.request
from http.client import HTTPException as BrokenReplyError
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Response
from fastapi.params import Depends as Dependency
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from kvq_plugin.admin import page
from kvq_plugin.admin.router import PREFIX, create_router
from kvq_plugin.admin.source import TIMEOUT_SECONDS
from kvq_plugin.errors import InputError
from kvq_plugin.profile.load import load_profile
from kvq_plugin.runtime.profiles import snapshot_of
from kvq_plugin.runtime.snapshot import Snapshot
from kvq_plugin.version import __version__

_RELAYED = ("status", "scales", "metrics", "profile")


def profile_app(path: Path, api_key: str | None) -> FastAPI:
    profile = load_profile(path)
    snapshot = snapshot_of(profile, path)

    async def fetch() -> Snapshot:
        return snapshot

    app = _app()
    app.include_router(create_router(fetch, guards=_guards(api_key), fixed_profile=profile))
    return app


def relay_app(url: str, api_key: str | None) -> FastAPI:
    """Serves the page, and passes its requests on with the caller's key. It holds none itself."""
    base = _engine_base(url)
    app = _app()
    app.include_router(page.router)

    @app.get(PREFIX + "/{route:path}", dependencies=_guards(api_key))
    def relay(route: str, authorization: Annotated[str | None, Header()] = None) -> Response:
        name, _, layer = route.partition("/")
        if name not in _RELAYED or (layer and name != "scales") or layer in (".", ".."):
            raise HTTPException(404, "no such route")
        path = f"{name}/{urllib.parse.quote(layer, safe='')}" if layer else name
        return _get(f"{base}{PREFIX}/{path}", authorization)

    return app


def _app() -> FastAPI:
    # The interactive docs would load scripts from the internet; /openapi.json remains.
    app = FastAPI(title="kvq", version=__version__, docs_url=None, redoc_url=None)
    app.get("/", include_in_schema=False)(lambda: RedirectResponse("kvq"))
    return app


def _guards(api_key: str | None) -> list[Dependency]:
    if api_key is None:
        return []

    async def require_key(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode(), api_key.encode()):
            raise HTTPException(401, "a valid API key is needed", {"WWW-Authenticate": "Bearer"})

    return [Depends(require_key)]


def _engine_base(url: str) -> str:
    try:
        parts = urllib.parse.urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.username:
        raise InputError("--url must look like http://HOST:PORT, with no password or query")
    path = parts.path.rstrip("/").removesuffix("/kvq").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could carry the key to another host."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _get(url: str, authorization: str | None) -> Response:
    request = urllib.request.Request(
        url, headers={"Authorization": authorization} if authorization else {}
    )
    try:
        try:
            reply = urllib.request.build_opener(_NoRedirects).open(
                request, timeout=2 * TIMEOUT_SECONDS
            )
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            if 300 <= reply.status < 400:
                raise HTTPException(502, "the engine redirects; give --url its final address")
            # The sandbox keeps whatever the engine sent from running as a page of this origin.
            headers = {"Content-Security-Policy": "sandbox"}
            return Response(reply.read(), reply.status, headers, reply.headers.get("Content-Type"))
    except (OSError, BrokenReplyError) as error:
        raise HTTPException(503, f"the engine did not answer: {error}") from None
