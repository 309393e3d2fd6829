"""What a cache's rounding does to attention among a few neighbouring tokens.

A fit predicts this, and a server measures it in the same way on its own traffic.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import Fp8Format
from kvq_plugin.ops.attention import prefill  # noqa: F401  It defines gather_context.
from kvq_plugin.ops.cache.op import read_kv
from kvq_plugin.shaping.op import shape_and_write
from kvq_plugin.shaping.round_trip import Storage

TOKENS = 32


class CacheError(NamedTuple):
    """Both are root mean squares, weighted by the attention that each key gets."""

    key: float  # of the logits, in nats
    value: float  # of the output, relative to that output


def squared_error(
    query: Tensor, key: Tensor, value: Tensor, storage: Storage, softmax_scale: float
) -> Tensor:
    """A CacheError's squares, as means over the query heads. It never waits for the device.

    Each input is [TOKENS, heads, head_size].
    """
    given = [x.contiguous() for x in (query, key, value)]
    # fp64, because keys can have an offset that dwarfs their error, and an engine may allow TF32.
    q, k, v = (
        torch.stack(pair).double().transpose(1, 2)
        for pair in zip(given, _stored(given[0], given[1], given[2], storage), strict=True)
    )
    # [given or stored, KV heads, query heads in a group, queries, keys]
    logits = q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT * softmax_scale
    weights, shifts = logits[0].softmax(-1), logits[1] - logits[0]
    shifts = shifts - (weights * shifts).sum(-1, keepdim=True)  # Softmax ignores a common shift.
    exact, found = weights @ v[:, :, None]
    size, error = torch.stack([exact, found - exact]).square().sum((-2, -1))
    key_error = (weights * shifts.square()).sum(-1).mean()
    return torch.stack([key_error, (error / size.clamp_min(1e-30)).mean()])


def _stored(
    query: Tensor, key: Tensor, value: Tensor, storage: Storage
) -> tuple[Tensor, Tensor, Tensor]:
    """Through one page of its own, in two launches."""
    slots, *sequence = one_page(key.device)
    cache = storage.empty_cache((1, TOKENS), key, value)
    query, key = storage.with_rotary_shaped(query, key)
    query, _ = shape_and_write(query, key, value, cache, slots, storage.tables)
    if isinstance(cache.format, Fp8Format):  # This op takes heads of any size.
        return query, *read_kv(
            cache.key, cache.value, slots, cache.k_scale, cache.v_scale, key.dtype
        )
    found = torch.empty_like(key), torch.empty_like(value)
    torch.ops.kvq.gather_context.default(key, value, *cache.arguments(), *sequence, *found, None)
    return query, *found


@functools.cache
def one_page(device: torch.device) -> list[Tensor]:
    """The slots, block table, pieces and starts of one sequence that fills one page."""
    tables = ([[0]], [[0, 0, TOKENS, 0]], [0, TOKENS])
    slots = torch.arange(TOKENS, device=device)
    return [slots, *(torch.tensor(one, dtype=torch.int32, device=device) for one in tables)]
