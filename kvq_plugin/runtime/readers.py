"""The memory behind a worker's attention: the prefill workspace and the recent windows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.leases import Leases
from kvq_plugin.runtime.reader import LayerReader
from kvq_plugin.runtime.worker_report import WindowState

# Under 2%, because an engine may end up with a slightly smaller cache than it first estimates.
WINDOW_SHARE = 0.019
_WORKSPACE_BYTES, _WORKSPACE_TOKENS = 256 * 2**20, 65536


def workspace_tokens(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    """A step's new tokens must fit with as many cached ones, and with any sliding window."""
    preferred = min(_WORKSPACE_TOKENS, _WORKSPACE_BYTES // (2 * _bytes_per_side(layers)))
    sliding = max(layer.sliding_window or 0 for layer in layers)
    needed = worker.batch_tokens + max(worker.batch_tokens, sliding)
    most_used = max(worker.max_model_len * worker.max_requests, worker.batch_tokens)
    return min(max(preferred, needed), most_used)


class Readers:
    def __init__(
        self, worker: WorkerFacts, layers: Sequence[LayerFacts], device: torch.device
    ) -> None:
        """For the layers that kvq attends in, of which there is at least one."""
        self._worker, self._layers, self._device = worker, layers, device
        tokens = workspace_tokens(worker, layers)
        workspace = torch.empty(
            2, tokens * _bytes_per_side(layers), dtype=torch.uint8, device=device
        )
        self.by_layer = [LayerReader(workspace, tokens) for _ in layers]
        self.leases = Leases(0, worker.max_requests, device)
        self._rows = 0
        self._row_bytes = sum(
            RecentWindow.bytes_per_row(worker.recent_tokens, layer.heads.count, layer.head_size)
            for layer in layers
        )

    def window_bytes(self, cache_bytes: int) -> int:
        """What the windows take beside a cache of this size: whole rows, for as many as fit."""
        return self._rows_beside(cache_bytes) * self._row_bytes

    def allocate_windows(self, cache_bytes: int, pool: AbstractContextManager[object]) -> None:
        """Before any graph that will serve is captured. The rings come from the cache's `pool`."""
        self._rows = self._rows_beside(cache_bytes)
        self.leases = Leases(self._rows, self._worker.max_requests, self._device)
        if self._rows:
            shapes = [(layer.heads.count, layer.head_size) for layer in self._layers]
            windows = RecentWindow.for_layers(
                self._rows, self._worker.recent_tokens, shapes, self._device, pool
            )
            for reader, window in zip(self.by_layer, windows, strict=True):
                reader.window, reader.leases = window, self.leases.table

    def forget(self) -> None:
        """After the rings' memory was given away, as in sleep."""
        for reader in self.by_layer:
            if reader.window:
                reader.window.contents.zero_()

    def reset_counts(self) -> None:
        self.leases.request_steps = self.leases.steps_with_window = 0

    def state(self) -> WindowState:
        return WindowState(
            tokens=self._worker.recent_tokens,
            requests=self._rows,
            bytes=self._rows * self._row_bytes,
            request_steps=self.leases.request_steps,
            steps_with_window=self.leases.steps_with_window,
        )

    def _rows_beside(self, cache_bytes: int) -> int:
        rows = int(max(cache_bytes, 0) * WINDOW_SHARE) // self._row_bytes if self._row_bytes else 0
        return min(rows, self._worker.max_requests)


def _bytes_per_side(layers: Sequence[LayerFacts]) -> int:
    """Of one token's K or V, in 16 bits."""
    return 2 * max(layer.heads.count * layer.head_size for layer in layers)
