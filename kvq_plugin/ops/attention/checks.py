"""Argument checks of the attention ops. csrc/bindings/attention.cpp makes the same ones."""

import math

import torch
from torch import Tensor

from kvq_plugin.formats.kvq4 import STEP_DTYPE
from kvq_plugin.ops.cache import kvq4 as kvq4_cache
from kvq_plugin.ops.cache.checks import check_cache_dims, check_cache_pair, check_rows, check_scale
from kvq_plugin.ops.checks import require_float, require_no_overlap, require_one_device

MAX_HEAD_SIZE = 256
PACK = 8  # channels that the kernels move at once
QUERY_PACK = 4
_MAX_QUERY_ROWS = 4096


def check_decode(
    query: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    query_tokens: int,
    softmax_scale: float,
    sliding_window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    recent: Tensor | None,
    recent_spans: Tensor | None,
    steps: Tensor | None = None,
    recent_steps: Tensor | None = None,
) -> None:
    require_one_device({"query": query, "key_cache": key_cache})
    _check_sequences(key_cache, value_cache, block_table, k_scale, v_scale, steps)
    batch, (kv_heads, head_size) = block_table.shape[0], heads_of(key_cache, steps)
    _, value_size = heads_of(value_cache, steps)
    _check_integers(seq_lens, "seq_lens", (batch,), query=query)
    check_rows(query, "query")
    tokens, heads, size = query.shape
    if heads % kv_heads or size != head_size:
        raise ValueError(
            f"query must have a multiple of {kv_heads} heads of size {head_size}, "
            f"not {heads} of size {size}"
        )
    if not 1 <= query_tokens * (heads // kv_heads) <= _MAX_QUERY_ROWS:
        raise ValueError(
            "query must have from 1 to 4096 tokens times heads for each KV head of a sequence"
        )
    if query_starts is not None:
        _check_integers(query_starts, "query_starts", (batch + 1,), query=query)
    elif tokens != batch * query_tokens:
        raise ValueError(f"query must have one entry for each of block_table's {batch} rows")
    _check_like(output, "output", (tokens, heads, value_size), query=query)
    require_no_overlap(output, "output")
    _require_aligned(query, "query", QUERY_PACK)
    _require_aligned(output, "output", QUERY_PACK)
    _check_softmax(query, softmax_scale, sliding_window, softcap, sinks)
    if recent is not None and recent_spans is not None:
        _check_ring(recent, recent_steps, key_cache, value_cache, steps)
        _check_integers(recent_spans, "recent_spans", (batch, 2), query=query)
    elif recent is not None or recent_spans is not None:
        raise ValueError("recent and recent_spans must be given together")


def check_write_recent(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    slots: Tensor,
    skip_slot: int,
    query_starts: Tensor,
    seq_lens: Tensor,
    query_tokens: int,
    leases: Tensor,
    recent: Tensor,
    contents: Tensor,
    recent_spans: Tensor,
    steps: Tensor | None = None,
    recent_steps: Tensor | None = None,
    has_feedback: Tensor | None = None,
) -> None:
    require_one_device({"key": key, "key_cache": key_cache, "slots": slots})
    _check_sequences(key_cache, value_cache, block_table, k_scale, v_scale, steps)
    _check_fresh(key, value, key_cache, value_cache, steps)
    _check_feedback(has_feedback, key)
    if slots.dtype != torch.int64 or slots.dim() != 1 or not slots.is_contiguous():
        raise ValueError("slots must be a contiguous vector of int64")
    if query_tokens < 1:
        raise ValueError(f"query_tokens must be at least 1, not {query_tokens}")
    batch = block_table.shape[0]
    _check_integers(seq_lens, "seq_lens", (batch,), key=key)
    _check_integers(query_starts, "query_starts", (batch + 1,), key=key)
    _check_integers(leases, "leases", (batch, 2), key=key)
    _check_ring(recent, recent_steps, key_cache, value_cache, steps)
    _check_integers(contents, "contents", (recent.shape[0], 3), key=key)
    _check_integers(recent_spans, "recent_spans", (batch, 2), key=key)


def check_gather(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    pieces: Tensor,
    starts: Tensor,
    key_out: Tensor,
    value_out: Tensor,
    steps: Tensor | None = None,
    has_feedback: Tensor | None = None,
) -> None:
    require_one_device({"key": key, "key_cache": key_cache})
    _check_sequences(key_cache, value_cache, block_table, k_scale, v_scale, steps)
    _check_fresh(key, value, key_cache, value_cache, steps)
    _check_feedback(has_feedback, key)
    count = max(starts.numel() - 1, 1)
    _check_integers(pieces, "pieces", (count, 4), key=key)
    _check_integers(starts, "starts", (count + 1,), key=key)
    check_rows(key_out, "key_out")
    for name, cache, output in (("key", key_cache, key_out), ("value", value_cache, value_out)):
        _check_like(output, f"{name}_out", (key_out.shape[0], *heads_of(cache, steps)), key=key)
        if not output.is_contiguous():
            raise ValueError(f"{name}_out must be contiguous")


def heads_of(cache: Tensor, steps: Tensor | None) -> tuple[int, int]:
    """Their number and size. A cache with steps is kvq4, which has two values in a byte."""
    return cache.shape[-2], cache.shape[-1] * (1 if steps is None else 2)


def has_aligned_rows(rows: Tensor, width: int) -> bool:
    """By its strides. Where it starts is known only to the kernels' own check."""
    outer = zip(rows.shape[:-1], rows.stride()[:-1], strict=True)
    return rows.stride(-1) == 1 and all(size <= 1 or stride % width == 0 for size, stride in outer)


def _require_aligned(rows: Tensor, name: str, width: int) -> None:
    if rows.numel() and not has_aligned_rows(rows, width):
        raise ValueError(
            f"{name} must have contiguous channels, "
            f"and each head must start at a multiple of {width} elements"
        )


def _check_heads(rows: Tensor, name: str) -> None:
    if 0 in rows.shape[1:] or rows.shape[-1] > MAX_HEAD_SIZE or rows.shape[-1] % PACK:
        raise ValueError(
            f"{name} must have heads whose size is a multiple of 8, up to 256, "
            f"not {list(rows.shape)}"
        )
    _require_aligned(rows, name, PACK)


def _check_sequences(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    steps: Tensor | None,
) -> None:
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    require_one_device({**caches, "block_table": block_table, **scales})
    for (name, cache), (scale_name, scale) in zip(caches.items(), scales.items(), strict=True):
        check_cache_dims(cache, name)
        if steps is None:
            _check_heads(cache, name)
        check_scale(scale, scale_name, cache.shape[-2])
    if steps is not None:
        kvq4_cache.check(key_cache, value_cache, steps)
    check_cache_pair(*caches.items())
    has_rows = block_table.dim() == 2 and (block_table.stride(1) == 1 or block_table.shape[1] <= 1)
    if block_table.dtype != torch.int32 or not has_rows:
        raise ValueError(
            "block_table must be int32 [batch, pages] with contiguous rows, "
            f"not {block_table.dtype} {list(block_table.shape)}"
        )


def _check_fresh(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Tensor | None
) -> None:
    for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
        check_rows(rows, name)
        _check_heads(rows, name)
        _check_like(rows, name, (key.shape[0], *heads_of(cache, steps)), key=key)


def _check_feedback(has_feedback: Tensor | None, key: Tensor) -> None:
    if has_feedback is not None:
        _check_integers(has_feedback, "has_feedback", (key.shape[1],), key=key)


def _check_softmax(
    query: Tensor,
    softmax_scale: float,
    sliding_window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    if not -math.inf < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be finite, not {softmax_scale}")
    if sliding_window is not None and sliding_window < 1:
        raise ValueError(f"sliding_window must be at least 1, not {sliding_window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    if sinks is not None:
        require_one_device({"query": query, "sinks": sinks})
        require_float(sinks.dtype, "sinks")
        if sinks.shape != query.shape[1:2] or not sinks.is_contiguous():
            raise ValueError(
                f"sinks must be a contiguous vector of {query.shape[1]} logits, "
                f"not {list(sinks.shape)}"
            )


def _check_integers(tensor: Tensor, name: str, shape: tuple[int, ...], **beside: Tensor) -> None:
    require_one_device({**beside, name: tensor})
    if tensor.dtype != torch.int32 or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous int32 {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)}"
        )


def _check_like(rows: Tensor, name: str, shape: tuple[int, ...], **model: Tensor) -> None:
    require_one_device({**model, name: rows})
    if rows.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(rows.shape)}")
    for model_name, tensor in model.items():
        if rows.dtype != tensor.dtype:
            raise ValueError(f"{name} must have the dtype of {model_name}")


def _check_ring(
    ring: Tensor,
    ring_steps: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    steps: Tensor | None,
) -> None:
    require_one_device({"key_cache": key_cache, "recent": ring})
    if (steps is None) != (ring_steps is None):
        raise ValueError("recent must come from RecentWindow for this cache's format")
    heads, width = key_cache.shape[-2], max(key_cache.shape[-1], value_cache.shape[-1])
    fits = ring.dim() == 6 and (ring.shape[1], *ring.shape[3:]) == (heads, 2, 2, width)
    if ring_steps is not None:
        require_one_device({"key_cache": key_cache, "recent_steps": ring_steps})
        layout = (ring_steps.dtype, ring_steps.shape, ring_steps.is_contiguous())
        fits &= layout == (STEP_DTYPE, (*ring.shape[:3], 2), True)
    if not (fits and ring.shape[2] > 0 and ring.dtype == torch.uint8 and ring.is_contiguous()):
        raise ValueError("recent must come from RecentWindow for these heads")
