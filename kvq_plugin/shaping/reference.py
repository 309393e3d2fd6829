"""What the shaping ops compute. The kernel differs only in the order in which it adds."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.formats.fp8 import SHAPED_FORMAT
from kvq_plugin.ops.cache import reference as kv_reference
from kvq_plugin.ops.cache.stats import count_clipped_query
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.shaping.transform import KEY, PANEL, QUERY

_HALF_MAX = torch.finfo(torch.float16).max


def write_shaped_kv(
    query: Tensor,
    query_out: Tensor,
    round_query: bool,
    tables: ShapingTables,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    skip_slot: int,
    stats: Tensor | None,
    key_copy: Tensor | None = None,
) -> None:
    tokens, scale = len(slots), k_scale.reshape(-1, 1)
    _copy_key(key[:tokens], key_copy, tables, scale)
    key = _adjusted(key[:tokens], tables, KEY, scale, feeds_back=True)
    kv_reference.write_kv(
        key * scale, value, key_cache, value_cache, slots, k_scale, v_scale, skip_slot, stats
    )
    query = _shape_query(query[:tokens], query_out[:tokens], round_query, tables)
    if stats is not None:
        # A padding token's Q may hold anything, and its output is never used.
        stored = kv_reference.is_stored(slots, key_cache, skip_slot)
        count_clipped_query(stats, _is_clipped(query, round_query) & stored[:, None, None])


def shape_qk(
    query: Tensor,
    query_out: Tensor,
    round_query: bool,
    tables: ShapingTables,
    key: Tensor,
    key_out: Tensor,
    k_scale: Tensor,
    stats: Tensor | None = None,
    key_copy: Tensor | None = None,
) -> None:
    scale = k_scale.reshape(-1, 1)
    _copy_key(key, key_copy, tables, scale)
    adjusted = _adjusted(key, tables, KEY, scale, feeds_back=True)
    # What is out of range stays so, for the write that follows to count.
    key_out.copy_((adjusted - _rounding_error(adjusted)) * scale)
    query = _shape_query(query[: len(key)], query_out[: len(key)], round_query, tables)
    if stats is not None:
        count_clipped_query(stats, _is_clipped(query, round_query))


def _copy_key(key: Tensor, copy: Tensor | None, tables: ShapingTables, scale: Tensor) -> None:
    if copy is not None:
        copy[: len(key)] = _adjusted(key, tables, KEY, scale, feeds_back=False) * scale


def _shape_query(query: Tensor, output: Tensor, rounds: bool, tables: ShapingTables) -> Tensor:
    """Fill `output`, and return shaped Q as it was before the last rounding."""
    one = query.new_ones(1, 1, dtype=torch.float32)
    adjusted = _adjusted(query, tables, QUERY, one, feeds_back=rounds)
    output.copy_(
        SHAPED_FORMAT.encode(adjusted, one).view(SHAPED_FORMAT.dtype) if rounds else adjusted
    )
    return adjusted


def _is_clipped(query: Tensor, rounds: bool) -> Tensor:
    """Unrounded Q still passes through fp16, which saturates."""
    return query.abs() > SHAPED_FORMAT.max if rounds else query.abs() == _HALF_MAX


def _adjusted(
    rows: Tensor, tables: ShapingTables, side: int, scale: Tensor, *, feeds_back: bool
) -> Tensor:
    """Shaped rows over their scale, each channel carrying its share of the earlier ones' errors."""
    (tokens, row_heads, head_size), (heads, width) = rows.shape, tables.offset.shape
    group = row_heads // heads
    # [heads, tokens * group, width]
    x = pad(rows.float(), (0, width - head_size)).unflatten(1, (heads, group))
    x = x.transpose(0, 1).flatten(1, 2)
    if side == KEY:
        x = x - tables.offset[:, None]
    x = _as_half(x * (tables.gain[:, side] * scale.reciprocal())[:, None])
    # fp16 factors are exact in TF32 too, so torch's matmul precision does not matter.
    mixing, feedback = tables.matrices(side)
    x = x @ mixing.mT
    for end in range(PANEL, head_size, PANEL) if feeds_back else ():
        error = _rounding_error(_as_half(x[..., end - PANEL : end]))
        x[..., end:] += error @ feedback[:, end:, end - PANEL : end].mT
    x = x[..., :head_size].unflatten(1, (tokens, group))
    return _as_half(x.transpose(0, 1).flatten(1, 2))


def _as_half(x: Tensor) -> Tensor:
    return x.clamp(-_HALF_MAX, _HALF_MAX).half().float()


def _rounding_error(x: Tensor) -> Tensor:
    """Clipping does not count: no other channel could make up for it."""
    x = x.clamp(-SHAPED_FORMAT.max, SHAPED_FORMAT.max)
    return x - x.to(SHAPED_FORMAT.dtype).float()
