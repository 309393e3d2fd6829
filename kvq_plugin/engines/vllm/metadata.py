"""Adds kvq's description of each step to a backend's metadata, from vLLM's common one."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from kvq_plugin.engines.vllm.survey import decode_tokens
from kvq_plugin.ops.attention.prefill_plan import Chunk
from kvq_plugin.runtime.attention.batch import SHORT_CHUNK, Batch, chunks_of, is_decodable


class BatchBuilder(AttentionMetadataBuilder):
    """Mixed in before a stock builder. It changes nothing for layers without kvq's attention."""

    def __new__(cls, kv_cache_spec: Any, layer_names: list[str], *args: Any, **options: Any) -> Any:
        config = options.get("vllm_config") or args[0]
        if all(getattr(one, "stock_refusal", None) for one in _impls(config, layer_names)):
            return _BatchOnlyBuilder(
                kv_cache_spec, layer_names, config, options.get("device") or args[1]
            )
        return super().__new__(cls)

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, *args, **options)
        attended = list(map(_is_attended, _impls(vllm_config, layer_names)))
        self.uses_stock_kernel = not all(attended)
        if any(attended):
            self.supports_update_block_table = False
            # On the instance, since Llama 4's subclass cuts the step up before it calls this class.
            for name in ("build", "build_for_cudagraph_capture"):
                setattr(self, name, functools.partial(self._with_batch, getattr(self, name)))

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Prefill is planned on the host, so only decode steps fit in a full graph."""
        attended, stock = (
            cls._attended(vllm_config),
            super().get_cudagraph_support(vllm_config, kv_cache_spec),
        )
        if any(attended) and (all(attended) or stock == AttentionCGSupport.ALWAYS):
            return AttentionCGSupport.UNIFORM_BATCH
        return stock

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        stock = super().get_cudagraph_support(vllm_config, kv_cache_spec)
        if stock == AttentionCGSupport.ALWAYS and any(cls._attended(vllm_config)):
            return decode_tokens(vllm_config)
        return super().get_varlen_cudagraph_max_query_len(vllm_config, kv_cache_spec)

    @classmethod
    def _attended(cls, vllm_config: Any) -> list[bool]:
        """For each layer that has this builder, a draft model's too."""
        return [
            _is_attended(layer.impl)
            for layer in vllm_config.compilation_config.static_forward_context.values()
            if hasattr(layer, "attn_backend")
            and hasattr(layer, "impl")
            and issubclass(layer.attn_backend.get_builder_cls(), cls)
        ]

    def _with_batch(self, build: Callable[..., Any], *args: Any, **options: Any) -> Any:
        metadata = build(*args, **options)
        step = options.get("common_attn_metadata") or args[min(len(args) - 1, 1)]
        metadata.kvq_batch = batch_of(step, decode_tokens(self.vllm_config))
        return metadata


class _BatchOnlyBuilder(AttentionMetadataBuilder):
    """For a cache that the stock kernel cannot read, and its builder may refuse."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return decode_tokens(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(
            kvq_batch=batch_of(common_attn_metadata, decode_tokens(self.vllm_config))
        )


class LatentBatchBuilder(AttentionMetadataBuilder):
    """Mixed in before a stock MLA builder, which decides what is decoded and prefills the rest."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **options: Any
    ) -> Any:
        step = common_attn_metadata
        metadata = super().build(common_prefix_len, step, *args, **options)
        decodes, tokens = metadata.num_decodes, step.max_query_len
        if decodes and metadata.num_prefills:
            tokens = metadata.num_decode_tokens // decodes
        # FlashMLA decodes short prompts too.
        is_short = tokens <= max(SHORT_CHUNK, decode_tokens(self.vllm_config))
        metadata.kvq_batch = _batch(step, decodes * is_short, tokens) if metadata.causal else None
        return metadata


def batch_of(step: Any, verified_tokens: int) -> Batch | None:
    """vLLM puts the requests that verify or decode first."""
    if step.causal is not True:
        return None
    decodes, chunks, most_tokens = step.num_reqs, [], step.max_query_len
    longest_decode = max(SHORT_CHUNK, verified_tokens)
    images = {
        index: [range(first, last + 1) for first, last in spans]
        for index, spans in (step.mm_req_doc_ranges or {}).items()
        if spans and most_tokens > 1
    }
    if most_tokens > longest_decode or images:
        # The host's lengths are exact for every request that is not verifying a draft.
        on_host = step.seq_lens_cpu_upper_bound
        lengths = (step.seq_lens if on_host is None else on_host).tolist()
        everyone = chunks_of(step.query_start_loc_cpu.tolist(), lengths, images)
        decoded = [
            one.tokens for one in takewhile(lambda one: is_decodable(one, longest_decode), everyone)
        ]
        decodes, chunks = len(decoded), [one for one in everyone[len(decoded) :] if one.tokens]
        most_tokens = max([verified_tokens, *decoded]) if chunks else most_tokens
    return _batch(step, decodes, most_tokens, chunks)


def _batch(step: Any, decodes: int, most_tokens: int, chunks: Sequence[Chunk] = ()) -> Batch:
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


def _impls(vllm_config: Any, names: Iterable[str]) -> list[Any]:
    """A builder that is given no layer has one that is the stock code's."""
    layers = vllm_config.compilation_config.static_forward_context
    return [getattr(layers.get(name), "impl", None) for name in names] or [None]


def _is_attended(impl: Any) -> bool:
    return hasattr(impl, "kvq") and impl.kvq.attention is not None
