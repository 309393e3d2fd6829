"""Gives SGLang's fa3 backend kvq's attention, in the layers that the plan names."""

import functools
from collections.abc import Callable
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.sglang import formats, kernels, sampling, shaping
from kvq_plugin.engines.sglang.writer import PADDING_SLOT, hooks_of
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.runtime.attention.batch import SHORT_CHUNK, Batch, chunks_beside
from kvq_plugin.runtime.attention.layer import LayerAttention


def forward(
    stock: Callable[..., Any],
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **options: Any,
) -> Any:
    if attention := hooks_of(layer).attention:
        used = in_use(**options)
        if backend.forward_metadata.image_token_ranges is not None:
            used.append("an image mask")
        if attention.accepts(q, writes_cache=k is not None and save_kv_cache, options=used):
            return _attend(attention, backend, q, k, v, layer, forward_batch, options.get("sinks"))
        if attention.tables:
            q, k = shaping.shape(layer, q, k, save_kv_cache, None, options)
    return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, **options)


def keys_seen(layer: Any) -> int | None:
    """The sliding window, the query's own token included."""
    earlier = layer.sliding_window_size
    return earlier + 1 if earlier is not None and earlier >= 0 else None


def _attend(
    attention: LayerAttention,
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    step: Any,
    sinks: Tensor | None,
) -> Tensor:
    sampling.offer(layer, q, k, v, step)
    query, key, value = (x.reshape(len(x), -1, layer.head_dim) for x in (q, k, v))
    softmax = Softmax(layer.scaling, keys_seen(layer), layer.logit_cap or None, sinks)
    is_sliding = softmax.sliding_window is not None and backend.use_sliding_window_kv_pool
    # A graph that is broken around attention has a buffer for the output.
    output = query.new_empty(query.shape) if step._attn_output is None else step._attn_output
    attention.forward(
        query,
        key,
        value,
        output.view(query.shape),
        formats.paged_cache(attention.format, backend, layer, q.device),
        softmax,
        _batch(backend.forward_metadata, step, is_sliding=is_sliding),
        functools.partial(kernels.flash_attention, backend),
    )
    return output.view(len(query), -1)


def _batch(metadata: Any, step: Any, *, is_sliding: bool) -> Batch:
    """Layers with a sliding window can have a pool, and so slots and pages, of their own."""
    slots = metadata.swa_out_cache_loc if is_sliding else step.out_cache_loc
    describe = functools.partial(
        Batch,
        block_table=metadata.swa_page_table if is_sliding else metadata.page_table,
        seq_lens=metadata.cache_seqlens_int32,
        query_starts=metadata.cu_seqlens_q,
        slots=slots[: len(step.out_cache_loc)].to(torch.int64),
        padding_slot=PADDING_SLOT,
        query_tokens=metadata.max_seq_len_q,
    )
    if step.forward_mode.is_decode() or step.forward_mode.is_target_verify():
        everyone = range(len(metadata.cache_seqlens_int32))
        return describe(decodes=everyone, decode_tokens=metadata.max_seq_len_q)

    # Each prefill has new metadata, and its layers share the plan that the host makes for it.
    planned: dict[bool, Batch] = vars(metadata).setdefault("kvq_batches", {})
    if is_sliding not in planned:
        counts, contexts = step.extend_seq_lens_cpu, step.extend_prefix_lens_cpu
        # A mixed batch has its decodes last.
        short = list(takewhile(lambda count: count <= SHORT_CHUNK, reversed(counts)))
        decodes = range(len(counts) - len(short), len(counts))
        lengths = [context + count for context, count in zip(contexts, counts, strict=True)]
        planned[is_sliding] = describe(
            decodes=decodes,
            decode_tokens=max([1, *short]),
            chunks=chunks_beside(decodes, list(accumulate(counts, initial=0)), lengths),
        )
    return planned[is_sliding]
