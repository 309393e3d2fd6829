"""The memory behind a worker's attention: the prefill workspace and the recent windows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from kvq_plugin.ops.attention.prefill_plan import on_device
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.attention.leases import Leases
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.worker_report import WindowState

Pool = Callable[[], AbstractContextManager[object]]  # the engine's, for the cache's memory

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
                sees_images=layer.sees_images,
                shares_cache=layer.shares_with is not None,
            )
            for layer in layers
        }
        for layer in layers:
            self.by_name[layer.name].writer = self.by_name.get(layer.shares_with or "")
        self.leases = Leases(0, worker.max_requests, device)
        self._stacks: list[RecentWindow] = []
        self._rows, self._row_bytes = 0, _row_bytes(worker, layers)

    def window_bytes(self, cache_bytes: int) -> int:
        return window_bytes(self._worker, self._layers, cache_bytes)

    def allocate_windows(self, cache_bytes: int, pool: Pool, budget: int | None = None) -> None:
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
                self._allocate(1, nullcontext)
                stack.callback(self._allocate, 0, nullcontext)
            yield

    def _allocate(self, rows: int, pool: Pool) -> None:
        self._rows, self.leases = rows, Leases(rows, self._worker.max_requests, self._device)
        by_shape, self._stacks = defaultdict(list), []
        for facts in _writers(self._layers):
            layer = self.by_name[facts.name]
            layer.clear_window()
            layer.window, layer.leases = None, self.leases.table
            by_shape[_window_shape(facts)].append(layer)
        for shape, layers in by_shape.items() if rows else ():
            size = (len(layers), rows, self._worker.recent_tokens)
            self._stacks.append(RecentWindow.stack(*size, shape, self._device, pool()))
            for at, layer in enumerate(layers):
                layer.window = self._stacks[-1][at]

    def keep_drafts(self, contexts: Tensor, kept: Tensor, drafted: int) -> None:
        """After a step that verified a tree, as the engine moves the accepted path in its cache.

        `kept` is [sequences, depth]: which of a sequence's drafts goes to each next position.
        """
        first = max(drafted - self._worker.recent_tokens, 1)  # The root stays where it is.
        if not self.leases.holders or first >= kept.shape[1]:
            return
        (holders,) = on_device(self._device, self.leases.holders)
        rows, contexts = self.leases.table[holders, :1], contexts[holders, None]
        depths = torch.arange(first, kept.shape[1], device=self._device)
        for stack in self._stacks:
            stack.move(rows, contexts + kept[holders, first:], contexts + depths)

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
    return worker.recent_tokens * sum(
        _window_shape(one).bytes_per_token for one in _writers(layers)
    )


def _writers(layers: Sequence[LayerFacts]) -> list[LayerFacts]:
    return [layer for layer in layers if layer.shares_with is None]


def _window_shape(layer: LayerFacts) -> WindowShape:
    assert layer.format
    return WindowShape(layer.format, layer.heads.count, max(layer.head_sizes))


def _bytes_per_side(layers: Sequence[LayerFacts]) -> int:
    """Of one token's K or V, in 16 bits."""
    return 2 * max(layer.heads.count * max(layer.head_sizes) for layer in layers)
