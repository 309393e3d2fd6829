"""Replaces the plain FP8 write that vLLM's MLA backends inherit."""

import inspect
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from kvq_plugin.engines.vllm.writer import CACHE_DTYPES, logger, require_parameters
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.checks import FLOAT_DTYPES

HOOK_PARAMETERS = [
    "self",
    "kv_c_normed",
    "k_pe",
    "kv_cache",
    "slot_mapping",
    "kv_cache_dtype",
    "k_scale",
]


def obstacle(impl: Any) -> str | None:
    if getattr(type(impl), "do_kv_cache_update", None) is not MLAAttentionImpl.do_kv_cache_update:
        return f"{type(impl).__name__} has a write of its own"
    return None


def take_over(impl: Any) -> "MlaWriter":
    """There are many MLA backends and one write, so it is replaced on each layer's instance."""
    has_skip = "skip_scale" in inspect.signature(MLAAttentionImpl.do_kv_cache_update).parameters
    require_parameters(MLAAttentionImpl, HOOK_PARAMETERS + ["skip_scale"] * has_skip)
    writer = impl.do_kv_cache_update = MlaWriter(impl)
    return writer


class MlaWriter:
    kvq_stats: WriteStats | None = None
    kvq_was_called = False

    def __init__(self, impl: Any) -> None:
        self._impl = impl

    def __call__(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # vLLM's shortcut for a scale of 1, which changes no byte
    ) -> None:
        if kv_cache.numel() == 0:
            return
        is_plain = kv_cache_dtype in CACHE_DTYPES and kv_cache.dim() == 3 and k_pe.shape[-1] > 0
        if not (is_plain and kv_c_normed.dtype == k_pe.dtype and k_pe.dtype in FLOAT_DTYPES):
            logger.warning_once("kvq leaves an MLA write of %s to vLLM.", kv_c_normed.dtype)
            arguments = (kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale)
            MLAAttentionImpl.do_kv_cache_update(self._impl, *arguments)
            return
        cache, slots = kv_cache.view(CACHE_DTYPES[kv_cache_dtype]), slot_mapping.flatten()
        write_mla(kv_c_normed, k_pe.flatten(1), cache, slots, k_scale, stats=self.kvq_stats)
        self.kvq_was_called = True
