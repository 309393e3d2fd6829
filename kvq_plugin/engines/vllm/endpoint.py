"""Mounts the admin routes in vLLM's own server. vLLM loads this when VLLM_PLUGINS names kvq."""

import logging
from typing import Any

from fastapi import FastAPI

from kvq_plugin.admin import page
from kvq_plugin.admin.router import create_router
from kvq_plugin.admin.source import UnavailableError
from kvq_plugin.engines.settings import is_disabled
from kvq_plugin.engines.vllm import REPORT_METHOD
from kvq_plugin.runtime.merge import merge_reports
from kvq_plugin.runtime.snapshot import Snapshot


class Endpoint:
    name = "kvq"
    required_tasks = None

    def __init__(self) -> None:
        self._client: Any = None

    def attach_router(self, app: FastAPI) -> None:
        if not is_disabled():
            app.include_router(create_router(self._fetch))

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._client = engine_client
        if not is_disabled():
            logging.getLogger("vllm.kvq").info("%s", _whereabouts(args))

    async def _fetch(self) -> Snapshot:
        if self._client is None:
            raise UnavailableError("this server has no engine")
        # With data parallelism, collective_rpc returns only the first engine's answer.
        engines = await self._client.engine_core.call_utility_all_async(
            "collective_rpc", REPORT_METHOD, None, (), None
        )
        return merge_reports(report for workers in engines for report in workers)


def _whereabouts(args: Any) -> str:
    if getattr(args, "uds", None) or not hasattr(args, "port"):
        return "kvq's page is at /kvq on this server."
    return page.whereabouts(args.host, args.port, has_tls=bool(args.ssl_certfile))
