"""FLASHMLA with kvq's description of each step, and its FP8 kernel as kvq joins it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla import flashmla

from kvq_plugin.engines.vllm.metadata import LatentBatchBuilder
from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache


class KvqMetadataBuilder(LatentBatchBuilder, flashmla.FlashMLAMetadataBuilder):
    pass


class KvqFlashMLABackend(flashmla.FlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder


Schedule = tuple[Tensor, Tensor]


def new_schedule(sequences: Sequences, heads: int) -> Schedule:
    rows = sequences.query_tokens * heads
    schedule: Schedule = flashmla.get_mla_metadata_dense_fp8(sequences.seq_lens, rows, 1)
    return schedule


class _StepSchedule:
    """Making one takes a long launch, so the layers of a step share it."""

    def __init__(self) -> None:
        self._table: Tensor | None = None
        self._served: set[Any] = set()

    def __call__(self, layer: Any, sequences: Sequences) -> Schedule:
        # A capture repeats its warm-up's step, but then a layer comes again.
        if sequences.block_table is not self._table or layer in self._served:
            self._schedule = new_schedule(sequences, layer.num_heads)
            self._table, self._served = sequences.block_table, set()
        self._served.add(layer)
        return self._schedule


step_schedule = _StepSchedule()


def paged_attention(
    query_scale: Tensor,
    schedule_of: Callable[[Sequences], Schedule],
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
) -> Tensor:
    found, lse = attend(query, query_scale, cache, sequences, softmax, schedule_of(sequences))
    output.copy_(found.flatten(0, 1))
    return lse.transpose(0, 1).contiguous().flatten(1)


def attend(
    query: Tensor,
    query_scale: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
    schedule: Schedule,
) -> tuple[Tensor, Tensor]:
    """The output, [batch, tokens, heads, latent], and its log-sum-exps, [batch, heads, tokens]."""
    found: tuple[Tensor, Tensor] = flashmla.flash_mla_with_kvcache_fp8(
        query.unflatten(0, (len(sequences.seq_lens), -1)),
        cache.key,
        sequences.block_table,
        sequences.seq_lens,
        cache.value.shape[-1],
        *schedule,
        softmax_scale=softmax.scale,
        causal=True,
        descale_q=query_scale.reshape(1),
        descale_k=cache.k_scale.reshape(1),
    )
    return found
