"""Gives a vLLM MLA layer kvq's shaping, recent window and decode. Prefill stays vLLM's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from kvq_plugin.engines.patch import replaced
from kvq_plugin.engines.vllm.attention import NOT_CAUSAL, softmax_of
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.engine_layer import LayerHooks
from kvq_plugin.shaping.latent import rows_of
from kvq_plugin.shaping.latent_op import Parts, shape_latent


def forward(
    layer: Any,
    hooks: LayerHooks,
    q: Tensor,
    k_c_normed: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    attn_metadata: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Stands for the layer's `forward_impl`. Nothing reads `q` afterwards."""

    def stock(k_pe: Tensor) -> Any:
        arguments = (q, k_c_normed, k_pe, kv_cache, attn_metadata, *args)
        return type(layer).forward_impl(layer, *arguments, **options)

    slots = get_forward_context().slot_mapping.get(layer.layer_name)
    if attn_metadata is None or slots is None:  # a run that only measures memory
        return stock(k_pe)
    if hooks.sampler and (due := hooks.sampler.rows_due(attn_metadata.num_actual_tokens)):
        sample = (absorbed(layer, q[due]), rows_of(k_c_normed[due], k_pe[due], None))
        scales = (layer._k_scale, layer._k_scale)
        hooks.sampler.take(*sample, k_c_normed[due, None], slots[due], scales, layer.scale)
    if not defers_write(hooks):
        return stock(k_pe)

    attention, size = hooks.attention, layer.kv_lora_rank
    batch: Any = attention and attn_metadata.kvq_batch
    unknown = [] if batch else [NOT_CAUSAL]
    if attention and not attention.accepts(q, writes_cache=True, options=unknown):
        attention = None
    codes = kv_cache.view(CACHE_DTYPES[layer.kv_cache_dtype].dtype)
    hooks.was_written = hooks.was_shaped = True

    def attend(query: Tensor, rows: Tensor, *, is_written: bool = True) -> tuple[Tensor, None]:
        assert attention and hooks.kernels  # noqa: PT018
        output = query.new_empty(*query.shape[:2], size)
        cache, softmax = PagedCache.of_latent(codes, size, layer._k_scale), softmax_of(layer)
        arguments = (query, rows, rows[..., :size], output, cache, softmax, batch, hooks.kernels)
        attention.forward(*arguments, is_written=is_written)
        return output, None

    def decode_with(attend_to: Callable[[Parts], Any], k_pe: Tensor) -> Any:
        with (
            replaced(layer.impl, "forward_mqa", lambda parts, *_: attend_to(parts)),
            replaced(layer.impl, "supports_quant_query_input", False),
        ):
            return stock(k_pe)

    # With no prefill to read the cache, one launch shapes Q and the rows, once Q is absorbed.
    if attention and batch.decodes and not attn_metadata.num_prefills:
        shape = partial(shape_latent, key=(k_c_normed[:, None], k_pe), shaping=hooks.latent)
        return decode_with(lambda parts: attend(*shape(parts), is_written=False), k_pe)

    rows = rows_of(k_c_normed, k_pe, hooks.latent)
    latent, rotary = rows.tensor_split([size], dim=-1)
    write_mla(latent[:, 0], rotary[:, 0], codes, slots, layer._k_scale, stats=hooks.stats)
    if hooks.latent:
        hooks.latent.shape_query(q)
    if attention and batch.decodes:
        return decode_with(lambda parts: attend(torch.cat(parts, -1), rows), rotary)
    if attention:  # It fills the window.
        attend(q.new_empty(0, layer.num_heads, layer.head_size), rows)
    return stock(rotary)


def defers_write(hooks: LayerHooks) -> bool:
    """To `forward`, which needs the same rows."""
    return bool(hooks.latent or hooks.attention)


def absorbed(layer: Any, q: Tensor) -> Tensor:
    """Q as it meets the cached rows: [tokens, heads, width]."""
    plain, rotary = q.tensor_split([layer.qk_nope_head_dim], dim=-1)
    return torch.cat([torch.einsum("thc,hcl->thl", plain, layer.W_UK_T), rotary], dim=-1)
