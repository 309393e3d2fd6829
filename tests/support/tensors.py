"""Inputs and comparisons that the op tests share."""

import ml_dtypes
import numpy as np
import torch

from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.registry import BY_NAME
from kvq_plugin.ops.cache.view import PagedCache

E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
GPU_FORMATS = [E4M3, E5M2]
KVQ4 = "kvq4"  # where the helpers take an FP8 dtype
ORACLE_TYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    FNUZ: ml_dtypes.float8_e4m3fnuz,
}
GUARD_BYTE, GUARD_BYTES = 0xA5, 64


def paged(caches, scales, steps=None):
    format = format_of(caches[0].dtype) if steps is None else BY_NAME[KVQ4]
    return PagedCache(format, *caches, *scales, steps)


def every_value(dtype):
    """All 65,536 values of a 16-bit type; for fp32, as many random bit patterns."""
    if dtype == torch.float32:
        return torch.randint(-(2**31), 2**31, (65536,), dtype=torch.int32).view(dtype)
    return torch.arange(65536).to(torch.int16).view(dtype)


def many_scales():
    """Everyday scales, the edges of the kernels' fast division, and scales that make no sense."""
    everyday = torch.exp2(torch.rand(100) * 40 - 25)
    edges = torch.tensor([2.0**power for power in (-126, -81, -80, -9, 0, 1, 80, 81, 127)])
    near_edges = (edges.view(torch.int32)[:, None] + torch.arange(-2, 3).int()).view(torch.float32)
    unusual = [0.02, 0.1, 1 / 3, 3.0, 1e-42, 0.0, -0.0, -0.5, float("inf"), float("nan")]
    return torch.cat([everyday, near_edges.flatten(), torch.tensor(unusual)])


def oracle_codes(x, scale, fp8):
    """The rounding rule by numpy and ml_dtypes, which share no code with torch."""
    oracle_type = ORACLE_TYPES[fp8]
    largest = float(ml_dtypes.finfo(oracle_type).max)
    with np.errstate(all="ignore"):
        scaled = x.float().cpu().numpy() / scale.cpu().numpy()
        codes = np.clip(scaled, -largest, largest).astype(oracle_type).view(np.uint8)
    nan_code = np.uint8(0x80 if fp8 == FNUZ else 0x7F)
    return torch.from_numpy(np.where(np.isnan(scaled), nan_code, codes))


def as_bytes(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same_bytes(actual, expected):
    assert actual.shape == expected.shape
    torch.testing.assert_close(as_bytes(actual), as_bytes(expected), rtol=0, atol=0)


def spiky(shape, dtype):
    """Normal values with outliers, zeros, infinities and NaN among them."""
    special = torch.tensor(
        [0.0, -0.0, 3e4, -900.0, 1e-7, float("inf"), -float("inf"), float("nan")]
    )
    picked = special[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.03, picked, torch.randn(shape) * 3).to(dtype)


def guarded(shape, dtype, *, order=None, padding=None, step=1, offset=0):
    """A view with the given memory order, gaps and misalignment, inside a field of guard bytes."""
    order = order or range(len(shape))
    strides, stride = [0] * len(shape), step
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(shape[dim], 1) + (padding[dim] if padding else 0)
    size = (stride + offset) * dtype.itemsize + 2 * GUARD_BYTES
    memory = torch.full((size,), GUARD_BYTE, dtype=torch.uint8).view(dtype)
    return memory.as_strided(shape, strides, offset + GUARD_BYTES // dtype.itemsize)


def memory_of(view):
    """Every byte of a view's allocation, guards included."""
    return torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())


def clone_to(view, device):
    """A copy of the view's whole allocation, seen through the same strides."""
    memory = memory_of(view).to(device, copy=True).view(view.dtype)
    return memory.as_strided(view.shape, view.stride(), view.storage_offset())
