"""The routes. Data lies under /v1, which the engines guard with their API key."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.params import Depends as Dependency
from pydantic import BaseModel

from kvq_plugin.admin import metrics, page
from kvq_plugin.admin.download import in_chunks
from kvq_plugin.admin.source import CachedSnapshot, Fetch, SnapshotCache, UnavailableError
from kvq_plugin.errors import InputError
from kvq_plugin.profile import native
from kvq_plugin.profile.profile import Profile
from kvq_plugin.runtime.profiles import live_profile
from kvq_plugin.runtime.snapshot import LayerScalesReport, Scales, Status

PREFIX = "/v1/kvq"


class Problem(BaseModel):
    detail: str


def _problem(status: int, description: str) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": description}}


def create_router(
    fetch: Fetch, *, guards: Sequence[Dependency] = (), fixed_profile: Profile | None = None
) -> APIRouter:
    cache = SnapshotCache(fetch)
    # Shaping tables can take hundreds of megabytes, which is too slow to serialise in a request.
    fixed_file = native.to_bytes(fixed_profile) if fixed_profile else None

    async def read() -> CachedSnapshot:
        try:
            return await cache.read()
        except UnavailableError as error:
            raise HTTPException(503, str(error), {"Retry-After": "5"}) from None

    Current = Annotated[CachedSnapshot, Depends(read)]
    data = APIRouter(
        prefix=PREFIX,
        tags=["kvq"],
        dependencies=guards,
        responses=_problem(503, "The engine's workers did not answer."),
    )

    @data.get("/status")
    async def kvq_status(cached: Current) -> Status:
        """Versions, the profile, and for each layer whether kvq writes it, or why not."""
        return cached.snapshot.status

    @data.get("/scales", response_model=Scales)
    async def kvq_scales(cached: Current) -> Response:
        """Every FP8 layer's scales and live statistics, merged over ranks."""
        return Response(cached.scales_json, media_type="application/json")

    @data.get("/scales/{layer}", responses=_problem(404, "No FP8 layer has this index or name."))
    async def kvq_layer_scales(layer: str, cached: Current) -> LayerScalesReport:
        """One layer, by its index or its name."""
        for report in cached.snapshot.scales.layers:
            if layer == report.name or (report.index is not None and layer == str(report.index)):
                return report
        raise HTTPException(404, f"no FP8 layer has the index or name {layer!r}")

    @data.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def kvq_metrics(cached: Current, per_layer: bool = True) -> Response:
        """The same figures for Prometheus, for each layer and head or for all of them together."""
        text = cached.metrics_text if per_layer else cached.replica_metrics_text
        return Response(text, media_type=metrics.CONTENT_TYPE)

    @data.get(
        "/profile",
        response_class=Response,
        responses={200: {"content": {"application/octet-stream": {}}}}
        | _problem(409, "A layer has not been observed yet, or its keys are shaped."),
    )
    async def kvq_profile(cached: Current) -> Response:
        """A profile built from the traffic so far. Without an engine, the one being shown."""
        try:
            file = fixed_file or native.to_bytes(live_profile(cached.snapshot))
        except InputError as error:
            raise HTTPException(409, str(error)) from None
        headers = {"Content-Disposition": 'attachment; filename="kvq-profile.safetensors"'}
        return in_chunks(file, 200, headers, "application/octet-stream")

    router = APIRouter()
    router.include_router(data)
    router.include_router(page.router)
    return router
