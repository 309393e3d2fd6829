"""Finds a worker's attention layers, and the facts of each."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform

from kvq_plugin.engines.vllm import (
    BACKENDS,
    LATENT_BACKENDS,
    MODEL_BACKENDS,
    kernels,
    mla,
    patches,
    peers,
)
from kvq_plugin.engines.vllm.attention import AttentionImpl
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES
from kvq_plugin.engines.vllm.writer import (
    CACHELESS_ATTENTION,
    CacheWriter,
    platform_obstacle,
)
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import E4M3, format_of
from kvq_plugin.ops.attention import efficient
from kvq_plugin.profile.identity import numbers_in
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts
from kvq_plugin.runtime.obstacles import SPARSE_MLA
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.shaping.channel_order import EngineChannels

# These write and read by the layer's scales, as they would by a checkpoint's.
_SCALING_BACKENDS = (*BACKENDS, *MODEL_BACKENDS, "ROCM_ATTN")
_LATENT_SCALING_BACKENDS = ("FLASHMLA", "FLASHINFER_MLA", "TRITON_MLA")
_MICROBATCHING = "microbatching splits each step"
_FUSED_WRITES = ("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")
_FUSED_LATENT_WRITE = "fuse_rope_kvcache_cat_mla"


def cached_layers(vllm_config: Any) -> dict[str, Any]:
    """The attention layers of this worker that read a KV cache, by name."""
    return {
        name: layer
        for name, layer in vllm_config.compilation_config.static_forward_context.items()
        if hasattr(layer, "kv_cache_dtype")
        and hasattr(layer, "impl")
        and getattr(layer, "attn_type", None) not in CACHELESS_ATTENTION
    }


def is_quantised(cache_dtype: str) -> bool:
    """In a format that kvq may serve."""
    return "fp8" in cache_dtype or cache_dtype in CACHE_DTYPES


def decode_tokens(vllm_config: Any) -> int:
    """The most tokens that a request has in a decode step."""
    speculation = vllm_config.speculative_config
    if speculation is None or speculation.num_speculative_tokens is None:
        return 1
    return int(1 + speculation.num_speculative_tokens)


def fit_unsupported_reason(worker: Any) -> str | None:
    """Why kvq cannot run the model at start-up."""
    if change := patches.problem(patches.MODEL_RUNS, worker):
        return change
    model, parallel = worker.vllm_config.model_config, worker.vllm_config.parallel_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    causes = {
        "context parallelism splits each request": context_ranks > 1,
        _MICROBATCHING: parallel.use_ubatching,
        "elastic ranks do not start together": parallel.enable_elastic_ep,
        "the model has an encoder": model.is_encoder_decoder,
        "the model pools, and does not generate": model.runner_type == "pooling",
        "the model generates by diffusion": model.is_diffusion,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def refit_unsupported_reason(worker: Any) -> str | None:
    """Why kvq cannot run the model once it serves."""
    if worker.vllm_config.parallel_config.data_parallel_size > 1:
        return "data-parallel ranks need not be updated together"
    return fit_unsupported_reason(worker)


def facts_of(
    name: str,
    layer: Any,
    config: Any,
    heads: HeadShard,
    channels: EngineChannels,
    *,
    is_draft: bool,
    attention_problem: str | None,
) -> LayerFacts:
    impl, numbers, passes = layer.impl, numbers_in(name), config.compilation_config.pass_config
    is_hooked = isinstance(impl, CacheWriter)
    is_plain = type(layer).forward is Attention.forward and "stock_class" in vars(type(impl))
    is_capped = is_hooked and getattr(impl.writing_impl, "logits_soft_cap", None)
    changed_forward = patches.problem_in(impl.stock_class, patches.FORWARD) if is_hooked else None
    facts = LayerFacts(
        name=name,
        index=None if is_draft else numbers[0] if numbers else 0,
        has_certain_index=is_draft or len(numbers) == 1,
        heads=heads,
        head_size=getattr(layer, "head_size", None) or layer.head_dim,  # MiniMax M3's name
        backend=_backend(layer, config),
        format=_format(layer),
        layout_unsupported_reason=peers.layout_unsupported_reason(config),
        fp8_reason=getattr(layer, "kvq_fp8_reason", None),
        stock_refusal=getattr(impl, "stock_refusal", None),
        channels=channels,
        shares_with=getattr(layer, "kv_sharing_target_layer_name", None),
        write_unsupported_reason=_write_unsupported_reason(layer),
        model_writes_cache=getattr(layer, "kv_cache_update_bypass", False),
        fusing_pass=next((one for one in _FUSED_WRITES if getattr(passes, one, False)), None),
        custom_attention=None
        if is_plain and layer.attn_type == "decoder"
        else type(layer).__name__,
        model_rounds_query=is_plain
        and impl.supports_quant_query_input
        and layer.query_quant is None
        and "forward" not in vars(impl),
        has_sinks_or_softcap=bool(getattr(layer, "has_sink", False) or is_capped),
        shaping_unsupported_reason=changed_forward,
        attention_unsupported_reason=_attention_unsupported_reason(layer, config)
        or attention_problem,
        extra_mask=_extra_mask(layer, config.model_config),
        group=layer.num_heads // layer.num_kv_heads,
        value_head_size=getattr(layer, "head_size_v", None),
        sliding_window=getattr(layer, "sliding_window", None),
        local_chunk=getattr(layer, "attention_chunk_size", None),
        sees_images=config.model_config.is_mm_prefix_lm and getattr(layer, "use_mm_prefix", True),
    )
    return _as_latent(facts, layer, passes) if layer.get_attn_backend().is_mla() else facts


def _as_latent(facts: LayerFacts, layer: Any, passes: Any) -> LayerFacts:
    custom = None if type(layer) is MLAAttention else type(layer).__name__
    return replace(
        facts,
        is_mla=True,
        value_head_size=getattr(layer, "kv_lora_rank", None),
        custom_attention=SPARSE_MLA if layer.impl.is_sparse else custom,
        fusing_pass=_FUSED_LATENT_WRITE if getattr(passes, _FUSED_LATENT_WRITE, False) else None,
        shaping_unsupported_reason=patches.problem_in(MLAAttention, patches.MLA_FORWARD),
    )


def _backend(layer: Any, config: Any) -> BackendFacts:
    backend, parallel = layer.get_attn_backend(), config.parallel_config
    ranks = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size)
    return BackendFacts(
        names=(backend.get_name(),),
        scaling_backends=_SCALING_BACKENDS,
        reads_per_head_scales=backend.get_name() == "FLASH_ATTN"
        and isinstance(layer.impl, CacheWriter)
        and backend.supports_per_head_quant_scales(),
        # An FP8 prefill gathers the cached latents without their scale.
        reads_latent_scale=backend.get_name() in _LATENT_SCALING_BACKENDS
        and not config.attention_config.use_prefill_query_quantization,
        splits_context=ranks > 1,
    )


def _format(layer: Any) -> CacheFormat | None:
    if layer.kv_cache_dtype not in CACHE_DTYPES:
        return None
    is_hooked = isinstance(layer.impl, CacheWriter)
    format: CacheFormat = (
        layer.impl.cache_format() if is_hooked else CACHE_DTYPES[layer.kv_cache_dtype]
    )
    # On ROCm, "fp8" is another format.
    return format_of(current_platform.fp8_dtype()) if format == E4M3 else format


def _write_unsupported_reason(layer: Any) -> str | None:
    backend = layer.get_attn_backend()
    if layer.kv_cache_dtype.endswith("_mla"):
        return f"its cache, {layer.kv_cache_dtype}, has block scales of its own"
    if layer.kv_cache_dtype not in CACHE_DTYPES:
        return f"its cache dtype is {layer.kv_cache_dtype}"
    if obstacle := platform_obstacle():
        return obstacle
    if backend.is_mla():
        return mla.obstacle(layer.impl)
    if backend.get_name() not in BACKENDS | MODEL_BACKENDS:
        return (
            f"kvq does not serve the {backend.get_name()} backend; "
            f"choose one of {', '.join(BACKENDS)} with --attention-backend"
        )
    if not isinstance(layer.impl, CacheWriter):
        ours = backend.get_impl_cls()
        if issubclass(ours, CacheWriter) and (
            change := patches.problem_in(ours.writing_class(), patches.WRITE)
        ):
            return change
        return f"the model or another plugin chose {type(layer.impl).__name__}"
    return None


def _attention_unsupported_reason(layer: Any, config: Any) -> str | None:
    backend = layer.get_attn_backend()
    if backend.is_mla() and backend.get_name() not in LATENT_BACKENDS:
        return f"kvq attends beside {' and '.join(LATENT_BACKENDS)}, and not {backend.get_name()}"
    if not (backend.is_mla() or isinstance(layer.impl, AttentionImpl)):
        return f"kvq has no attention for {type(layer.impl).__name__}"
    is_chunked = type(layer).__name__ == "ChunkedLocalAttention"
    own = backend.__base__ if is_chunked else backend
    paths = (BACKENDS | MODEL_BACKENDS | LATENT_BACKENDS).values()
    if f"{own.__module__}.{own.__name__}" not in paths:
        return f"{backend.__name__} rearranges each step"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and kvq's rounding depends on the batch"
    if config.parallel_config.use_ubatching:
        return _MICROBATCHING
    if backend.is_mla():
        return patches.problem_in(type(layer.impl), patches.MLA_DECODE)
    is_capped = layer.impl.writing_impl.logits_soft_cap
    if is_capped and kernels.for_layer(layer, config).prefill is efficient.efficient_attention:
        return efficient.NO_CAP
    return None


def _extra_mask(layer: Any, model: Any) -> str | None:
    impl = getattr(layer.impl, "writing_impl", layer.impl)
    masks = {
        "ALiBi": getattr(impl, "alibi_slopes", None) is not None,
        "chunks that see earlier chunks": getattr(impl, "chunk_lookback", -1) >= 0,
        "separate documents": getattr(layer, "doc_range_segments", False),
        "a window that keeps the prompt": model.rswa_window,
        "a mask that changes by step": model.is_diffusion,
    }
    return next((name for name, is_used in masks.items() if is_used), None)
