"""Replaces the plain FP8 write that vLLM's MLA backends inherit."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.vllm import patches
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES
from kvq_plugin.engines.vllm.latent import defers_write
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.checks import FLOAT_DTYPES
from kvq_plugin.runtime.engine_layer import LayerHooks


def obstacle(impl: Any) -> str | None:
    if change := patches.problem_in(MLAAttentionImpl, patches.MLA_WRITE):
        return change
    if getattr(type(impl), "do_kv_cache_update", None) is not MLAAttentionImpl.do_kv_cache_update:
        return f"{type(impl).__name__} has a write of its own"
    return None


def write(
    impl: Any,
    hooks: LayerHooks,
    kv_c_normed: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    skip_scale: bool = False,  # vLLM's shortcut for a scale of 1, which changes no byte
    *args: Any,
    **options: Any,
) -> None:
    """There are many MLA backends and one write, so it is replaced on each layer's instance."""
    if kv_cache.numel() == 0 or defers_write(hooks):
        return
    is_plain = kv_cache_dtype in CACHE_DTYPES and kv_cache.dim() == 3 and k_pe.shape[-1] > 0
    is_plain = is_plain and kv_c_normed.dtype == k_pe.dtype and k_pe.dtype in FLOAT_DTYPES
    if not is_plain or in_use(*args, **options):
        hooks.warn("kvq leaves some MLA writes to vLLM: they are not of a plain latent.")
        arguments = (kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale)
        MLAAttentionImpl.do_kv_cache_update(impl, *arguments, skip_scale, *args, **options)
        return
    cache, slots = kv_cache.view(CACHE_DTYPES[kv_cache_dtype].dtype), slot_mapping.flatten()
    write_mla(kv_c_normed, k_pe.flatten(1), cache, slots, k_scale, stats=hooks.stats)
    hooks.was_written = True
