"""Writing K and V into an FP8 cache by slot, and reading them back."""

import torch
from torch import Tensor

from kvq_plugin.ops.cache import checks as kv_checks
from kvq_plugin.ops.cache import reference as kv_reference
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.checks import require_float, typed_as
from kvq_plugin.ops.registry import define_op

define_op(
    "write_kv(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slots, Tensor k_scale, Tensor v_scale, int skip_slot, Tensor(c!)? stats) -> ()",
    check=kv_checks.check_write,
    reference=kv_reference.write_kv,
)
define_op(
    "downcast_fp8(Tensor k, Tensor v, Tensor(a!) k_out, Tensor(b!) v_out, "
    "Tensor k_scale, Tensor v_scale, Tensor loc, int mult, int offset) -> ()",
    check=kv_checks.check_downcast,
    reference=kv_reference.downcast_fp8,
)
define_op(
    "read_kv(Tensor key_cache, Tensor value_cache, Tensor slots, Tensor k_scale, Tensor v_scale, "
    "Tensor(a!) key, Tensor(b!) value) -> ()",
    check=kv_checks.check_read,
    reference=kv_reference.read_kv,
)


def write_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    skip_slot: int | None = None,
    stats: WriteStats | None = None,
    fp8_dtype: torch.dtype | None = None,
) -> None:
    """Store `cache[slots[t]] = fp8(x[t] / scale)` for K and V, in one launch.

    `key` and `value` are [tokens, heads, head_size]. A cache is [slots, heads, head_size] or
    [blocks, block_size, heads, head_size]. A scale is fp32, with one element or one per head.
    Negative slots and `skip_slot` are padding. A uint8 cache holds E4M3 unless `fp8_dtype` says
    otherwise.
    """
    if stats is not None and not isinstance(stats, WriteStats):
        raise TypeError(f"stats must be a WriteStats, not {type(stats).__name__}")
    torch.ops.kvq.write_kv.default(
        key,
        value,
        typed_as(key_cache, fp8_dtype, "key_cache"),
        typed_as(value_cache, fp8_dtype, "value_cache"),
        slots,
        k_scale,
        v_scale,
        kv_reference.NO_SKIP if skip_slot is None else skip_slot,
        None if stats is None else stats.buffer,
    )


def downcast_fp8(
    k: Tensor,
    v: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    loc: Tensor,
    mult: int = 1,
    offset: int = 0,
) -> None:
    """`write_kv` in SGLang's spelling: token t goes to slot `loc[t] * mult + offset`."""
    torch.ops.kvq.downcast_fp8.default(k, v, k_out, v_out, k_scale, v_scale, loc, mult, offset)


def read_kv(
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    dtype: torch.dtype,
    *,
    fp8_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Gather `cache[slots] * scale` as K and V, [tokens, heads, head_size]. Padding reads as 0."""
    require_float(dtype, "dtype")
    kv_checks.check_cache_dims(key_cache, "key_cache")
    kv_checks.check_cache_dims(value_cache, "value_cache")
    key = key_cache.new_empty((slots.numel(), *key_cache.shape[-2:]), dtype=dtype)
    value = key_cache.new_empty((slots.numel(), *value_cache.shape[-2:]), dtype=dtype)
    torch.ops.kvq.read_kv.default(
        typed_as(key_cache, fp8_dtype, "key_cache"),
        typed_as(value_cache, fp8_dtype, "value_cache"),
        slots,
        k_scale,
        v_scale,
        key,
        value,
    )
    return key, value
