"""Which channels of K must stay rounded when they are read beside an FP8 cache.

A channel with a large offset hardly varies beside its size, so FP8 rounds it alike in every token.
Softmax ignores an error that all logits share. If recent keys were read without it, it would shift
them against the cached ones, by far more than reading them unrounded gains. So in such a channel
they are read as the cache holds them. csrc/cache/offset_channels.cuh is the kernels' version.

A head that is rounded with feedback is exempt. Its channels' errors cancel each other, so one that
was kept alone would add far more than all of them do.
"""

import torch
from torch import Tensor

NEIGHBOURS = 16  # With 8, channels that vary enough are often mistaken.


def keep_offsets_rounded(
    keys: Tensor, cached: Tensor, codes: Tensor, has_feedback: Tensor | None
) -> Tensor:
    """`keys`, with the values of `cached` in each channel whose neighbours span at most two codes.

    All are [tokens, heads, head_size], and end at the same token. `codes` starts `NEIGHBOURS - 1`
    tokens before the others, or at the sequence's first. A token's neighbours end with it, or are
    the sequence's first tokens. `has_feedback` is [heads].
    """
    tokens = len(codes)
    own = torch.arange(tokens - len(keys), tokens, device=keys.device)
    last = own.clamp_min(min(NEIGHBOURS, tokens) - 1)
    low = high = codes[last]
    for back in range(1, NEIGHBOURS):
        neighbour = codes[(last - back).clamp_min(0)]
        low, high = low.minimum(neighbour), high.maximum(neighbour)
    is_kept = high - low <= 1
    if has_feedback is not None:
        is_kept &= has_feedback[:, None] == 0
    return cached.where(is_kept, keys)
