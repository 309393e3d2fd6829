"""Adds kvq's description of each step to a backend's metadata, from vLLM's common one."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from kvq_plugin.engines.vllm.survey import decode_tokens
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.runtime.attention.batch import SHORT_CHUNK, Batch, chunks_beside


class BatchBuilder(AttentionMetadataBuilder):
    """Mixed in before a stock builder. It changes nothing for layers without kvq's attention."""

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, *args, **options)
        attended = _attended(vllm_config, layer_names)
        self._decode_tokens, self._longest_decode = decode_tokens(vllm_config), 0
        if attended:
            self._longest_decode = max(SHORT_CHUNK, self._decode_tokens)
            self.supports_update_block_table = False
        is_added = vllm_config.cache_config.cache_dtype in ADDED
        self.uses_stock_kernel = len(attended) < len(layer_names) and not is_added

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Prefill is planned on the host, so only decode steps fit in a full graph."""
        if _attended(vllm_config, vllm_config.compilation_config.static_forward_context):
            return AttentionCGSupport.UNIFORM_BATCH
        return super().get_cudagraph_support(vllm_config, kv_cache_spec)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int | None:
        support = cls.get_cudagraph_support(vllm_config, kv_cache_spec)
        is_ours = support != super().get_cudagraph_support(vllm_config, kv_cache_spec)
        return decode_tokens(vllm_config) if is_ours else None

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **options: Any
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, *args, **options)
        if self._longest_decode and common_attn_metadata.causal is True:
            metadata.kvq_batch = self._batch(common_attn_metadata)
        return metadata

    def _batch(self, step: Any) -> Batch:
        decodes, prefills, _, _ = split_decodes_and_prefills(step, self._longest_decode)
        chunks, most_tokens = [], step.max_query_len
        if prefills:
            # The host's lengths are exact for every request that is not verifying a draft.
            on_host, starts = step.seq_lens_cpu_upper_bound, step.query_start_loc_cpu.tolist()
            chunks = chunks_beside(
                range(decodes), starts, (step.seq_lens if on_host is None else on_host).tolist()
            )
            decoded = (end - start for start, end in pairwise(starts[: decodes + 1]))
            most_tokens = max([self._decode_tokens, *decoded])
        return Batch(
            block_table=step.block_table_tensor,
            seq_lens=step.seq_lens,
            query_starts=step.query_start_loc,
            slots=step.slot_mapping,
            query_tokens=max(step.max_query_len, 1),
            decodes=range(decodes),
            decode_tokens=max(most_tokens, 1),
            chunks=chunks,
        )


def _attended(vllm_config: Any, names: Iterable[str]) -> list[Any]:
    layers = vllm_config.compilation_config.static_forward_context
    impls: Any = (getattr(layers.get(name), "impl", None) for name in names)
    return [impl for impl in impls if hasattr(impl, "kvq") and impl.kvq.attention]
