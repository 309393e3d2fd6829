"""What the shaping ops compute. The kernel differs only in the order in which it adds."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.formats import kvq4
from kvq_plugin.formats.cache_format import K, V
from kvq_plugin.formats.fp8 import SHAPED_FORMAT
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.ops.cache import reference as kv_reference
from kvq_plugin.ops.cache.stats import count_clipped_query, count_values
from kvq_plugin.ops.cache.view import PagedCache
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
    cache: PagedCache,
    slots: Tensor,
    skip_slot: int,
    stats: Tensor | None,
    key_copy: Tensor | None,
    query_copy: Tensor | None = None,
) -> None:
    tokens = len(slots)
    if query_copy is not None:
        _shape_query(query[:tokens], query_copy[:tokens], False, tables)
    _copy_key(key[:tokens], key_copy, tables, cache.scale(K))
    write = _write_kvq4 if cache.format == KVQ4 else _write_fp8
    write(tables, key[:tokens], value[:tokens], cache, slots, skip_slot, stats)
    query = _shape_query(query[:tokens], query_out[:tokens], round_query, tables)
    if stats is not None:
        # A padding token's Q may hold anything, and its output is never used.
        stored = kv_reference.is_stored(slots, cache.key, skip_slot)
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


def _write_fp8(
    tables: ShapingTables,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    slots: Tensor,
    skip_slot: int,
    stats: Tensor | None,
) -> None:
    key = _adjusted(key, tables, KEY, cache.scale(K), feeds_back=True) * cache.scale(K)
    scales = (cache.k_scale, cache.v_scale)
    kv_reference.write_kv(key, value, cache.key, cache.value, slots, *scales, skip_slot, stats)


def _write_kvq4(
    tables: ShapingTables,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    slots: Tensor,
    skip_slot: int,
    stats: Tensor | None,
) -> None:
    assert cache.vector_scales is not None
    k_scale, v_scale = cache.scale(K), cache.scale(V)
    keys = _mixed(key, tables, KEY, k_scale)
    key_scales = kvq4.vector_scale_of(keys, largest=KVQ4.max / kvq4.TOP_LEVEL)
    keys = _fed_back(kvq4.in_levels(keys, key_scales), tables, KEY, kvq4.rounding_error)
    keys, key_scales = _as_half(keys).transpose(0, 1), key_scales.transpose(0, 1)
    values = KVQ4.normalize(value, v_scale, V)
    value_scales = kvq4.vector_scale_of(values)
    pairs = torch.cat([key_scales, value_scales], dim=-1)
    encoded = (kvq4.pack(keys), KVQ4.encode(values, value_scales), pairs)
    parts = (cache.key, cache.value, cache.vector_scales)
    stored = kv_reference.write_encoded(encoded, parts, slots, skip_slot, stats)
    if stats is not None and len(slots):
        count_values(stats, K, keys * (key_scales * k_scale), k_scale, stored, KVQ4)
        count_values(stats, V, value, v_scale, stored, KVQ4)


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
    x = _mixed(rows, tables, side, scale)
    if feeds_back:
        x = _fed_back(x, tables, side, _rounding_error)
    by_token = x.unflatten(1, (len(rows), rows.shape[1] // len(x))).transpose(0, 1)
    return _as_half(by_token.flatten(1, 2))


def _mixed(rows: Tensor, tables: ShapingTables, side: int, scale: Tensor) -> Tensor:
    """[KV heads, tokens * group, head_size]."""
    head_size, (heads, width) = rows.shape[-1], tables.offset.shape
    x = pad(rows.float(), (0, width - head_size)).unflatten(1, (heads, -1))
    x = x.transpose(0, 1).flatten(1, 2)
    if side == KEY:
        x = x - tables.offset[:, None]
    x = _as_half(x * (tables.gain[:, side] * scale.reciprocal())[:, None])
    mixing, _ = tables.matrices(side)
    return _product(x, mixing)[..., :head_size]


def _fed_back(
    x: Tensor, tables: ShapingTables, side: int, error_of: Callable[[Tensor], Tensor]
) -> Tensor:
    head_size, (_, feedback) = x.shape[-1], tables.matrices(side)
    for end in range(PANEL, head_size, PANEL):
        error = error_of(_as_half(x[..., end - PANEL : end]))
        x[..., end:] += _product(error, feedback[:, end:head_size, end - PANEL : end])
    return x


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """In fp32, a sum would round by its order, which a matmul chooses by the batch."""
    return (x.double() @ matrix.double().mT).float()


def _as_half(x: Tensor) -> Tensor:
    return x.clamp(-_HALF_MAX, _HALF_MAX).half().float()


def _rounding_error(x: Tensor) -> Tensor:
    """Clipping does not count: no other channel could make up for it."""
    x = x.clamp(-SHAPED_FORMAT.max, SHAPED_FORMAT.max)
    return x - x.to(SHAPED_FORMAT.dtype).float()
