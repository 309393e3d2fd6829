"""Attention of a few query tokens a sequence, over a paged, quantised cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import V
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.formats.registry import BY_ID
from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.ops.cache.checks import check_cache_dims
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.checks import typed_as
from kvq_plugin.ops.registry import define_op


class Sequences(NamedTuple):
    """Those that one launch decodes."""

    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None  # Without it, each has exactly `query_tokens`.
    query_tokens: int  # the most that one has
    # Where the drafts form a tree: for each token, bit i says that it sees its sequence's i-th.
    ancestors: Tensor | None = None


def _unpack(
    query: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    query_tokens: int,
    *rest: Any,
) -> tuple[Any, ...]:
    """The public arguments come first in the schema. They name an FP8 format by its dtype."""
    private = (*rest[4:], *[None] * 8)  # Trailing defaults are left out.
    query_starts, recent, spans, vector_scales, recent_scales, format_id = private[:6]
    local_chunk, ancestors, older_lse, _, is_latent = private[6:11]
    softmax = Softmax(*rest[:4])._replace(local_chunk=local_chunk)
    format = format_of(key_cache.dtype, "key_cache") if format_id is None else BY_ID[format_id]
    cache = PagedCache(
        format, key_cache, value_cache, k_scale, v_scale, vector_scales, bool(is_latent)
    )
    sequences = (block_table, seq_lens, query_starts, query_tokens)
    return (
        query,
        output,
        cache,
        *sequences,
        softmax,
        recent,
        recent_scales,
        spans,
        ancestors,
        older_lse,
    )


define_op(
    "decode_attention(Tensor query, Tensor(a!) output, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor seq_lens, Tensor k_scale, Tensor v_scale, int query_tokens, "
    "float softmax_scale, int? sliding_window, float? softcap, Tensor? sinks, "
    "Tensor? query_starts, Tensor? recent, Tensor? recent_spans, Tensor? vector_scales=None, "
    "Tensor? recent_scales=None, int? format_id=None, int? local_chunk=None, "
    "Tensor? ancestors=None, Tensor? older_lse=None, bool is_chained=False, "
    "bool is_latent=False) -> ()",
    check=checks.check_decode,
    reference=reference.decode_attention,
    unpack=_unpack,
)


def decode(
    query: Tensor,
    output: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
    window: RecentWindow | None = None,
    spans: Tensor | None = None,
    older_lse: Tensor | None = None,
    *,
    is_chained: bool = False,
) -> None:
    """Fills `output`, [tokens, heads, head_size]. `spans` comes from the op `write_recent`.

    With `older_lse`, [heads, tokens], `output` already holds the attention to the keys before the
    sliding window, and the result is the attention to both. If it `is_chained`, the last launch was
    a chained `write_recent`, and this one starts before that ends.
    """
    ring, recent_scales = (window.ring, window.vector_scales) if window else (None, None)
    block_table, seq_lens, query_starts, query_tokens, ancestors = sequences
    torch.ops.kvq.decode_attention.default(
        query, output, cache.key, cache.value, block_table, seq_lens, cache.k_scale, cache.v_scale,
        query_tokens, *softmax[:4], query_starts, ring, spans, cache.vector_scales, recent_scales,
        cache.format.id, softmax.local_chunk, ancestors, older_lse, is_chained, cache.is_latent,
    )  # fmt: skip


def query_rows(query: Tensor) -> Tensor:
    """A public op's query as [tokens, heads, head_size]."""
    if query.dim() not in (3, 4) or 0 in query.shape[1:]:
        raise ValueError(
            "query must be [batch, heads, head_size] or [batch, tokens, heads, head_size], "
            f"not {list(query.shape)}"
        )
    rows = query.flatten(0, -3)
    # The kernel loads several channels at once, and Q is small.
    is_shifted = not torch.compiler.is_compiling() and rows.storage_offset() % checks.QUERY_PACK
    if is_shifted or not checks.has_aligned_rows(rows, checks.QUERY_PACK):
        return rows.clone(memory_format=torch.contiguous_format)
    return rows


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
    With `steps`, the caches hold kvq4's codes, and those are their vector scales.
    """
    rows = query_rows(query)
    check_cache_dims(value_cache, "value_cache")
    key_cache = typed_as(key_cache, fp8_dtype, "key_cache")
    value_cache = typed_as(value_cache, fp8_dtype, "value_cache")
    format = format_of(key_cache.dtype, "key_cache") if steps is None else KVQ4
    cache = PagedCache(format, key_cache, value_cache, k_scale, v_scale, steps)
    output = query.new_empty((*query.shape[:-1], cache.head_shape(V)[1]))
    scale = query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    tokens = query.shape[1] if query.dim() == 4 else 1
    sequences = Sequences(block_table.contiguous(), seq_lens.contiguous(), None, tokens)
    softmax = Softmax(scale, sliding_window, softcap, None if sinks is None else sinks.contiguous())
    decode(rows, output.flatten(0, -3), cache, sequences, softmax)
    return output
