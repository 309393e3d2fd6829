"""The admin server on its own: over a profile, or in front of a running engine."""

import secrets
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.params import Depends as Dependency
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from kvq_plugin.admin import page
from kvq_plugin.admin.relay import create_relay
from kvq_plugin.admin.router import create_router
from kvq_plugin.errors import InputError
from kvq_plugin.profile.load import load_profile
from kvq_plugin.runtime.profiles import snapshot_of
from kvq_plugin.runtime.snapshot import Snapshot
from kvq_plugin.version import __version__


def profile_app(path: Path, api_key: str | None) -> FastAPI:
    profile = load_profile(path)
    snapshot = snapshot_of(profile, path)

    async def fetch() -> Snapshot:
        return snapshot

    app = _app()
    app.include_router(create_router(fetch, guards=_guards(api_key), fixed_profile=profile))
    return app


def relay_app(url: str, api_key: str | None, engine_key: str | None = None) -> FastAPI:
    """Without `api_key`, it passes the caller's key on to the engine and holds none itself."""
    if engine_key is not None and api_key is None:
        raise InputError(
            "--engine-api-key would open the engine's figures to every caller; add --api-key, "
            "or leave both out and type the engine's key into the page"
        )
    app = _app()
    app.include_router(page.router)
    app.include_router(create_relay(url, _guards(api_key), engine_key))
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
