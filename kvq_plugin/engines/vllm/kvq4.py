"""Makes kvq4 a cache dtype of vLLM, and finds its parts in vLLM's pages."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.engines.startup import require_profile_for_kvq4
from kvq_plugin.engines.vllm.limits import PEERS_BLOCK_SIZE, permuted_pages
from kvq_plugin.engines.vllm.peers import has_peers
from kvq_plugin.formats.kvq4 import KVQ4, NAME, split_pages


def register() -> None:
    from vllm.config import cache
    from vllm.v1 import kv_cache_interface

    class Handler:
        name = NAME

        def torch_dtype(self) -> torch.dtype:
            return KVQ4.dtype

        def quant_mode(self) -> Any:
            return kv_cache_interface.KVQuantMode.CUSTOM

    if not cache.is_known_kv_cache_dtype(NAME):
        cache.register_kv_cache_dtype(NAME)(Handler)


def prepare(vllm_config: Any) -> None:
    """In a worker, before it builds the model."""
    if vllm_config.cache_config.cache_dtype != NAME:
        return
    require_profile_for_kvq4()
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.kv_cache_dtype is None:
        # vLLM's kernel attends in a draft model, and it reads FP8 only beside bf16.
        is_bf16 = vllm_config.model_config.dtype == torch.bfloat16
        speculation.kv_cache_dtype = "fp8" if is_bf16 else "auto"


def obstacle(vllm_config: Any) -> str | None:
    cache = vllm_config.cache_config
    if cache.cache_dtype != NAME or not has_peers(vllm_config):
        return None
    if cache.user_specified_block_size:
        return PEERS_BLOCK_SIZE
    return permuted_pages(vars(vllm_config.kv_transfer_config))


def sized(spec: Any) -> Any:
    """The cache's specification, with kvq4's bytes for each head and token."""
    if spec.dtype != KVQ4.dtype or spec.kv_quant_mode.name != "CUSTOM":
        return spec
    return replace(spec, state_content_bytes=2 * KVQ4.bytes_per_head(spec.head_size))


def parts_of(kv_cache: Tensor, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """From [blocks, heads, block_size, bytes]. vLLM moves whole blocks, so their inside is ours."""
    blocks, heads, tokens, size = kv_cache.shape
    has_heads_outside = kv_cache.stride(2) == size
    in_memory_order = kv_cache if has_heads_outside else kv_cache.transpose(1, 2)
    return split_pages(in_memory_order.view(blocks, heads, tokens * size), head_size)
