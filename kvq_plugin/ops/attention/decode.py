"""Attention of a few query tokens a sequence, over a paged, quantised cache."""

import torch
from torch import Tensor

from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.cache.checks import check_cache_dims
from kvq_plugin.ops.checks import typed_as
from kvq_plugin.ops.registry import define_op

define_op(
    "decode_attention(Tensor query, Tensor(a!) output, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor seq_lens, Tensor k_scale, Tensor v_scale, int query_tokens, "
    "float softmax_scale, int? sliding_window, float? softcap, Tensor? sinks, "
    "Tensor? query_starts, Tensor? recent, Tensor? recent_spans, Tensor? steps=None, "
    "Tensor? recent_steps=None) -> ()",
    check=checks.check_decode,
    reference=reference.decode_attention,
)


def decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    softmax_scale: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    fp8_dtype: torch.dtype | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last tokens to its cached ones. Q is not rounded to FP8.

    `query` is [batch, heads, head_size], or [batch, tokens, heads, head_size] for speculation.
    Caches and scales are as in `write_kv`. `block_table`, [batch, pages], and `seq_lens`, [batch],
    are int32; the lengths count the query tokens, whose K and V must be in the cache.
    `sliding_window` is how many keys a query sees, its own included. `sinks` has a logit a head.
    With `steps`, the caches hold kvq4's codes.
    """
    if query.dim() not in (3, 4) or 0 in query.shape[1:]:
        raise ValueError(
            "query must be [batch, heads, head_size] or [batch, tokens, heads, head_size], "
            f"not {list(query.shape)}"
        )
    check_cache_dims(value_cache, "value_cache")
    rows = query.flatten(0, -3)
    # The kernel loads several channels at once, and Q is small.
    is_shifted = not torch.compiler.is_compiling() and rows.storage_offset() % checks.QUERY_PACK
    if is_shifted or not checks.has_aligned_rows(rows, checks.QUERY_PACK):
        rows = rows.clone(memory_format=torch.contiguous_format)
    output = query.new_empty((*query.shape[:-1], checks.heads_of(value_cache, steps)[1]))
    torch.ops.kvq.decode_attention.default(
        rows,
        output.flatten(0, -3),
        typed_as(key_cache, fp8_dtype, "key_cache"),
        typed_as(value_cache, fp8_dtype, "value_cache"),
        block_table.contiguous(),
        seq_lens.contiguous(),
        k_scale,
        v_scale,
        query.shape[1] if query.dim() == 4 else 1,
        query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        sliding_window,
        softcap,
        None if sinks is None else sinks.contiguous(),
        None,
        None,
        None,
        steps,
    )
    return output
