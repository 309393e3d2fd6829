"""What attention sees of a sequence that went through a cache, by way of the ops that serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat, K, V
from kvq_plugin.ops.attention.offset_channels import keep_offsets_rounded
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.op import shape_and_write
from kvq_plugin.shaping.tables import ShapingTables


class Storage(NamedTuple):
    """How a layer writes its cache."""

    format: CacheFormat
    k_scale: Tensor
    v_scale: Tensor
    tables: ShapingTables | None
    latent: LatentShaping | None = None

    def with_rotary_shaped(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if self.latent is None:
            return query, key
        return self.latent.shape_query(query.clone()), self.latent.shape_key(key.clone())

    def empty_cache(self, slots: tuple[int, ...], key: Tensor, value: Tensor) -> PagedCache:
        return PagedCache.empty(self.format, slots, key, value, self.k_scale, self.v_scale)


class RoundTrip(NamedTuple):
    """Each is [tokens, heads, head_size] in fp32. Q and K are shaped, if the layer is."""

    query: Tensor
    key: Tensor
    value: Tensor
    recent_key: Tensor  # of the new tokens, as the recent window holds it
    recent_value: Tensor


def round_trip(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    storage: Storage,
    *,
    round_query: bool = False,
    stats: WriteStats | None = None,
    into: tuple[PagedCache, Tensor] | None = None,
) -> RoundTrip:
    """`into` is a cache and the whole sequence's slots, of which these tokens take the last."""
    dtype = key.dtype
    if dtype not in storage.format.input_dtypes:
        # fp16 is the nearer to an fp32 model, where its range is enough.
        limit = torch.finfo(torch.float16).max / 64
        fits_half = all(x.abs().max() < limit for x in (query, key, value))
        dtype = torch.float16 if fits_half else torch.bfloat16
    query, key, value = (x.to(dtype).contiguous() for x in (query, key, value))
    cache, slots = into or (
        storage.empty_cache((len(key),), key, value),
        torch.arange(len(key), device=key.device),
    )
    query, key = shape_and_write(
        query, key, value, cache, slots[-len(key) :], storage.tables,
        round_query=round_query, stats=stats,
    )  # fmt: skip
    has_feedback = storage.tables.has_feedback() if storage.tables else None
    recent_key = cache.format.as_recent(key, cache.scale(K), K)
    return RoundTrip(
        query.float(),
        cache.read(K, slots),
        cache.read(V, slots),
        keep_offsets_rounded(recent_key, cache, slots, has_feedback),
        cache.format.as_recent(value, cache.scale(V), V),
    )
