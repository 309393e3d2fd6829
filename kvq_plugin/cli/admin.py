"""`kvq admin`."""

import socket
from pathlib import Path
from typing import Annotated

import typer

from kvq_plugin.cli import options
from kvq_plugin.cli.output import warn
from kvq_plugin.errors import InputError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def admin(
    profile: Annotated[Path | None, typer.Argument(help="The profile to show.")] = None,
    url: Annotated[
        str | None, typer.Option(help="Show this running engine instead, as http://HOST:PORT.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8321,
    api_key: Annotated[
        str | None, typer.Option(envvar="KVQ_API_KEY", help="Ask callers for this key.")
    ] = None,
    engine_api_key: Annotated[
        str | None,
        typer.Option(
            envvar="KVQ_ENGINE_API_KEY", help="With --url and --api-key: the engine's own key."
        ),
    ] = None,
) -> None:
    """Serve the page and the endpoint for a profile, or for a running engine."""
    import uvicorn
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    from kvq_plugin.admin.standalone import profile_app, relay_app

    for flag, key in (("--api-key", api_key), ("--engine-api-key", engine_api_key)):
        options.require_key(key, flag)
    if profile and not url:
        app = profile_app(profile, api_key)
    elif url and not profile:
        app = relay_app(url, api_key, engine_api_key and engine_api_key.strip())
    else:
        raise InputError("give either a profile or --url")

    if api_key is None and host in _LOOPBACK[:2]:
        # Otherwise any web page could read it, by pointing a name of its own at this address.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=_LOOPBACK[:2])
    elif api_key is None and host not in _LOOPBACK:
        warn(f"listening on {host} without --api-key")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    address = f"[{host}]" if ":" in host else host
    typer.echo(f"Open http://{address}:{listener.getsockname()[1]}/kvq")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
