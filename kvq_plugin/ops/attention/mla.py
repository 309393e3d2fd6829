"""Decode attention over a DeepSeek-style latent cache, whose rows serve as both K and V."""

import torch
from torch import Tensor

from kvq_plugin.ops.attention.checks import MAX_ROPE_SIZE, PACK, has_aligned_rows
from kvq_plugin.ops.attention.decode import Sequences, decode, query_rows
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.checks import check_scale
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.checks import require_one_device, typed_as

LATENT_SIZES = (256, 512)


def decode_mla(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: Tensor,
    *,
    softmax_scale: float,
    latent_size: int = 512,
    fp8_dtype: torch.dtype | None = None,
) -> Tensor:
    """Causal attention with a whole row as K and its latent as V. Q is not rounded to FP8.

    `query` is the absorbed one, [batch, heads, width] or [batch, tokens, heads, width]. `cache` and
    `scale` are as in `write_mla`, and `block_table` and `seq_lens` as in `decode_attention`. The
    output's last size is `latent_size`.
    """
    rows = query_rows(query)
    _check_cache(cache, rows.shape[-1], latent_size)
    require_one_device({"query": query, "cache": cache, "scale": scale})
    check_scale(scale, "scale", heads=1)
    paged = PagedCache.of_latent(typed_as(cache, fp8_dtype, "cache"), latent_size, scale)
    output = query.new_empty((*query.shape[:-1], latent_size))
    tokens = query.shape[1] if query.dim() == 4 else 1
    sequences = Sequences(block_table.contiguous(), seq_lens.contiguous(), None, tokens)
    softmax = Softmax(softmax_scale, None, None, None)
    decode(rows, output.flatten(0, -3), paged, sequences, softmax)
    return output


def _check_cache(cache: Tensor, width: int, latent_size: int) -> None:
    if latent_size not in LATENT_SIZES:
        raise ValueError(f"latent_size must be 256 or 512, not {latent_size}")
    if cache.dim() not in (2, 3) or cache.shape[-1] != width or 0 in cache.shape[1:]:
        raise ValueError(
            f"cache must be [slots, {width}] or [blocks, block_size, {width}], as wide as query, "
            f"not {list(cache.shape)}"
        )
    if not 0 <= width - latent_size <= MAX_ROPE_SIZE or width % PACK:
        raise ValueError(
            f"a row of {width} must be a latent of {latent_size} and a rotary part of 0 to 64, "
            "in a multiple of 8"
        )
    if not has_aligned_rows(cache, PACK):
        raise ValueError("cache must have contiguous rows that start at multiples of 8 bytes")
