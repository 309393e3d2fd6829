"""SGLang's own attention kernels, as kvq calls them. They follow the card, and not the backend."""

import functools
import importlib
from importlib.util import find_spec
from typing import Any

import torch
from sglang.srt.utils.device import get_device_capability
from torch import Tensor

from kvq_plugin.ops.attention import flash
from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.efficient import efficient_attention
from kvq_plugin.ops.attention.prefill_plan import Varlen
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention.layer import EngineKernels

_HOPPER = 9
# By the card's major version: FlashAttention's, and its module.
_BUILDS = {8: (3, "v3"), _HOPPER: (3, "v3"), 10: (4, "v4"), 12: (4, "v4_sm120")}
_LARGEST_HEAD = 256


def for_layer(layer: Any, dtype: torch.dtype) -> EngineKernels:
    major, sizes = get_device_capability()[0], (layer.qk_head_dim, layer.v_head_dim)
    version, build = _BUILDS.get(major, (0, ""))
    is_installed = version == 4 or (version and find_spec("sgl_fa3"))  # which is for x86-64 alone
    if not (is_installed and max(sizes) <= _LARGEST_HEAD and flash.takes(version, *sizes, dtype)):
        return EngineKernels(efficient_attention)
    has_fp8 = major == _HOPPER and flash.takes_fp8(*sizes, dtype)
    return EngineKernels(
        functools.partial(flash_attention, build), paged_flash_attention if has_fp8 else None
    )


def flash_attention(
    build: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    varlen: Varlen,
    softmax: Softmax,
) -> Tensor:
    found = _module(build).flash_attn_varlen_func(
        query,
        key,
        value,
        varlen.query_starts,
        varlen.key_starts,
        max_seqlen_q=varlen.most_queries,
        max_seqlen_k=varlen.most_keys,
        causal=varlen.is_causal,
        sinks=None if softmax.sinks is None else softmax.sinks.to(query.dtype),
        num_splits=0 if build == "v3" else 1,
        out=output,
        **flash.options_of(softmax),
    )
    return _into(output, *found[:2])


def paged_flash_attention(
    query: Tensor, output: Tensor, cache: PagedCache, sequences: Sequences, softmax: Softmax
) -> Tensor:
    found = _module("v3").flash_attn_with_kvcache(
        query,
        cache.key,
        cache.value,
        page_table=sequences.block_table,
        cache_seqlens=sequences.seq_lens,
        cu_seqlens_q=sequences.query_starts,
        max_seqlen_q=sequences.query_tokens,
        causal=True,
        out=output,
        **flash.descales_of(cache, sequences),
        **flash.options_of(softmax),
    )
    return _into(output, *found[:2])


@functools.cache
def _module(build: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.attention.flash_attention_{build}")


def _into(output: Tensor, result: Tensor, lse: Tensor) -> Tensor:
    """SGLang drops `out` for a build of the kernel that does not take it."""
    if result.data_ptr() != output.data_ptr():
        output.copy_(result)
    return lse
