"""FlashInfer's append by page table, quantising as it goes."""

import torch
from torch import Tensor

from kvq_plugin.ops.cache import reference as kv_reference
from kvq_plugin.ops.cache.checks import check_transfer
from kvq_plugin.ops.checks import require_one_device, typed_as
from kvq_plugin.ops.registry import define_op

_PAST_ANY_CACHE = torch.iinfo(torch.int64).max


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
    *,
    k_scale: Tensor,
    v_scale: Tensor,
    fp8_dtype: torch.dtype | None = None,
) -> None:
    """`flashinfer.append_paged_kv_cache` for unquantised K and V and an FP8 cache, in one launch.

    As there, `kv_last_page_len` plays no part. A negative batch index or position is padding.
    """
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', not {kv_layout!r}")
    if isinstance(paged_kv_cache, Tensor):
        if paged_kv_cache.dim() < 2 or paged_kv_cache.shape[1] != 2:
            raise ValueError(
                f"paged_kv_cache must be [pages, 2, ...], not {list(paged_kv_cache.shape)}"
            )
        paged_kv_cache = (paged_kv_cache[:, 0], paged_kv_cache[:, 1])
    key_cache, value_cache = (
        typed_as(_as_nhd(cache, kv_layout), fp8_dtype, "paged_kv_cache") for cache in paged_kv_cache
    )
    table = (batch_indices, positions, kv_indices, kv_indptr)
    torch.ops.kvq.append_paged_kv.default(
        append_key, append_value, key_cache, value_cache, *map(_as_int32, table), k_scale, v_scale
    )


def _as_nhd(cache: Tensor, layout: str) -> Tensor:
    if cache.dim() == 3:  # pages of one token
        return cache[:, None]
    return cache.transpose(1, 2) if layout == "HND" and cache.dim() == 4 else cache


def _as_int32(column: Tensor) -> Tensor:
    """FlashInfer converts int64 too. Clamping keeps a huge index from wrapping into range."""
    return column.clamp(-1, 2**31 - 1).int() if column.dtype == torch.int64 else column.contiguous()


def _check(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    check_transfer(
        outputs=("key_cache", "value_cache"),
        key_cache=key_cache, value_cache=value_cache, key=key, value=value,
        batch_indices=batch_indices, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    if key_cache.dim() != 4 or key_cache.shape[1] == 0:
        raise ValueError("key_cache must have pages")
    table = {
        "batch_indices": batch_indices,
        "positions": positions,
        "kv_indices": kv_indices,
        "kv_indptr": kv_indptr,
    }
    require_one_device({"key_cache": key_cache, **table})
    for name, column in table.items():
        if column.dtype != torch.int32 or column.dim() != 1 or not column.is_contiguous():
            raise ValueError(f"{name} must be a contiguous vector of int32")
    if positions.shape != batch_indices.shape:
        raise ValueError("positions must be as long as batch_indices")
    if kv_indptr.numel() == 0:
        raise ValueError("kv_indptr must not be empty")


def _reference(*arguments: Tensor) -> None:
    key, value, key_cache, value_cache, *table, k_scale, v_scale = arguments
    slots = _look_up(key_cache.shape[1], *(column.long() for column in table))
    kv_reference.write_kv(
        key, value, key_cache, value_cache, slots, k_scale, v_scale, kv_reference.NO_SKIP, None
    )


def _look_up(
    page_size: int, sequences: Tensor, positions: Tensor, pages: Tensor, starts: Tensor
) -> Tensor:
    is_padding = (sequences < 0) | (positions < 0)
    # One more entry in each gives the tokens that miss the table something to read.
    sequences = sequences.clamp(0, len(starts) - 1)
    ends = torch.cat([starts[1:], starts.new_zeros(1)]).clamp(max=len(pages))
    index = starts[sequences] + positions // page_size
    is_listed = (index >= 0) & (index < ends[sequences])
    if sequences.is_cpu and (missed := ~is_listed & ~is_padding).any():
        raise IndexError(f"the page table has no page for token {int(missed.nonzero()[0])}")
    page = torch.cat([pages, pages.new_zeros(1)])[index.clamp(0, len(pages))]
    slots = torch.where(is_listed, page * page_size + positions % page_size, _PAST_ANY_CACHE)
    return slots.masked_fill(is_padding, -1)


define_op(
    "append_paged_kv(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor batch_indices, Tensor positions, Tensor kv_indices, Tensor kv_indptr, "
    "Tensor k_scale, Tensor v_scale) -> ()",
    check=_check,
    reference=_reference,
)
