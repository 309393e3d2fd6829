"""The write of a DeepSeek-style latent cache, whose rows hold a latent and then a rotary part."""

import torch
from torch import Tensor

from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.ops.cache.stats import WriteStats


def write_mla(
    latent: Tensor,
    rope: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: Tensor,
    *,
    skip_slot: int | None = None,
    stats: WriteStats | None = None,
    fp8_dtype: torch.dtype | None = None,
) -> None:
    """Store `cache[slots[t]] = fp8(concat(latent[t], rope[t]) / scale)`, in one launch.

    `latent` and `rope` are [tokens, width]; `cache` is [slots, width] or [blocks, block_size,
    width]. `stats` has one head, and counts the latent as its key and the rotary part as its value.
    """
    if latent.dim() != 2 or rope.dim() != 2:
        raise ValueError(
            "latent and rope must be [tokens, width], "
            f"not {list(latent.shape)} and {list(rope.shape)}"
        )
    widths = [latent.shape[1], rope.shape[1]]
    if cache.dim() not in (2, 3) or cache.shape[-1] != sum(widths):
        raise ValueError(
            f"cache must be [slots, {sum(widths)}] or [blocks, block_size, {sum(widths)}], "
            f"not {list(cache.shape)}"
        )
    # The two parts are the K and V of a packed cache with one head.
    latent_cache, rope_cache = cache.unsqueeze(-2).split(widths, dim=-1)
    write_kv(
        latent[:, None], rope[:, None], latent_cache, rope_cache, slots, scale, scale,
        skip_slot=skip_slot, stats=stats, fp8_dtype=fp8_dtype,
    )  # fmt: skip
