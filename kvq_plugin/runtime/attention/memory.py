"""The memory behind a worker's attention: the prefill workspace and the recent windows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.attention.leases import Leases
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.worker_report import WindowState

# Under 2%, because an engine may end up with a slightly smaller cache than it first estimates.
WINDOW_SHARE = 0.019
# Where a format needs the window, all requests get one, up to this share of the memory.
_NEEDED_WINDOW_SHARE = 0.5
_WORKSPACE_BYTES, _WORKSPACE_TOKENS = 256 * 2**20, 65536


def workspace_tokens(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    """A step's new tokens should fit with as many cached ones, and must with a sliding window."""
    affordable = _WORKSPACE_BYTES // (2 * _bytes_per_side(layers))
    preferred = min(max(affordable, 2 * worker.batch_tokens), _WORKSPACE_TOKENS)
    sliding = max(layer.sliding_window or 0 for layer in layers)
    needed = worker.batch_tokens + sliding if sliding else 0
    most_used = max(worker.max_model_len * worker.max_requests, worker.batch_tokens)
    return min(max(preferred, needed), most_used)


def workspace_bytes(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    return 2 * workspace_tokens(worker, layers) * _bytes_per_side(layers)


def window_bytes(worker: WorkerFacts, layers: Sequence[LayerFacts], cache_bytes: int) -> int:
    """What the windows take beside a cache of this size: whole rows, for as many as fit."""
    return window_rows(worker, layers, cache_bytes) * _row_bytes(worker, layers)


class AttentionMemory:
    def __init__(
        self,
        worker: WorkerFacts,
        layers: Sequence[LayerFacts],
        device: torch.device,
        on_fallback: Callable[[str], None],
    ) -> None:
        """For the layers that use kvq's attention, of which there is at least one."""
        self._worker, self._layers, self._device = worker, layers, device
        workspace = torch.empty(workspace_bytes(worker, layers), dtype=torch.uint8, device=device)
        self.by_name = {
            layer.name: LayerAttention(
                name=layer.name,
                format=_window_shape(layer).format,
                workspace=workspace.view(2, -1),
                workspace_tokens=workspace_tokens(worker, layers),
                on_fallback=on_fallback,
            )
            for layer in layers
        }
        self.leases = Leases(0, worker.max_requests, device)
        self._rows, self._row_bytes = 0, _row_bytes(worker, layers)

    def window_bytes(self, cache_bytes: int) -> int:
        return window_bytes(self._worker, self._layers, cache_bytes)

    def allocate_windows(
        self, cache_bytes: int, pool: AbstractContextManager[object], budget: int | None = None
    ) -> None:
        """Before any graph that will serve is captured. The rings come from the cache's `pool`.

        `budget` is what the engine first had for the cache and the windows together.
        """
        is_needed = needs_windows(self._layers)
        basis = budget if is_needed and budget else min(cache_bytes, budget or cache_bytes)
        self._allocate(window_rows(self._worker, self._layers, basis), pool)

    @contextmanager
    def with_a_window(self) -> Iterator[None]:
        """For running one request at a time, even before the windows are allocated."""
        with ExitStack() as stack:
            if self._row_bytes and not self._rows:
                self._allocate(1, nullcontext())
                stack.callback(self._allocate, 0, nullcontext())
            yield

    def _allocate(self, rows: int, pool: AbstractContextManager[object]) -> None:
        self._rows, self.leases = rows, Leases(rows, self._worker.max_requests, self._device)
        windows: Sequence[RecentWindow | None] = [None] * len(self._layers)
        if rows:
            tokens, shapes = self._worker.recent_tokens, list(map(_window_shape, self._layers))
            windows = RecentWindow.for_layers(rows, tokens, shapes, self._device, pool)
        for layer, window in zip(self.by_name.values(), windows, strict=True):
            layer.window, layer.leases = window, self.leases.table

    def clear_windows(self) -> None:
        """After the rings' memory was given away, as in sleep."""
        for layer in self.by_name.values():
            layer.clear_window()

    def reset_counts(self) -> None:
        self.leases.request_steps = self.leases.steps_with_window = 0

    def state(self) -> WindowState:
        return WindowState(
            tokens=self._worker.recent_tokens,
            bits=2 * min(layer.format.bits for layer in self.by_name.values()),
            requests=self._rows,
            bytes=self._rows * self._row_bytes,
            request_steps=self.leases.request_steps,
            steps_with_window=self.leases.steps_with_window,
        )


def needs_windows(layers: Sequence[LayerFacts]) -> bool:
    return any(layer.format and layer.format.needs_window for layer in layers)


def window_rows(worker: WorkerFacts, layers: Sequence[LayerFacts], cache_bytes: int) -> int:
    row_bytes = _row_bytes(worker, layers)
    share = _NEEDED_WINDOW_SHARE if needs_windows(layers) else WINDOW_SHARE
    rows = int(max(cache_bytes, 0) * share) // row_bytes if row_bytes else 0
    return min(rows, worker.max_requests)


def _row_bytes(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    return worker.recent_tokens * sum(_window_shape(layer).bytes_per_token for layer in layers)


def _window_shape(layer: LayerFacts) -> WindowShape:
    assert layer.format
    return WindowShape(layer.format, layer.heads.count, layer.head_size)


def _bytes_per_side(layers: Sequence[LayerFacts]) -> int:
    """Of one token's K or V, in 16 bits."""
    return 2 * max(layer.heads.count * layer.head_size for layer in layers)
