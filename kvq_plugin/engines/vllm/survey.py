"""Finds a worker's attention layers, and who writes the cache of each."""

from typing import Any

from kvq_plugin.engines.vllm import BACKENDS, COMPOSITE_BACKENDS, mla
from kvq_plugin.engines.vllm.writer import (
    CACHE_DTYPES,
    CACHELESS_ATTENTION,
    Fp8Writer,
    platform_obstacle,
)


def cached_layers(vllm_config: Any) -> dict[str, Any]:
    """The attention layers of this worker that read a KV cache, by name."""
    return {
        name: layer
        for name, layer in vllm_config.compilation_config.static_forward_context.items()
        if hasattr(layer, "kv_cache_dtype")
        and hasattr(layer, "impl")
        and getattr(layer, "attn_type", None) not in CACHELESS_ATTENTION
    }


def backend_name(layer: Any) -> str:
    return str(layer.get_attn_backend().get_name())


def reason_left_to_vllm(layer: Any) -> str | None:
    """None if kvq writes this layer's cache."""
    if layer.kv_cache_dtype.endswith("_mla"):
        return f"its cache, {layer.kv_cache_dtype}, has block scales of its own"
    if layer.kv_cache_dtype not in CACHE_DTYPES:
        return f"its cache dtype is {layer.kv_cache_dtype}"
    if getattr(layer, "kv_sharing_target_layer_name", None):
        return "it reads another layer's cache"
    if obstacle := platform_obstacle():
        return obstacle
    if layer.get_attn_backend().is_mla():
        return mla.obstacle(layer.impl)
    if backend_name(layer) not in BACKENDS | COMPOSITE_BACKENDS:
        return (
            f"kvq does not serve the {backend_name(layer)} backend; "
            f"choose one of {', '.join(BACKENDS)} with --attention-backend"
        )
    if not isinstance(layer.impl, Fp8Writer):
        return f"the model or another plugin chose {type(layer.impl).__name__}"
    if getattr(layer, "kv_cache_update_bypass", False):
        return "the model writes the cache in a fused kernel of its own"
    return None
