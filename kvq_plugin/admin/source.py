"""Caches the engine's snapshot, so that any number of clients cost it one request a second."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable

from kvq_plugin.admin import metrics
from kvq_plugin.errors import cause_of
from kvq_plugin.runtime.snapshot import Snapshot

MAX_AGE_SECONDS = 1.0
TIMEOUT_SECONDS = 5.0

Fetch = Callable[[], Awaitable[Snapshot]]


class UnavailableError(Exception):
    """The engine gave no snapshot."""


class CachedSnapshot:
    """A snapshot, and its larger replies, each rendered once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.taken_at = time.monotonic()

    @functools.cached_property
    def scales_json(self) -> str:
        return self.snapshot.scales.model_dump_json()

    @functools.cached_property
    def metrics_text(self) -> bytes:
        return metrics.render(self.snapshot)

    @functools.cached_property
    def replica_metrics_text(self) -> bytes:
        return metrics.render(self.snapshot, per_layer=False)


class SnapshotCache:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._latest: CachedSnapshot | None = None
        self._pending: asyncio.Task[CachedSnapshot | UnavailableError] | None = None

    async def read(self) -> CachedSnapshot:
        if self._latest and time.monotonic() - self._latest.taken_at < MAX_AGE_SECONDS:
            return self._latest
        # A stuck request is left to finish, so that no more pile up behind it.
        if self._pending is None or self._pending.done():
            self._pending = asyncio.create_task(self._refresh())
        done, _ = await asyncio.wait([self._pending], timeout=TIMEOUT_SECONDS)
        if not done:
            raise UnavailableError(f"the workers did not answer within {TIMEOUT_SECONDS:g} seconds")
        result = done.pop().result()
        if isinstance(result, UnavailableError):
            raise result
        return result

    async def _refresh(self) -> CachedSnapshot | UnavailableError:
        try:
            self._latest = CachedSnapshot(await self._fetch())
        except Exception as error:  # An engine's RPC can raise anything.
            return UnavailableError(f"the engine did not answer: {cause_of(error)}")
        return self._latest
