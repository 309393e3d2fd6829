import pytest
from fastapi import FastAPI, Response

from kvq_plugin.admin.router import create_router
from support.deployments import snapshot

MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture
def guarded_url(serve):
    """The router behind a gateway that wants the key "secret" on every path."""
    app = FastAPI()

    async def fetch():
        return snapshot(model=MARKUP, notes=[MARKUP])

    @app.middleware("http")
    async def guard(request, call_next):
        if request.headers.get("authorization") != "Bearer secret":
            return Response(status_code=401)
        return await call_next(request)

    app.include_router(create_router(fetch))
    return serve(app)
