"""Shaping Q and K and rounding them with feedback, with or without the cache write."""

from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import SHAPED_FORMAT
from kvq_plugin.ops.attention.checks import PACK, has_aligned_rows
from kvq_plugin.ops.cache import checks as kv_checks
from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.ops.cache.reference import NO_SKIP
from kvq_plugin.ops.cache.stats import WriteStats, check_buffer
from kvq_plugin.ops.cache.view import SCHEMA, PagedCache
from kvq_plugin.ops.checks import require_no_overlap, require_one_device, require_same_shape
from kvq_plugin.ops.registry import define_op
from kvq_plugin.shaping import reference
from kvq_plugin.shaping.tables import ShapingTables

_MAX_ROWS = 2**30
_SHARED_ARGUMENTS = (
    "Tensor query, Tensor(a!) query_out, bool round_query, "
    "Tensor offset, Tensor gain, Tensor mixing, Tensor feedback, Tensor key"
)


def shape_and_write(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    slots: Tensor,
    tables: ShapingTables | None,
    *,
    round_query: bool = False,
    stats: WriteStats | None = None,
    skip_slot: int = NO_SKIP,
) -> tuple[Tensor, Tensor]:
    """One launch, with or without a shaping. Returns Q and unrounded K, as attention takes them."""
    if tables is None:
        write_kv(
            key, value, cache.key, cache.value, slots, cache.k_scale, cache.v_scale,
            skip_slot=skip_slot, stats=stats,
        )  # fmt: skip
        return query, key
    unrounded = key.new_empty(key.shape)
    query = write_shaped_kv(
        query, key, value, cache, slots, tables, query_dtype=query.dtype, round_query=round_query,
        stats=stats, key_copy=unrounded, skip_slot=skip_slot,
    )  # fmt: skip
    return query, unrounded


def write_shaped_kv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    slots: Tensor,
    tables: ShapingTables,
    *,
    query_dtype: torch.dtype = SHAPED_FORMAT.dtype,
    round_query: bool = True,
    stats: WriteStats | None = None,
    key_copy: Tensor | None = None,
    query_copy: Tensor | None = None,
    skip_slot: int = NO_SKIP,
) -> Tensor:
    """`write_kv` of shaped K, in the same launch as the shaped Q that it returns.

    Q has scale 1. Its rows past the last slot are not written. The statistics are of shaped values,
    and count Q's clipped values for the tokens that are stored. `key_copy` is filled with shaped K
    that is not rounded, and `query_copy` likewise. Q is rounded only beside an FP8 cache.
    """
    query_out = query.new_empty(query.shape, dtype=query_dtype)
    torch.ops.kvq.write_shaped_kv.default(
        query, query_out, round_query, *tables,
        key, value, *cache.arguments(), slots,
        skip_slot, None if stats is None else stats.buffer, key_copy, query_copy,
    )  # fmt: skip
    return query_out


