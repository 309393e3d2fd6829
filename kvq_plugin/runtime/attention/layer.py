"""One layer's attention, in any engine: shape, write, fill the recent window, and attend.

An adapter supplies the step's `Batch`, a view of its cache, and the engine's kernels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops.attention import joined
from kvq_plugin.ops.attention.checks import PACK, has_aligned_rows
from kvq_plugin.ops.attention.decode import decode
from kvq_plugin.ops.attention.prefill import Kernel, prefill_attention
from kvq_plugin.ops.attention.prefill_plan import LongPrefix
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.cache.op import read_kv
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.matrices.quantize import dequantize, quantize
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.shaping.op import shape_and_write, write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables


class EngineKernels(NamedTuple):
    prefill: Kernel | None = None  # None for MLA, which the engine prefills by itself
    paged: joined.PagedKernel | None = None  # It reads FP8, if the engine has one for this card.
    is_paged_faster: bool = False  # than the 16-bit one, at prefill


class _Filled(NamedTuple):
    """The recent window after a step's write, for each of the step's sequences."""

    window: RecentWindow
    spans: Tensor  # its row, and the first position that the row holds
    older_lens: Tensor  # its tokens before the window, or 1 if it has only later ones
    leases: Tensor


@dataclass(kw_only=True)
class LayerAttention:
    name: str
    format: CacheFormat
    workspace: Tensor  # for prefill; all layers share it
    workspace_tokens: int
    on_fallback: Callable[[str], None]
    sees_images: bool = False  # An image's tokens all see each other.
    stats: WriteStats | None = None
    # Of a shaped layer.
    tables: ShapingTables | None = None
    has_offset: bool = False
    has_feedback: Tensor | None = None  # by KV head
    # Of an MLA layer, whose adapter shapes.
    has_shaped_latent: bool = False
    query_scale: Tensor | None = None  # where Q is rounded
    # Of one that reads another layer's cache, and so that one's window.
    shares_cache: bool = False
    writer: "LayerAttention | None" = None
    # Both come later, once the engine knows how large its cache is.
    window: RecentWindow | None = None
    leases: Tensor | None = None

    joined_from: int | None = None  # the fewest decoded sequences that the engine's kernel serves
    long_prefix: LongPrefix | None = None  # that it serves in prefill
    has_attended: bool = False
    fallback_reason: str | None = None  # of the last step that went to the engine's kernel
    _filled: _Filled | None = None

    def accepts(self, query: Tensor, *, writes_cache: bool, options: Iterable[str]) -> bool:
        """Whether `forward` may take this call. `options` names its arguments beyond Q, K and V."""
        cause = obstacles.to_attending_a_call(
            writes_cache=writes_cache or self.shares_cache,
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
        self._filled = None
        if self.window:
            self.window.contents.zero_()

    def joining_obstacle(
        self, cache: PagedCache, softmax: Softmax, kernels: EngineKernels
    ) -> str | None:
        if cause := joined.obstacle(cache, softmax, (self.writer or self).window):
            return cause
        return None if kernels.paged else "no FP8 kernel of the engine's can be joined here"

    def may_join_prefill(self, cache: PagedCache, softmax: Softmax, kernels: EngineKernels) -> bool:
        """Rounding Q costs little only under a profile, and a sliding window has no long prefix."""
        is_suited = kernels.is_paged_faster and self.tables and not softmax.sliding_window
        return bool(is_suited) and not self.joining_obstacle(cache, softmax, kernels)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        kernels: EngineKernels,
        *,
        is_written: bool = False,
    ) -> None:
        """Each is [tokens, heads, head_size]. An engine may have called an unshaped write first."""
        if self.shares_cache:
            slots, is_written = batch.slots[: None if batch.chunks else 0], True
            key, value = read_kv(
                cache.key, cache.value, slots, cache.k_scale, cache.v_scale, query.dtype
            )
        query, key, value = (
            x if has_aligned_rows(x, PACK) else x.contiguous() for x in (query, key, value)
        )
        codes = None
        joins = self._joins(cache, softmax, batch, kernels) or self._long_prefix_in(batch)
        reserved = None if is_written else self._reserve(batch)
        if joins and self.tables:
            shaped_query, shaped_key = query.new_empty(query.shape), key.new_empty(key.shape)
            codes = write_shaped_kv(
                query, key, value, cache, batch.slots, self.tables, stats=self.stats,
                key_copy=shaped_key, query_copy=shaped_query, skip_slot=batch.padding_slot,
            )  # fmt: skip
            query, key = shaped_query, shaped_key
        elif cache.is_latent and not is_written:
            latent, rotary = key[:, 0].tensor_split([value.shape[-1]], dim=-1)
            write_mla(
                latent, rotary, cache.key[:, :, 0], batch.slots, cache.k_scale,
                stats=self.stats, skip_slot=batch.padding_slot,
            )  # fmt: skip
        elif not is_written:
            query, key = shape_and_write(
                query, key, value, cache, batch.slots, self.tables,
                stats=self.stats, skip_slot=batch.padding_slot,
            )  # fmt: skip
        if joins and self.query_scale is not None:
            codes, _ = quantize(query, self.query_scale)
        elif joins and not self.tables:
            codes = query.clamp(-E4M3.max, E4M3.max).to(E4M3.dtype)
        self.attend(query, key, value, output, cache, softmax, batch, kernels, codes, reserved)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        kernels: EngineKernels,
        query_codes: Tensor | None = None,
        reserved: _Filled | None = None,
    ) -> None:
        """`key` and `value` are the step's new tokens, unrounded. The cache has them already.

        With Q in FP8 too, the engine's kernel reads the tokens before the recent window. With
        what was `reserved` before the cache's write, each launch starts before the last one ends.
        """
        self.has_attended = True
        self._filled, is_chained = reserved or self._reserve(batch), reserved is not None
        if self._filled:
            self._fill_window(self._filled, key, value, cache, batch, is_chained)
        if batch.decodes:
            joins = query_codes is not None and self._joins(cache, softmax, batch, kernels)
            codes = query_codes if joins else None
            self._decode(query, codes, output, cache, softmax, batch, kernels, is_chained)
        if batch.chunks and kernels.prefill:
            long = self._long_prefix_in(batch)
            calls = batch.prefill_calls(
                self.workspace_tokens, softmax, long, sees_images=self.sees_images
            )
            prefill_attention(
                query, key, value, output, cache, batch.block_table, calls, softmax,
                kernels.prefill, self.workspace, self.has_feedback, query_codes, kernels.paged,
            )  # fmt: skip

    def rounded_query(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        scale = self.query_scale
        return codes.to(dtype) if scale is None else dequantize(codes, scale, dtype)

    def _long_prefix_in(self, batch: Batch) -> LongPrefix | None:
        long = self.long_prefix
        return long if long and batch.pays_to_join(long) else None

    def _joins(
        self, cache: PagedCache, softmax: Softmax, batch: Batch, kernels: EngineKernels
    ) -> bool:
        """The engine's kernel takes no tree, and counts its queries from the batch's first."""
        if self.joined_from is None or len(batch.decodes) < self.joined_from:
            return False
        is_plain = batch.decodes.start == 0 and batch.ancestors is None
        return is_plain and not self.joining_obstacle(cache, softmax, kernels)

    def _decode(
        self,
        query: Tensor,
        codes: Tensor | None,
        output: Tensor,
        cache: PagedCache,
        softmax: Softmax,
        batch: Batch,
        kernels: EngineKernels,
        is_chained: bool,
    ) -> None:
        if (filled := (self.writer or self)._filled) is None:
            decode(query, output, cache, batch.decoded, softmax)
            return
        decodes = slice(batch.decodes.start, batch.decodes.stop)
        recent = (filled.window, filled.spans[decodes])
        if codes is None or kernels.paged is None:
            decode(query, output, cache, batch.decoded, softmax, *recent, is_chained=is_chained)
            return
        # Beside keys with offsets, Q's rounding shifts all logits alike. Both parts must have that.
        if not (self.tables or self.has_shaped_latent):
            query = self.rounded_query(codes, query.dtype)
        joined.decode_joined(
            query, codes, output, cache, batch.decoded, softmax, *recent,
            filled.older_lens[decodes], kernels.paged,
        )  # fmt: skip

    def _reserve(self, batch: Batch) -> _Filled | None:
        if self.window is None or self.leases is None:
            return None
        leases = self.leases[: len(batch.seq_lens)]
        return _Filled(
            self.window, torch.empty_like(leases), torch.empty_like(batch.seq_lens), leases
        )

    def _fill_window(
        self,
        filled: _Filled,
        key: Tensor,
        value: Tensor,
        cache: PagedCache,
        batch: Batch,
        is_chained: bool,
    ) -> None:
        window, spans, older_lens, leases = filled
        torch.ops.kvq.write_recent.default(
            key, value, *cache.arguments(), window.ring, window.contents, window.vector_scales,
            spans, leases, batch.block_table, batch.seq_lens, batch.query_starts,
            batch.query_tokens, batch.slots, batch.padding_slot, self.has_feedback, older_lens,
            is_chained, cache.is_latent,
        )  # fmt: skip
