"""How FP8AdamW stores a moment in a byte. Each function takes one group of values a row.

csrc/kernels/adamw/moments.cuh computes the same bytes. Stored state depends on the decoders, so
a change to one needs a new state version.
"""

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.formats.rounding import finite_magnitude

GROUP_SIZE = 128

# The second moment's codes index a grid for each group. A grid is an int32: the fp32 bits of its
# top point, with log2 of its spacing in the low five. The spacing is in fp32 ulps, so a grid is a
# float format with 23 - shift mantissa bits.
SHIFT_MASK = 0x1F
MIN_SHIFT, MAX_SHIFT = 5, 20
TOP_CODE = 255

# 2^32 over the plastic number, and over the golden ratio.
_INDEX_STRIDE, _STEP_STRIDE = 0xC13FA9A9, 0x9E3779B9


def group_count(elements: int) -> int:
    return (elements + GROUP_SIZE - 1) // GROUP_SIZE


def dither(index: Tensor, step: int) -> Tensor:
    """32 bits of low-discrepancy noise for each element, uniform across elements and steps."""
    signed_stride = _INDEX_STRIDE - 2**32  # keeps the product within int64
    return ((index % 2**32) * signed_stride + step * _STEP_STRIDE % 2**32) % 2**32


def e4m3_scale(x: Tensor) -> Tensor:
    amax = finite_magnitude(x).amax(dim=1, keepdim=True)
    return (amax + 1e-20) / torch.full_like(amax, E4M3.max)


def decode_e4m3(codes: Tensor, scale: Tensor) -> Tensor:
    return E4M3.decode(codes, scale, torch.float32)


def encode_nearest(x: Tensor) -> tuple[Tensor, Tensor]:
    """COAT's rounding: E4M3 codes by the usual rule, and their scale."""
    scale = e4m3_scale(x)
    return E4M3.encode(x, scale), scale


def encode_dithered(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Stochastically rounded E4M3 codes, which are unbiased, and their scale."""
    scale = e4m3_scale(x)
    # An E4M3 value / 256 is an fp16 value whose last seven bits are 0, subnormals included.
    bits = (x * (scale * 256).reciprocal()).half().view(torch.int16).long()
    codes = ((bits & 0x7FFF) + (noise >> 25)) >> 7 | (bits >> 8) & 0x80
    return codes.masked_fill(x.isnan(), E4M3.nan_code).to(torch.uint8), scale


def are_grids(grids: Tensor) -> bool:
    """Whether each is one that `encode_on_grid` can return, or the 0 of a new state."""
    shift = grids & SHIFT_MASK
    top = (grids - shift).view(torch.float32)
    is_grid = (shift >= MIN_SHIFT) & (shift <= MAX_SHIFT) & (grids > 0) & ~top.isnan()
    return bool((is_grid | (grids == 0)).all())


def decode_on_grid(codes: Tensor, grid: Tensor) -> Tensor:
    shift = grid & SHIFT_MASK
    bits = grid - shift - ((TOP_CODE - codes.int()) << shift)
    return bits.masked_fill(codes == 0, 0).view(torch.float32)


def encode_on_grid(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """For finite x >= 0: dithered codes on the finest grid that spans the group, and that grid.

    Code 0 is for zero alone. What lies below even the widest grid rounds up to code 1.
    """
    bits = x.view(torch.int32).long()
    high = bits.amax(dim=1, keepdim=True)
    low = torch.where(bits == 0, high, bits).amin(dim=1, keepdim=True)
    # Of the 254 intervals, one is lost to rounding both ends outward.
    spans = (TOP_CODE - 2) << torch.arange(MIN_SHIFT, MAX_SHIFT, device=x.device)
    shift = MIN_SHIFT + (high - low >= spans).sum(dim=1, keepdim=True)
    top = (high + (1 << shift) - 1) >> shift
    codes = ((bits + (noise >> (32 - shift))) >> shift) - top + TOP_CODE
    codes = codes.clamp_min(1).masked_fill(bits == 0, 0)
    return codes.to(torch.uint8), (top << shift | shift).int()
