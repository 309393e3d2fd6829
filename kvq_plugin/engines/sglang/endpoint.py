"""Mounts the admin routes in SGLang's own server, behind its API key."""

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints import http_server
from sglang.srt.managers.io_struct import GetInternalStateReq
from sglang.srt.runtime_context import get_serving

from kvq_plugin.admin import page
from kvq_plugin.admin.router import create_router
from kvq_plugin.admin.source import UnavailableError
from kvq_plugin.engines.sglang import REPORT_REQUEST, RESET_REQUEST, patches
from kvq_plugin.runtime.merge import merge_reports
from kvq_plugin.runtime.snapshot import Snapshot

_RESET_SECONDS = 60
_is_warming_up = threading.Event()


def mount(stock: Callable[[Any], None], global_state: Any) -> None:
    _add_routes()
    stock(global_state)


def warm_up(
    stock: Callable[..., None],
    server_args: Any,
    launch_callback: Any = None,
    execute_warmup_func: Callable[[Any], bool] = http_server._execute_server_warmup,
    post_warmup_callback: Any = None,
) -> None:
    """SGLang warms up with a real request, which must count for nothing."""

    def warm_up_and_reset(arguments: Any) -> bool:
        _is_warming_up.set()
        try:
            succeeded = execute_warmup_func(arguments)
            # With several HTTP workers, another may have served the request.
            if succeeded and (loop := _manager().event_loop):
                asyncio.run_coroutine_threadsafe(_ask(RESET_REQUEST), loop).result(_RESET_SECONDS)
            return succeeded
        finally:
            _is_warming_up.clear()

    flags = get_serving()
    line = page.whereabouts(
        flags.host, flags.port, has_tls=bool(flags.ssl_certfile), is_guarded=bool(flags.api_key)
    )
    patches.logger.info("%s", line)
    stock(server_args, launch_callback, warm_up_and_reset, post_warmup_callback)


@functools.cache
def _add_routes() -> None:
    http_server.app.include_router(create_router(_fetch))


def _manager() -> Any:
    return http_server._global_state.tokenizer_manager


async def _fetch() -> Snapshot:
    if _is_warming_up.is_set():
        raise UnavailableError("it is still warming up")
    return merge_reports((await _ask(REPORT_REQUEST)).values())


async def _ask(request: str) -> dict[str, Any]:
    """Every worker's report, by rank."""
    _manager().auto_create_handle_loop()
    replies = await _manager().get_internal_state_communicator(GetInternalStateReq(rid=request))
    return {rank: report for one in replies for rank, report in one.internal_state["kvq"].items()}
