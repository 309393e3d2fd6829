"""A kvq4 cache as the ops take it: K's codes, V's codes, and the steps of both."""

import torch
from torch import Tensor

from kvq_plugin.formats import kvq4
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.formats.rounding import narrow, quotient
from kvq_plugin.ops.checks import require_one_device

K, V = range(2)
MAX_HEAD_SIZE = 256
HEAD_SIZE_MULTIPLE = 8
_WORD_BYTES = 4


def empty(
    slots: tuple[int, ...], heads: int, head_size: int, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.empty(*slots, heads, 2, head_size // 2, dtype=KVQ4.dtype, device=device)
    steps = torch.empty(*slots, heads, 2, dtype=kvq4.STEP_DTYPE, device=device)
    return codes[..., K, :], codes[..., V, :], steps


def obstacle(head_size: int) -> str | None:
    if kvq4.MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE and not head_size % HEAD_SIZE_MULTIPLE:
        return None
    return f"kvq4 holds heads whose size is a multiple of 8, from 64 to 256, not {head_size}"


def check(key_cache: Tensor, value_cache: Tensor, steps: Tensor) -> None:
    """csrc/bindings/kvq4_cache.h makes the same checks."""
    require_one_device({"key_cache": key_cache, "value_cache": value_cache, "steps": steps})
    if key_cache.dtype != KVQ4.dtype or key_cache.dim() not in (3, 4):
        raise ValueError("with steps, key_cache must be uint8 [slots, heads, head_size / 2]")
    if cause := obstacle(2 * key_cache.shape[-1]):
        raise ValueError(cause)
    layouts = [(one.dtype, one.shape, _strides(one)) for one in (key_cache, value_cache)]
    if layouts[K] != layouts[V]:
        raise ValueError("value_cache must have the dtype, shape and strides of key_cache")
    if (steps.dtype, steps.shape) != (kvq4.STEP_DTYPE, (*key_cache.shape[:-1], 2)):
        raise ValueError("steps must be float16, with a pair for each slot and head of key_cache")
    if not steps.numel():
        raise ValueError("a kvq4 cache must have a slot")
    for name, rows in (("key_cache", key_cache), ("steps", steps)):
        *outer, inner = _strides(rows)
        if inner != 1 or any(stride * rows.itemsize % _WORD_BYTES for stride in outer):
            raise ValueError(f"each head of {name} must be whole, aligned words of 4 bytes")


def prepared(rows: Tensor, scale: Tensor, side: int) -> Tensor:
    """Rows as the cache holds them before rounding: over their scale, and V rotated."""
    x = quotient(rows, scale.reshape(-1, 1)).clamp(-KVQ4.max, KVQ4.max)
    return kvq4.rotate(x) if side == V else x


def restored(x: Tensor, scale: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """Undoes `prepared`."""
    return narrow((kvq4.rotate(x) if side == V else x) * scale.reshape(-1, 1), dtype)


def decoded(codes: Tensor, steps: Tensor, scale: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """`steps` has both sides'."""
    return restored(KVQ4.decode(codes, steps[..., side, None], torch.float32), scale, side, dtype)


def as_in_window(rows: Tensor, scale: Tensor, side: int) -> Tensor:
    """What the recent window keeps of them, in fp32."""
    fine = kvq4.decode_finely(*kvq4.encode_finely(prepared(rows, scale, side)))
    return restored(fine, scale, side, torch.float32)


def _strides(rows: Tensor) -> list[int]:
    return [
        stride if size > 1 else 0 for size, stride in zip(rows.shape, rows.stride(), strict=True)
    ]