def shape_qk(
    query: Tensor,
    key: Tensor,
    k_scale: Tensor,
    tables: ShapingTables,
    *,
    round_query: bool = True,
    stats: WriteStats | None = None,
    key_copy: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Shaped Q and K in their own dtype, already on the values that E4M3 will keep of them.

    `stats` counts Q's clipped values only. The write that follows counts the tokens, K and V.
    """
    query_out, key_out = query.new_empty(query.shape), key.new_empty(key.shape)
    buffer = None if stats is None else stats.buffer
    torch.ops.kvq.shape_qk.default(
        query, query_out, round_query, *tables, key, key_out, k_scale, buffer, key_copy
    )
    return query_out, key_out


def _check_write(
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
    cache.check()
    if cache.format.range_dtype != SHAPED_FORMAT.dtype:
        raise ValueError("key_cache must be float8_e4m3fn to hold shaped keys")
    kv_checks.check_write(
        key, value, cache.key, cache.value, slots, cache.k_scale, cache.v_scale, skip_slot, stats,
        values_per_byte=cache.format.values_per_byte,
    )  # fmt: skip
    if cache.vector_scales is not None:
        require_no_overlap(cache.vector_scales, "steps")
        is_packed = all(has_aligned_rows(x, PACK) for x in (query, key, value))
        if round_query or key.dtype not in cache.format.input_dtypes or not is_packed:
            raise ValueError(
                f"{cache.format.name} takes 16-bit Q, K and V whose heads are contiguous and start "
                "at multiples of 8 elements, and does not round Q"
            )
    if query_copy is not None and (key_copy is None or not round_query):
        raise ValueError("query_copy needs key_copy and round_query")
    _check_copy(key, "key", key_copy)
    _check_query(query, query_out, round_query, tables, key, tokens=slots.shape[0])
    _check_copy(query, "query", query_copy)


def _check_shape(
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
    require_one_device({"key": key, "k_scale": k_scale})
    kv_checks.check_rows(key, "key")
    if key_out.dtype != key.dtype:
        raise ValueError("key_out must have the dtype of key")
    kv_checks.check_scale(k_scale, "k_scale", heads=key.shape[1])
    if stats is not None:
        require_one_device({"key": key, "stats": stats})
        check_buffer(stats, heads=key.shape[1])
    _check_output(key_out, "key_out", key, "key")
    _check_copy(key, "key", key_copy)
    _check_query(query, query_out, round_query, tables, key, tokens=key.shape[0])


def _check_query(
    query: Tensor, output: Tensor, rounds: bool, tables: ShapingTables, key: Tensor, tokens: int
) -> None:
    require_one_device({"key": key, "query": query, **tables._asdict()})
    _, heads, head_size = key.shape
    fits = query.dim() == 3 and query.shape[0] >= tokens and query.shape[2] == head_size
    if not fits or query.shape[1] == 0 or query.shape[1] % heads:
        raise ValueError(
            f"query must be [{tokens} or more, a multiple of {heads}, {head_size}], "
            f"not {list(query.shape)}"
        )
    if query.dtype != key.dtype:
        raise ValueError("query must have the dtype of key")
    if tokens * (query.shape[1] // heads) > _MAX_ROWS:
        raise ValueError("query must have at most 2^30 rows for each head of key")
    if output.dtype != query.dtype and not (rounds and output.dtype == SHAPED_FORMAT.dtype):
        raise ValueError(
            "query_out must have the dtype of query, or float8_e4m3fn if it is rounded"
        )
    _check_output(output, "query_out", query, "query")
    tables.check(heads, head_size)


def _check_copy(rows: Tensor, name: str, copy: Tensor | None) -> None:
    if copy is not None:
        if copy.dtype != rows.dtype:
            raise ValueError(f"{name}_copy must have the dtype of {name}")
        _check_output(copy, f"{name}_copy", rows, name)


def _check_output(output: Tensor, name: str, rows: Tensor, rows_name: str) -> None:
    tensors = {rows_name: rows, name: output}
    require_one_device(tensors)
    require_same_shape(tensors)
    require_no_overlap(output, name)


def _unpack_tables(*args: Any) -> tuple[Any, ...]:
    return *args[:3], ShapingTables(*args[3:7]), *args[7:]


def _unpack_write(*args: Any) -> tuple[Any, ...]:
    return _unpack_tables(*args[:9], PagedCache.from_arguments(*args[9:15]), *args[15:])


define_op(
    f"write_shaped_kv({_SHARED_ARGUMENTS}, Tensor value, "
    f"{SCHEMA.format(k='(b!)', v='(c!)', s='(d!)')}, Tensor slots, int skip_slot, "
    "Tensor(e!)? stats, Tensor(f!)? key_copy, Tensor(g!)? query_copy=None) -> ()",
    check=_check_write,
    reference=reference.write_shaped_kv,
    unpack=_unpack_write,
)
define_op(
    f"shape_qk({_SHARED_ARGUMENTS}, Tensor(b!) key_out, Tensor k_scale, "
    "Tensor(c!)? stats=None, Tensor(d!)? key_copy=None) -> ()",
    check=_check_shape,
    reference=reference.shape_qk,
    unpack=_unpack_tables,
)
