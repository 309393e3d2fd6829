"""One layer's attention over its quantised cache, in any engine."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.ops.attention.checks import PACK, has_aligned_rows
from kvq_plugin.ops.attention.prefill import Kernel, prefill_attention
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.runtime.batch import Batch


class Softmax(NamedTuple):
    scale: float
    sliding_window: int | None  # the keys that a query sees, its own included
    cap: float | None
    sinks: Tensor | None


@dataclass
class LayerReader:
    workspace: Tensor  # for prefill; all layers share it
    workspace_tokens: int
    # Both come later, once the engine knows how large its cache is.
    window: RecentWindow | None = None
    leases: Tensor | None = None
    has_feedback: Tensor | None = None  # by KV head, in a shaped layer
    has_attended: bool = False
    fallback_reason: str | None = None  # of the last step that went to the engine's kernel

    def fall_back(self, reason: str) -> None:
        """For a step that the engine's kernel takes."""
        self.fallback_reason = reason
        self.forget()

    def forget(self) -> None:
        """Empty the windows, after they lost their memory or missed a step."""
        if self.window:
            self.window.contents.zero_()

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        caches: tuple[Tensor, Tensor],
        scales: tuple[Tensor, Tensor],
        softmax: Softmax,
        batch: Batch,
        prefill_kernel: Kernel,
        steps: Tensor | None = None,
    ) -> None:
        """`key` and `value` are the step's new tokens, unrounded. The cache has them already."""
        self.has_attended = True
        query, key, value = (
            x if has_aligned_rows(x, PACK) else x.contiguous() for x in (query, key, value)
        )
        cached = (*caches, batch.block_table, *scales)
        ring = ring_steps = spans = None
        if self.window and self.leases is not None:
            ring, leases = self.window.ring, self.leases[: len(batch.seq_lens)]
            ring_steps, spans = self.window.steps, torch.empty_like(leases)
            torch.ops.kvq.write_recent.default(
                key, value, *cached, batch.slots, batch.padding_slot, batch.query_starts,
                batch.seq_lens, batch.query_tokens, leases, ring, self.window.contents, spans,
                steps, ring_steps, self.has_feedback,
            )  # fmt: skip
            spans = spans[batch.decodes.start : batch.decodes.stop]
        if batch.decodes:
            block_table, seq_lens, query_starts = batch.decoded
            torch.ops.kvq.decode_attention.default(
                query, output, *caches, block_table, seq_lens, *scales, batch.decode_tokens,
                *softmax, query_starts, ring, spans, steps, ring_steps,
            )  # fmt: skip
        if batch.chunks:
            calls = batch.prefill_calls(self.workspace_tokens, softmax.sliding_window)
            prefill_attention(
                query, key, value, output, cached, calls, self.workspace, prefill_kernel, steps,
                self.has_feedback,
            )  # fmt: skip
