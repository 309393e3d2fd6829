"""What a cache's rounding does to attention among a few neighbouring tokens.

A fit predicts this, and a server measures it in the same way on its own traffic.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.ops.attention import prefill  # noqa: F401  It defines gather_context.
from kvq_plugin.ops.cache import kvq4 as kvq4_cache
from kvq_plugin.ops.cache.op import read_kv, write_kv
from kvq_plugin.shaping.op import write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables

TOKENS = 32


class CacheError(NamedTuple):
    """Both are root mean squares, weighted by the attention that each key gets."""

    key: float  # of the logits, in nats
    value: float  # of the output, relative to that output


class Storage(NamedTuple):
    """How a layer writes its cache."""

    dtype: torch.dtype  # kvq4's, or an FP8 one
    k_scale: Tensor
    v_scale: Tensor
    tables: ShapingTables | None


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
    """Through the ops that serve, into one page of its own."""
    dtype, k_scale, v_scale, tables = storage
    slots, block_table, pieces, starts = one_page(key.device)
    (_, heads, head_size), steps = key.shape, None
    if dtype == KVQ4.dtype:
        key_cache, value_cache, steps = kvq4_cache.empty((1, TOKENS), heads, head_size, key.device)
    else:
        key_cache, value_cache = (torch.empty_like(x, dtype=dtype) for x in (key, value))
    write = (key, value, key_cache, value_cache, slots, k_scale, v_scale)
    if tables:
        query = write_shaped_kv(
            query, *write, tables, query_dtype=query.dtype, round_query=False, steps=steps
        )
    else:
        write_kv(*write)
    if steps is None:
        return query, *read_kv(key_cache, value_cache, slots, k_scale, v_scale, key.dtype)
    found = torch.empty_like(key), torch.empty_like(value)
    torch.ops.kvq.gather_context.default(
        key, value, key_cache, value_cache, block_table, k_scale, v_scale, pieces, starts, *found,
        steps,
    )  # fmt: skip
    return query, *found


@functools.cache
def one_page(device: torch.device) -> list[Tensor]:
    """The slots, block table, pieces and starts of one sequence that fills one page."""
    tables = ([[0]], [[0, 0, TOKENS, 0]], [0, TOKENS])
    slots = torch.arange(TOKENS, device=device)
    return [slots, *(torch.tensor(one, dtype=torch.int32, device=device) for one in tables)]
