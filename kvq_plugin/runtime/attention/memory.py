"""The memory behind a worker's attention: the prefill workspace and the recent windows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from kvq_plugin.ops.attention.prefill_plan import on_device
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.runtime.attention.layer import LayerAttention
from kvq_plugin.runtime.attention.leases import Leases
from kvq_plugin.runtime.attention.window_size import (
    WindowSize,
    needs_windows,
    window_shape,
    window_size,
    writers,
)
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.worker_report import WindowState

Pool = Callable[[], AbstractContextManager[object]]  # the engine's, for the cache's memory

_WORKSPACE_BYTES, _WORKSPACE_TOKENS = 256 * 2**20, 65536


def workspace_tokens(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    """A step's new tokens should fit with as many cached ones, and must with a sliding window."""
    affordable = _WORKSPACE_BYTES // max(2 * _bytes_per_side(layers), 1)
    preferred = min(max(affordable, 2 * worker.batch_tokens), _WORKSPACE_TOKENS)
    sliding = max(layer.sliding_window or 0 for layer in layers)
    needed = worker.batch_tokens + sliding if sliding else 0
    most_used = max(worker.max_model_len * worker.max_requests, worker.batch_tokens)
    return min(max(preferred, needed), most_used)


def workspace_bytes(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> int:
    return 2 * workspace_tokens(worker, layers) * _bytes_per_side(layers)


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
                format=window_shape(layer).format,
                workspace=workspace.view(2, len(workspace) // 2),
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
        self.size = WindowSize(0, worker.recent_tokens)
        self._reserved: WindowSize | None = None

    def reserve(self, budget: int) -> int:
        """Of what the engine has for its cache. Returns the bytes that the windows will take."""
        self._reserved = window_size(self._worker, self._layers, budget)
        return self._reserved.bytes_in(self._layers)

    def allocate_windows(
        self, cache_bytes: int, pool: Pool, reserved: WindowSize | None = None
    ) -> None:
        """Before any graph that will serve is captured. The rings come from the cache's `pool`."""
        fitting = window_size(self._worker, self._layers, cache_bytes)
        rows, tokens = reserved or self._reserved or fitting
        most = self._worker.max_requests if needs_windows(self._layers) else fitting.rows
        self._allocate(WindowSize(min(rows, most), tokens), pool)

    def most_requests(self) -> int | None:
        """That may run at once, where each needs a window and kvq may choose."""
        is_limit = self._worker.may_limit_requests and needs_windows(self._layers)
        return self.size.rows if is_limit and self.size.rows else None

    @contextmanager
    def with_a_window(self) -> Iterator[None]:
        """For running one request at a time, even before the windows are allocated."""
        with ExitStack() as stack:
            if self.size.tokens and not self.size.rows:
                stack.callback(self._allocate, self.size, nullcontext)
                self._allocate(self.size._replace(rows=1), nullcontext)
            yield

    def _allocate(self, size: WindowSize, pool: Pool) -> None:
        self.size, self.leases = size, Leases(size.rows, self._worker.max_requests, self._device)
        by_shape, self._stacks = defaultdict(list), []
        for facts in writers(self._layers):
            layer = self.by_name[facts.name]
            layer.clear_window()
            layer.window, layer.leases = None, self.leases.table
            by_shape[window_shape(facts)].append(layer)
        for shape, layers in by_shape.items() if size.rows else ():
            self._stacks.append(RecentWindow.stack(len(layers), *size, shape, self._device, pool()))
            for at, layer in enumerate(layers):
                layer.window = self._stacks[-1][at]

    def keep_drafts(self, contexts: Tensor, kept: Tensor, drafted: int) -> None:
        """After a step that verified a tree, as the engine moves the accepted path in its cache.

        `kept` is [sequences, depth]: which of a sequence's drafts goes to each next position.
        """
        first = max(drafted - self.size.tokens, 1)  # The root stays where it is.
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
            tokens=self.size.tokens,
            bits=2 * min(layer.format.bits for layer in self.by_name.values()),
            requests=self.size.rows,
            bytes=self.size.bytes_in(self._layers),
            request_steps=self.leases.request_steps,
            steps_with_window=self.leases.steps_with_window,
        )


def _bytes_per_side(layers: Sequence[LayerFacts]) -> int:
    """Of one token's K or V, in 16 bits. The engine prefills an MLA layer."""
    return 2 * max(0 if one.is_mla else one.heads.count * max(one.head_sizes) for one in layers)
