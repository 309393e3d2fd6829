"""What the KV cache ops compute.

No shape here depends on a value, so on a GPU without kernels these neither wait for the device nor
break graph capture.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.ops.cache.stats import count_slots, count_values

NO_SKIP = -1


@dataclass(frozen=True)
class _Placement:
    slots: Tensor  # 0 where the token is not stored
    stored: Tensor
    out_of_range: Tensor


def write_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    skip_slot: int,
    stats: Tensor | None,
    *,
    mult: int = 1,
    offset: int = 0,
) -> None:
    fp8, caches = format_of(key_cache.dtype), (key_cache, value_cache)
    sides = [
        (x[: len(slots)], scale.reshape(-1, 1)) for x, scale in ((key, k_scale), (value, v_scale))
    ]
    encoded, codes = (
        [fp8.encode(*side) for side in sides],
        [one.view(torch.uint8) for one in caches],
    )
    stored = write_encoded(encoded, codes, slots, skip_slot, stats, mult, offset)
    if stats is not None and len(slots) and key_cache.numel():
        for side, (rows, scale) in enumerate(sides):
            count_values(stats, side, rows, scale, stored, fp8)


def downcast_fp8(
    k: Tensor,
    v: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    loc: Tensor,
    mult: int,
    offset: int,
) -> None:
    write_kv(k, v, k_out, v_out, loc, k_scale, v_scale, NO_SKIP, None, mult=mult, offset=offset)


def read_kv(
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    placement = _place(slots, key_cache, NO_SKIP, mult=1, offset=0)
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if cache.numel() == 0:
            rows[: len(slots)] = 0
            continue
        codes = cache.view(torch.uint8)[_index(cache, placement.slots)]
        values = format_of(cache.dtype).decode(codes, scale.reshape(-1, 1), rows.dtype)
        rows[: len(slots)] = torch.where(placement.stored[:, None, None], values, 0)


def write_encoded(
    encoded: Sequence[Tensor],
    caches: Sequence[Tensor],
    slots: Tensor,
    skip_slot: int,
    stats: Tensor | None,
    mult: int = 1,
    offset: int = 0,
) -> Tensor:
    """Scatters each tensor's rows into its cache, and returns which tokens were stored."""
    placement = _place(slots, caches[0], skip_slot, mult, offset)
    if stats is not None:
        count_slots(stats, placement.stored, placement.out_of_range)
    if len(slots) and caches[0].numel():
        for rows, cache in zip(encoded, caches, strict=True):
            _scatter(rows, cache, placement)
    return placement.stored


def is_stored(slots: Tensor, cache: Tensor, skip_slot: int) -> Tensor:
    """For each token, whether `write_kv` stores it."""
    return _place(slots, cache, skip_slot, mult=1, offset=0).stored


def _place(entries: Tensor, cache: Tensor, skipped: int, mult: int, offset: int) -> _Placement:
    capacity = cache.shape[:-2].numel()
    entries = entries.long()
    wanted = (entries >= 0) & (entries != skipped)
    # Bounds on the entries, not on their slots: a huge entry's product could wrap into range.
    fits = (entries >= -(offset // mult)) & (entries <= (capacity - 1 - offset) // mult)
    stored, out_of_range = wanted & fits, wanted & ~fits
    if entries.is_cpu and out_of_range.any():
        slot = int(entries[out_of_range][0]) * mult + offset
        raise IndexError(f"slot {slot} is outside the cache, which has {capacity} slots")
    return _Placement(torch.where(stored, entries * mult + offset, 0), stored, out_of_range)


def _index(cache: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    return (slots,) if cache.dim() == 3 else (slots // cache.shape[1], slots % cache.shape[1])


def _scatter(codes: Tensor, cache: Tensor, placement: _Placement) -> None:
    # A token that is not stored repeats the write of one that is.
    stored = placement.stored
    token = torch.where(
        stored, torch.arange(len(stored), device=cache.device), stored.byte().argmax()
    )
    index = _index(cache, placement.slots[token])
    # If none is stored, each rewrites slot 0 with what it already holds.
    cache[index] = torch.where(stored.any(), codes[token], cache[(0,) * len(index)])
