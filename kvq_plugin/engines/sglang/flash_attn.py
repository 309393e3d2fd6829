"""kvq's attention inside SGLang's fa3 backend, for the layers that the plan gives a reader."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from torch import Tensor

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.sglang import kvq4, sampling
from kvq_plugin.engines.sglang.shaping import LayerShaping
from kvq_plugin.engines.sglang.writer import PADDING_SLOT, scale_on_device
from kvq_plugin.ops.attention.prefill import Call
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.batch import SHORT_CHUNK, Batch, chunks_beside
from kvq_plugin.runtime.reader import LayerReader, Softmax


@dataclass
class LayerAttention:
    reader: LayerReader
    sliding_window: int | None
    shaping: LayerShaping | None
    is_kvq4: bool = False


def take_over(warn: Callable[[str], None]) -> None:
    # This import needs SGLang's CUDA kernels.
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

    # The class, because adaptive speculation builds more backends later.
    for name in ("forward_decode", "forward_extend"):
        stock = getattr(FlashAttentionBackend, name)
        setattr(FlashAttentionBackend, name, _in_place_of(stock, warn))


def _in_place_of(stock: Callable[..., Any], warn: Callable[[str], None]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(
        backend: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> Any:
        if (attention := getattr(layer, "kvq_attention", None)) is not None:
            cause = obstacles.to_attending_a_call(
                writes_cache=k is not None and save_kv_cache,
                rounds_query=q.dtype.itemsize < 2,
                options=_options_in_use(backend, options),
            )
            if cause is None:
                return _attend(backend, q, k, v, layer, forward_batch, options.get("sinks"))
            if attention.is_kvq4:
                raise RuntimeError(obstacles.cannot_have_kvq4(f"layer {layer.layer_id}", cause))
            warn(f"kvq leaves some steps to SGLang's kernel: {cause}.")
            attention.reader.fall_back(cause)
            if attention.shaping:
                q, k = attention.shaping.apply(layer, q, k, save_kv_cache, None, options)
        return stock(backend, q, k, v, layer, forward_batch, save_kv_cache, **options)

    return forward


def _options_in_use(backend: Any, options: dict[str, Any]) -> list[str]:
    names = in_use(**options)
    has_images = backend.forward_metadata.image_token_ranges is not None
    return [*names, "an image mask"] if has_images else names


def _attend(
    backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, step: Any, sinks: Tensor | None
) -> Tensor:
    attention: LayerAttention = layer.kvq_attention
    sampling.offer(layer, q, k, v, step)
    query = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
    is_sliding = attention.sliding_window is not None and backend.use_sliding_window_kv_pool
    window_slots = window_write_locs(backend.runner_ids, backend.forward_metadata.swa_out_cache_loc)
    slots, steps = KVWriteLoc.for_layer(step, layer, window_locs=window_slots), None
    if attention.is_kvq4 and attention.shaping:
        caches, steps = kvq4.parts_of(backend, layer)
        own_slots = backend.forward_metadata.swa_out_cache_loc if is_sliding else slots.loc
        query, k = attention.shaping.write_kvq4(
            layer, (query, k, v), caches, steps, own_slots[: len(slots.loc)], sinks
        )
    else:
        stored = k
        if attention.shaping:
            query, stored, k = attention.shaping.apply_unrounded(layer, query, k, sinks)
        backend.kv_layers.layer(layer.layer_id).store(
            layer, slots, stored, v, layer.k_scale, layer.v_scale
        )
        caches = backend.get_paged_mha_kv_cache(layer)

    # A graph that is broken around attention has a buffer for the output.
    output = query.new_empty(query.shape) if step._attn_output is None else step._attn_output
    softmax = Softmax(layer.scaling, attention.sliding_window, layer.logit_cap or None, sinks)
    attention.reader.attend(
        query,
        k,
        v,
        output.view(query.shape),
        caches,
        (scale_on_device(layer.k_scale, q.device), scale_on_device(layer.v_scale, q.device)),
        softmax,
        _batch(backend.forward_metadata, step, is_sliding=is_sliding),
        functools.partial(_prefill, backend, softmax),
        steps,
    )
    return output.view(len(query), -1)


def _batch(metadata: Any, step: Any, *, is_sliding: bool) -> Batch:
    """Layers with a sliding window can have a pool, and so a page table, of their own."""
    describe = functools.partial(
        Batch,
        block_table=metadata.swa_page_table if is_sliding else metadata.page_table,
        seq_lens=metadata.cache_seqlens_int32,
        query_starts=metadata.cu_seqlens_q,
        slots=step.out_cache_loc.to(torch.int64),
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


def _prefill(
    backend: Any,
    softmax: Softmax,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    call: Call,
) -> Tensor:
    result, log_sum_exps, *_ = backend.flash_attn_varlen_func(
        query,
        key,
        value,
        call.query_starts,
        call.key_starts,
        max_seqlen_q=call.most_queries,
        max_seqlen_k=call.most_keys,
        softmax_scale=softmax.scale,
        causal=call.is_causal,
        window_size=(softmax.sliding_window - 1, 0) if softmax.sliding_window else (-1, -1),
        softcap=softmax.cap or 0.0,
        sinks=softmax.sinks if call.is_causal else None,
        num_splits=backend.num_splits,
        return_softmax_lse=True,
        out=output,
        ver=3,
    )
    # SGLang drops `out` for a build of the kernel that does not take it.
    if result.data_ptr() != output.data_ptr():
        output.copy_(result)
    totals: Tensor = log_sum_exps
    return totals
