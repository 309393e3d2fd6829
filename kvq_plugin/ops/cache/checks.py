"""Argument checks of the KV cache ops."""

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.ops.cache.stats import check_buffer
from kvq_plugin.ops.checks import (
    require_float,
    require_float32,
    require_no_overlap,
    require_one_device,
)

_MAX_COUNT = 2**31 - 1

Named = tuple[str, Tensor]


def check_write(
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
    values_per_byte: int = 1,
) -> None:
    check_transfer(
        outputs=("key_cache", "value_cache"), values_per_byte=values_per_byte,
        key_cache=key_cache, value_cache=value_cache, key=key, value=value,
        slots=slots, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    if stats is not None:
        require_one_device({"key_cache": key_cache, "stats": stats})
        check_buffer(stats, heads=key.shape[1])


def check_downcast(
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
    if not 1 <= mult <= _MAX_COUNT:
        raise ValueError(f"mult must be from 1 to 2^31 - 1, not {mult}")
    if abs(offset) > _MAX_COUNT:
        raise ValueError(f"offset must be within 2^31 - 1 of 0, not {offset}")
    check_transfer(
        outputs=("k_out", "v_out"),
        k_out=k_out, v_out=v_out, k=k, v=v, loc=loc, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip


def check_read(
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    check_transfer(
        outputs=("key", "value"),
        key_cache=key_cache, value_cache=value_cache, key=key, value=value,
        slots=slots, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip


def check_cache_dims(cache: Tensor, name: str) -> None:
    if cache.dim() not in (3, 4):
        raise ValueError(
            f"{name} must be [slots, heads, head_size] or [blocks, block_size, heads, head_size], "
            f"not {list(cache.shape)}"
        )


def check_transfer(
    *, outputs: tuple[str, str], values_per_byte: int = 1, **tensors: Tensor
) -> None:
    """Takes both caches, both sets of rows, the slots and both scales, by the op's own names."""
    require_one_device(tensors)
    k_cache, v_cache, k_rows, v_rows, (slots_name, slots), k_scale, v_scale = tensors.items()
    if slots.dim() != 1 or slots.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{slots_name} must be a vector of int32 or int64, "
            f"not {slots.dtype} {list(slots.shape)}"
        )
    _check_side(k_rows, k_cache, k_scale, slots.shape[0], values_per_byte)
    _check_side(v_rows, v_cache, v_scale, slots.shape[0], values_per_byte)

    (k_name, k), (v_name, v) = k_rows, v_rows
    if v.dtype != k.dtype:
        raise ValueError(f"{v_name} must have the dtype of {k_name}")
    check_cache_pair(k_cache, v_cache)
    for name in outputs:
        require_no_overlap(tensors[name], name)


def check_cache_pair(k_cache: Named, v_cache: Named) -> None:
    (k_name, k), (v_name, v) = k_cache, v_cache
    if format_of(k.dtype, k_name) != format_of(v.dtype, v_name):
        raise ValueError(f"{v_name} must have the FP8 format of {k_name}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{v_name} must have the slots and heads of {k_name}: "
            f"{list(v.shape)} against {list(k.shape)}"
        )


def _check_side(
    named_rows: Named, named_cache: Named, named_scale: Named, tokens: int, values_per_byte: int
) -> None:
    (name, rows), (cache_name, cache), (scale_name, scale) = named_rows, named_cache, named_scale
    check_rows(rows, name)
    available, heads, head_size = rows.shape
    if available < tokens:
        raise ValueError(f"{name} has {available} tokens for {tokens} slots")
    size, is_uneven = head_size // values_per_byte, head_size % values_per_byte
    if cache.dim() not in (3, 4) or cache.shape[-2:] != (heads, size) or is_uneven:
        raise ValueError(
            f"{cache_name} must be [slots, {heads}, {size}] or "
            f"[blocks, block_size, {heads}, {size}], not {list(cache.shape)}"
        )
    check_scale(scale, scale_name, heads)


def check_rows(rows: Tensor, name: str) -> None:
    require_float(rows.dtype, name)
    if rows.dim() != 3 or rows.shape[1] == 0 or rows.shape[2] == 0:
        raise ValueError(f"{name} must be [tokens, heads, head_size], not {list(rows.shape)}")


def check_scale(scale: Tensor, name: str, heads: int) -> None:
    require_float32(scale, name)
    if scale.numel() != 1 and not (scale.numel() == heads and heads in scale.shape):
        raise ValueError(
            f"{name} must have 1 element or one for each of {heads} heads, "
            f"not shape {list(scale.shape)}"
        )
