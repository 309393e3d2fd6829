"""Which channels of K must stay rounded when they are read beside an FP8 cache.

A channel with a large offset hardly varies beside its size, so FP8 rounds it alike in every token.
Softmax ignores an error that all logits share. If recent keys were read without it, it would shift
them against the cached ones, by far more than reading them unrounded gains. So in such a channel
they are read as the cache holds them. csrc/cache/offset_channels.cuh is the kernels' version.

A head that is rounded with feedback is exempt. Its channels' errors cancel each other, so one that
was kept alone would add far more than all of them do. So is a format with even levels, whose
profile has removed the offsets.
"""

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import K
from kvq_plugin.ops.cache.view import PagedCache

NEIGHBOURS = 16  # With 8, channels that vary enough are often mistaken.


def keep_offsets_rounded(
    keys: Tensor, cache: PagedCache, slots: Tensor, has_feedback: Tensor | None
) -> Tensor:
    """`keys`, with the cached values in each channel whose neighbours span at most two codes.

    `keys` is [tokens, heads, head_size]. `slots` ends at the same token, and starts at least
    `NEIGHBOURS - 1` tokens earlier, or at the sequence's first. A token's neighbours end with it,
    or are the sequence's first tokens. `has_feedback` is [heads].
    """
    if cache.format.is_uniform:
        return keys
    codes, tokens = cache.codes_at(K, slots), len(slots)
    own = torch.arange(tokens - len(keys), tokens, device=keys.device)
    last = own.clamp_min(min(NEIGHBOURS, tokens) - 1)
    low = high = codes[last]
    for back in range(1, NEIGHBOURS):
        neighbour = codes[(last - back).clamp_min(0)]
        low, high = low.minimum(neighbour), high.maximum(neighbour)
    is_kept = high - low <= 1
    if has_feedback is not None:
        is_kept &= has_feedback[:, None] == 0
    return cache.read(K, slots[own], keys.dtype).where(is_kept, keys)
