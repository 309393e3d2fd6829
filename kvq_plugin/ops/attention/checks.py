"""Argument checks of the attention ops. csrc/bindings/attention.cpp makes the same ones."""

import math

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, K, V
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.checks import check_cache_pair, check_rows, check_scale
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.checks import require_float, require_no_overlap, require_one_device

MAX_HEAD_SIZE, MAX_ROPE_SIZE = 512, 64
MAX_TREE_TOKENS = 32
PACK = 8  # channels that the kernels move at once
QUERY_PACK = 4
_MAX_QUERY_ROWS = 4096


def check_decode(
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None,
    query_tokens: int,
    softmax: Softmax,
    recent: Tensor | None,
    recent_scales: Tensor | None,
    recent_spans: Tensor | None,
    ancestors: Tensor | None,
    older_lse: Tensor | None,
) -> None:
    require_one_device({"query": query, "key_cache": cache.key})
    _check_sequences(cache, block_table)
    batch, (kv_heads, head_size) = block_table.shape[0], cache.head_shape(K)
    _, value_size = cache.head_shape(V)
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
    check_like(output, "output", (tokens, heads, value_size), query=query)
    require_no_overlap(output, "output")
    require_aligned(query, "query", QUERY_PACK)
    require_aligned(output, "output", QUERY_PACK)
    _check_softmax(query, softmax)
    if ancestors is not None:
        most = min(softmax.sliding_window or MAX_TREE_TOKENS, MAX_TREE_TOKENS)
        if query_tokens > most or softmax.local_chunk:
            raise ValueError(
                "a tree must have at most 32 tokens, fit in the sliding window, "
                "and have no local chunks"
            )
        _check_integers(ancestors, "ancestors", (tokens,), query=query)
    if older_lse is not None:
        require_one_device({"query": query, "older_lse": older_lse})
        layout = (older_lse.dtype, older_lse.shape, tokens <= 1 or older_lse.stride(-1) == 1)
        if layout != (torch.float32, (heads, tokens), True):
            raise ValueError(f"older_lse must be float32 [{heads}, {tokens}] with contiguous rows")
        if not softmax.sliding_window or softmax.local_chunk or ancestors is not None:
            raise ValueError("older_lse needs a sliding window, and no other mask")
    if recent is not None and recent_spans is not None:
        _check_ring(recent, recent_scales, cache)
        _check_integers(recent_spans, "recent_spans", (batch, 2), query=query)
    elif recent is not None or recent_spans is not None:
        raise ValueError("recent and recent_spans must be given together")


def check_write_recent(
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    recent: Tensor,
    contents: Tensor,
    recent_scales: Tensor | None,
    recent_spans: Tensor,
    leases: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    query_tokens: int,
    slots: Tensor,
    skip_slot: int,
    has_feedback: Tensor | None,
    older_lens: Tensor | None = None,
) -> None:
    require_one_device({"key": key, "key_cache": cache.key, "slots": slots})
    _check_sequences(cache, block_table)
    _check_fresh(key, value, cache, has_feedback)
    if slots.dtype != torch.int64 or slots.dim() != 1 or not slots.is_contiguous():
        raise ValueError("slots must be a contiguous vector of int64")
    if query_tokens < 1:
        raise ValueError(f"query_tokens must be at least 1, not {query_tokens}")
    batch = block_table.shape[0]
    _check_integers(seq_lens, "seq_lens", (batch,), key=key)
    _check_integers(query_starts, "query_starts", (batch + 1,), key=key)
    _check_integers(leases, "leases", (batch, 2), key=key)
    _check_ring(recent, recent_scales, cache)
    _check_integers(contents, "contents", (recent.shape[0], 3), key=key)
    _check_integers(recent_spans, "recent_spans", (batch, 2), key=key)
    if older_lens is not None:
        _check_integers(older_lens, "older_lens", (batch,), key=key)


def check_gather(
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    block_table: Tensor,
    pieces: Tensor,
    starts: Tensor,
    key_out: Tensor,
    value_out: Tensor,
    has_feedback: Tensor | None,
) -> None:
    require_one_device({"key": key, "key_cache": cache.key})
    _check_sequences(cache, block_table)
    _check_fresh(key, value, cache, has_feedback)
    count = max(starts.numel() - 1, 1)
    _check_integers(pieces, "pieces", (count, 4), key=key)
    _check_integers(starts, "starts", (count + 1,), key=key)
    check_rows(key_out, "key_out")
    for side, (name, output) in enumerate((("key_out", key_out), ("value_out", value_out))):
        check_like(output, name, (key_out.shape[0], *cache.head_shape(side)), key=key)
        if not output.is_contiguous():
            raise ValueError(f"{name} must be contiguous")


