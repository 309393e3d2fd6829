"""vLLM's own attention kernels, as kvq calls them. They follow the card, and not the backend."""

import functools
import inspect
from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import fa_utils, flash_attn

from kvq_plugin.engines.vllm.attention import softmax_of
from kvq_plugin.ops.attention import flash
from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.efficient import efficient_attention
from kvq_plugin.ops.attention.prefill import add_sinks
from kvq_plugin.ops.attention.prefill_plan import Varlen
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention.layer import EngineKernels


def for_layer(layer: Any, config: Any) -> EngineKernels:
    softmax, sizes = softmax_of(layer), (layer.head_size, layer.head_size_v)
    heads = dict(zip(("head_size", "head_size_v"), sizes, strict=True))
    with set_current_vllm_config(config):  # It may name a version.
        version = fa_utils.get_flash_attn_version(**heads, has_sinks=softmax.sinks is not None)
        reads_fp8 = fa_utils.flash_attn_supports_kv_cache_dtype("fp8", **heads)
        fp8_version = _fp8_version(heads, softmax)
    if not (version and flash.takes(version, *sizes, config.model_config.dtype)):
        return EngineKernels(efficient_attention)
    paged = None
    if reads_fp8 and flash.takes_fp8(*sizes, config.model_config.dtype):
        # FlashAttention-3 would otherwise keep room for too many partial results.
        splits = config.attention_config.flash_attn_max_num_splits_for_cuda_graph
        paged = functools.partial(paged_flash_attention, fp8_version, splits * (fp8_version == 3))
    return EngineKernels(functools.partial(flash_attention, version), paged, fp8_version == 4)


def for_latent(layer: Any) -> EngineKernels:
    if layer.get_attn_backend().get_name() != "FLASHMLA":
        return EngineKernels()
    from kvq_plugin.engines.vllm import flashmla  # It needs that backend's kernels.

    schedule_of = functools.partial(flashmla.step_schedule, layer)
    return EngineKernels(
        None, functools.partial(flashmla.paged_attention, layer._q_scale, schedule_of)
    )


def _fp8_version(heads: dict[str, int], softmax: Softmax) -> Any:
    options = {"requires_softcap": bool(softmax.cap), "fp8_kv_cache": True}  # since vLLM 0.36
    known = options.keys() & inspect.signature(fa_utils.get_flash_attn_version).parameters
    return fa_utils.get_flash_attn_version(**heads, **{name: options[name] for name in known})


def flash_attention(
    version: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    varlen: Varlen,
    softmax: Softmax,
) -> Tensor:
    has_sinks = version > 2
    lse: Tensor = flash_attn.flash_attn_varlen_func(
        q=query,
        k=key,
        v=value,
        out=output,
        cu_seqlens_q=varlen.query_starts,
        cu_seqlens_k=varlen.key_starts,
        max_seqlen_q=varlen.most_queries,
        max_seqlen_k=varlen.most_keys,
        causal=varlen.is_causal,
        s_aux=softmax.sinks.to(query.dtype) if has_sinks and softmax.sinks is not None else None,
        fa_version=version,
        **flash.options_of(softmax),
    )[1]
    return lse if has_sinks else add_sinks(output, lse, softmax.sinks)


def paged_flash_attention(
    version: int,
    most_splits: int,
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
) -> Tensor:
    lse: Tensor = flash_attn.flash_attn_varlen_func(
        q=query,
        k=canonicalize_singleton_dim_strides(cache.key),
        v=canonicalize_singleton_dim_strides(cache.value),
        out=output,
        cu_seqlens_q=sequences.query_starts,
        seqused_k=sequences.seq_lens,
        max_seqlen_q=sequences.query_tokens,
        max_seqlen_k=sequences.block_table.shape[1] * cache.page_size,
        block_table=sequences.block_table,
        causal=True,
        num_splits=most_splits,
        fa_version=version,
        **{
            name: canonicalize_singleton_dim_strides(scale)
            for name, scale in flash.descales_of(cache, sequences).items()
        },
        **flash.options_of(softmax),
    )[1]
    return lse
