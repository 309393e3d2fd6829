"""FLASHMLA with kvq's description of each step, and its FP8 kernel as kvq joins it."""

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


class _Schedule:
    """Making one takes a long launch, so the layers of a step share it."""

    def __init__(self) -> None:
        self._table: Tensor | None = None
        self._served: set[Any] = set()
        self._tensors: tuple[Tensor, ...] = ()

    def of(self, layer: Any, sequences: Sequences) -> tuple[Tensor, ...]:
        # A capture repeats its warm-up's step, but then a layer comes again.
        if sequences.block_table is not self._table or layer in self._served:
            rows = sequences.query_tokens * layer.num_heads
            self._tensors = flashmla.get_mla_metadata_dense_fp8(sequences.seq_lens, rows, 1)
            self._table, self._served = sequences.block_table, set()
        self._served.add(layer)
        return self._tensors


_schedule = _Schedule()


def paged_attention(
    layer: Any,
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
) -> Tensor:
    found, lse = flashmla.flash_mla_with_kvcache_fp8(
        query.unflatten(0, (len(sequences.seq_lens), -1)),
        cache.key,
        sequences.block_table,
        sequences.seq_lens,
        output.shape[-1],
        *_schedule.of(layer, sequences),
        softmax_scale=softmax.scale,
        causal=True,
        descale_q=layer._q_scale.reshape(1),
        descale_k=cache.k_scale.reshape(1),
    )
    output.copy_(found.flatten(0, 1))
    by_head: Tensor = lse.transpose(0, 1).contiguous()
    return by_head.flatten(1)