def has_aligned_rows(rows: Tensor, width: int) -> bool:
    """By its strides. Where it starts is known only to the kernels' own check."""
    outer = zip(rows.shape[:-1], rows.stride()[:-1], strict=True)
    return rows.stride(-1) == 1 and all(size <= 1 or stride % width == 0 for size, stride in outer)


def require_aligned(rows: Tensor, name: str, width: int) -> None:
    if rows.numel() and not has_aligned_rows(rows, width):
        raise ValueError(
            f"{name} must have contiguous channels, "
            f"and each head must start at a multiple of {width} elements"
        )


def _check_heads(rows: Tensor, name: str, cache: PagedCache) -> None:
    largest = MAX_HEAD_SIZE + cache.is_latent * MAX_ROPE_SIZE
    if 0 in rows.shape[1:] or rows.shape[-1] > largest or rows.shape[-1] % PACK:
        raise ValueError(
            f"{name} must have heads whose size is a multiple of 8, up to 512, "
            f"not {list(rows.shape)}"
        )
    require_aligned(rows, name, PACK)


def _check_sequences(cache: PagedCache, block_table: Tensor) -> None:
    caches = {"key_cache": cache.key, "value_cache": cache.value}
    scales = {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    require_one_device({**caches, "block_table": block_table, **scales})
    cache.check()
    for (name, codes), (scale_name, scale) in zip(caches.items(), scales.items(), strict=True):
        if cache.format.values_per_byte == 1:
            _check_heads(codes, name, cache)
        check_scale(scale, scale_name, codes.shape[-2])
    check_cache_pair(*caches.items())
    has_rows = block_table.dim() == 2 and (block_table.stride(1) == 1 or block_table.shape[1] <= 1)
    if block_table.dtype != torch.int32 or not has_rows:
        raise ValueError(
            "block_table must be int32 [batch, pages] with contiguous rows, "
            f"not {block_table.dtype} {list(block_table.shape)}"
        )


def _check_fresh(
    key: Tensor, value: Tensor, cache: PagedCache, has_feedback: Tensor | None
) -> None:
    for side, (name, rows) in enumerate((("key", key), ("value", value))):
        check_rows(rows, name)
        _check_heads(rows, name, cache)
        check_like(rows, name, (key.shape[0], *cache.head_shape(side)), key=key)
    if has_feedback is not None:
        _check_integers(has_feedback, "has_feedback", (key.shape[1],), key=key)


def _check_softmax(query: Tensor, softmax: Softmax) -> None:
    softmax_scale, sliding_window, softcap, sinks, local_chunk = softmax
    if not -math.inf < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale must be finite, not {softmax_scale}")
    if sliding_window is not None and sliding_window < 1:
        raise ValueError(f"sliding_window must be at least 1, not {sliding_window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}")
    if local_chunk is not None and local_chunk < 1:
        raise ValueError(f"local_chunk must be at least 1, not {local_chunk}")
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


def check_like(rows: Tensor, name: str, shape: tuple[int, ...], **model: Tensor) -> None:
    require_one_device({**model, name: rows})
    if rows.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(rows.shape)}")
    for model_name, tensor in model.items():
        if rows.dtype != tensor.dtype:
            raise ValueError(f"{name} must have the dtype of {model_name}")


def _check_ring(ring: Tensor, scales: Tensor | None, cache: PagedCache) -> None:
    require_one_device({"key_cache": cache.key, "recent": ring})
    if (scales is not None) != cache.format.has_vector_scales:
        raise ValueError("recent must come from RecentWindow for this cache's format")
    heads, width = cache.key.shape[-2], max(cache.key.shape[-1], cache.value.shape[-1])
    entry = (2, 2 - cache.is_latent, width)
    fits = ring.dim() == 6 and (ring.shape[1], *ring.shape[3:]) == (heads, *entry)
    if scales is not None:
        require_one_device({"key_cache": cache.key, "recent_scales": scales})
        layout = (scales.dtype, scales.shape, scales.is_contiguous())
        fits &= layout == (VECTOR_SCALE_DTYPE, (*ring.shape[:3], 2), True)
    if not (fits and ring.shape[2] > 0 and ring.dtype == torch.uint8 and ring.is_contiguous()):
        raise ValueError("recent must come from RecentWindow for these heads")
