"""One layer's attention, in any engine: shape, write, fill the recent window, and attend.

An adapter supplies the step's `Batch`, a view of its cache, and the engine's prefill kernel.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.ops.attention.checks import PACK, has_aligned_rows
from kvq_plugin.ops.attention.decode import decode
from kvq_plugin.ops.attention.prefill import Kernel, prefill_attention
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.shaping.op import shape_and_write
from kvq_plugin.shaping.tables import ShapingTables


@dataclass(kw_only=True)
class LayerAttention:
    name: str
    format: CacheFormat
    workspace: Tensor  # for prefill; all layers share it
    workspace_tokens: int
    on_fallback: Callable[[str], None]
    stats: WriteStats | None = None
    # Of a shaped layer.
    tables: ShapingTables | None = None
    has_offset: bool = False
    has_feedback: Tensor | None = None  # by KV head
    # Both come later, once the engine knows how large its cache is.
    window: RecentWindow | None = None
    leases: Tensor | None = None

    has_attended: bool = False
    fallback_reason: str | None = None  # of the last step that went to the engine's kernel

    def accepts(self, query: Tensor, *, writes_cache: bool, options: Iterable[str]) -> bool:
        """Whether `forward` may take this call. `options` names its arguments beyond Q, K and V."""
        cause = obstacles.to_attending_a_call(
            writes_cache=writes_cache,
            rounds_query=query.itemsize < 2,
            options=options,
            has_offset=self.has_offset,
        )
        if cause is None:
            return True
        if not self.format.is_native:
            raise RuntimeError(obstacles.cannot_have_format(self.name, self.format, cause))
        self.fallback_reason = cause
        self.on_fallback(cause)
        self.clear_window()
        return False

    def clear_window(self) -> None:
        """After it lost its memory or missed a step."""
        if self.window:
            self.window.contents.zero_()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        prefill_kernel: Kernel,
        *,
        is_written: bool = False,
    ) -> None:
        """Each is [tokens, heads, head_size]. An engine may have called an unshaped write first."""
        query, key, value = (
            x if has_aligned_rows(x, PACK) else x.contiguous() for x in (query, key, value)
        )
        if not is_written:
            query, key = shape_and_write(
                query, key, value, cache, batch.slots, self.tables,
                stats=self.stats, skip_slot=batch.padding_slot,
            )  # fmt: skip
        self.attend(query, key, value, output, cache, softmax, batch, prefill_kernel)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        prefill_kernel: Kernel,
    ) -> None:
        """`key` and `value` are the step's new tokens, unrounded. The cache has them already."""
        self.has_attended = True
        spans = self._fill_window(key, value, cache, batch)
        if batch.decodes:
            block_table, seq_lens, query_starts = batch.decoded
            decode(
                query, output, cache, block_table, seq_lens, query_starts, batch.decode_tokens,
                softmax, self.window, spans,
            )  # fmt: skip
        if batch.chunks:
            calls = batch.prefill_calls(self.workspace_tokens, softmax.sliding_window)
            prefill_attention(
                query, key, value, output, cache, batch.block_table, calls, softmax,
                prefill_kernel, self.workspace, self.has_feedback,
            )  # fmt: skip

    def _fill_window(
        self, key: Tensor, value: Tensor, cache: PagedCache, batch: Batch
    ) -> Tensor | None:
        """Returns each decoded sequence's row, and the first position that the row holds."""
        if (window := self.window) is None or self.leases is None:
            return None
        leases = self.leases[: len(batch.seq_lens)]
        spans = torch.empty_like(leases)
        torch.ops.kvq.write_recent.default(
            key, value, *cache.arguments(), window.ring, window.contents, window.vector_scales,
            spans, leases, batch.block_table, batch.seq_lens, batch.query_starts,
            batch.query_tokens, batch.slots, batch.padding_slot, self.has_feedback,
        )  # fmt: skip
        return spans[batch.decodes.start : batch.decodes.stop]
