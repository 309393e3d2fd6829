import contextlib
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI, Response

from kvq_plugin.admin.router import create_router
from support.deployments import snapshot

MARKUP = "<img src=x onerror=document.title='run'>"


@contextlib.contextmanager
def served(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda app: stack.enter_context(served(app))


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
