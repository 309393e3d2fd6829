"""What attention sees of a sequence that went through a kvq4 cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.ops.cache import kvq4 as kvq4_cache
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.shaping.op import write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables


class RoundTrip(NamedTuple):
    """Each is [tokens, heads, head_size] in fp32. Q and K are shaped."""

    query: Tensor
    key: Tensor
    value: Tensor
    recent_key: Tensor  # as the recent window holds it
    recent_value: Tensor


def round_trip(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scales: tuple[Tensor, Tensor],
    tables: ShapingTables,
    stats: WriteStats | None = None,
) -> RoundTrip:
    # The write takes 16 bits. fp16 is the nearer to an fp32 model, where its range is enough.
    fits_half = all(
        x.abs().max() < torch.finfo(torch.float16).max / 64 for x in (query, key, value)
    )
    dtype = key.dtype if key.itemsize == 2 else torch.float16 if fits_half else torch.bfloat16
    query, key, value = (x.to(dtype).contiguous() for x in (query, key, value))
    tokens, heads, head_size = key.shape
    *caches, steps = kvq4_cache.empty((tokens,), heads, head_size, key.device)
    slots, shaped_key = torch.arange(tokens, device=key.device), torch.empty_like(key)
    query = write_shaped_kv(
        query, key, value, caches[0], caches[1], slots, *scales, tables,
        query_dtype=dtype, round_query=False, stats=stats, key_copy=shaped_key, steps=steps,
    )  # fmt: skip
    cached, recent = [], []
    for side, (codes, rows, scale) in enumerate(
        zip(caches, (shaped_key, value), scales, strict=True)
    ):
        cached.append(kvq4_cache.decoded(codes, steps, scale, side, torch.float32))
        recent.append(kvq4_cache.as_in_window(rows, scale, side))
    return RoundTrip(query.float(), *cached, *recent)
