"""The statistics that `write_kv` keeps on the device, and their reference."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.rounding import finite_magnitude

# The buffer is int64, laid out as csrc/cache/kv_cache.h says. The kernel spreads its counts over
# stripes to keep its atomics apart; the reference uses the first. Only their sum means anything.
_TOKENS, _OUT_OF_RANGE, _TOTALS = range(3)
_CLIPPED, _NON_FINITE, _COUNTS = range(3)
_STRIPES = 16
_WORDS_PER_HEAD = 2 + _STRIPES * (2 * _COUNTS + 1)


@dataclass(frozen=True)
class HeadCounts:
    """What K or V has held. Each list has one entry per head."""

    amax: list[float]
    clipped: list[int]
    non_finite: list[int]


@dataclass(frozen=True)
class WriteCounts:
    """`tokens` and `out_of_range` hold for every head, since all heads share a token's slot.

    `query_clipped` has one entry per KV head, summed over that head's query heads. Only the shaping
    ops add to it.
    """

    tokens: int
    out_of_range: int
    key: HeadCounts
    value: HeadCounts
    query_clipped: list[int] = field(default_factory=list)


class WriteStats:
    """Counters that `write_kv(..., stats=...)` adds to, in the same launch as the write."""

    def __init__(self, heads: int, device: torch.device | str | None = None) -> None:
        if heads < 1:
            raise ValueError(f"heads must be at least 1, not {heads}")
        self.buffer = torch.zeros(buffer_size(heads), dtype=torch.int64, device=device)

    def reset(self) -> None:
        """Start again from zero, in place, so that captured graphs keep counting."""
        self.buffer.zero_()

    def read(self) -> WriteCounts:
        """Copy the counters to the host. This waits for the current stream."""
        return parse_counts(self.buffer.cpu())


def buffer_size(heads: int) -> int:
    return _TOTALS + heads * _WORDS_PER_HEAD


def parse_counts(buffer: Tensor) -> WriteCounts:
    amax_bits, stripes, query_stripes = _split(buffer)
    amax, counts = amax_bits.int().view(torch.float32), stripes.sum(0)
    key, value = (
        HeadCounts(amax[:, side].tolist(), *counts[:, side].t().tolist()) for side in range(2)
    )
    tokens, out_of_range = buffer[:_TOTALS].tolist()
    return WriteCounts(tokens, out_of_range, key, value, query_stripes.sum(0).tolist())


def check_buffer(buffer: Tensor, heads: int) -> None:
    fits = buffer.dim() == 1 and buffer.numel() == buffer_size(heads) and buffer.is_contiguous()
    if buffer.dtype != torch.int64 or not fits:
        raise ValueError(f"stats must come from WriteStats(heads={heads})")


def count_slots(buffer: Tensor, stored: Tensor, out_of_range: Tensor) -> None:
    buffer[_TOKENS] += stored.sum()
    buffer[_OUT_OF_RANGE] += out_of_range.sum()


def count_values(
    buffer: Tensor,
    side: int,
    rows: Tensor,
    scale: Tensor,
    stored: Tensor,
    cache_format: CacheFormat,
) -> None:
    """Add the stored tokens of `rows`, [tokens, heads, head_size], to K's or V's counters."""
    rows = torch.where(stored[:, None, None], rows, 0)
    magnitude = finite_magnitude(rows)
    amax_bits, stripes, _ = _split(buffer)
    # Magnitudes order as their bits do.
    amax_bits[:, side].clamp_(min=magnitude.amax(dim=(0, 2)).view(torch.int32))
    stripes[0, :, side, _CLIPPED] += (magnitude > scale.abs() * cache_format.max).sum(dim=(0, 2))
    stripes[0, :, side, _NON_FINITE] += (~rows.isfinite()).sum(dim=(0, 2))


def count_clipped_query(buffer: Tensor, is_clipped: Tensor) -> None:
    """Add the true entries of `is_clipped`, [tokens, query heads, head_size], to Q's counters."""
    *_, query_stripes = _split(buffer)
    query_stripes[0] += is_clipped.sum(dim=(0, 2)).view(query_stripes.shape[1], -1).sum(1)


def _split(buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Maxima, [heads, K or V]; counts, [stripes, heads, K or V, kind]; Q's, [stripes, heads]."""
    words = buffer[_TOTALS:]
    heads = len(words) // _WORDS_PER_HEAD
    counts_start, query_start = 2 * heads, len(words) - _STRIPES * heads
    return (
        words[:counts_start].view(heads, 2),
        words[counts_start:query_start].view(_STRIPES, heads, 2, _COUNTS),
        words[query_start:].view(_STRIPES, heads),
    )
