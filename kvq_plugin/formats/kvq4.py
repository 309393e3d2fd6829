"""kvq4: four bits a value, and one fp16 step for each vector. docs/kvq4.md has the layout.

A vector is one head's K or V of one token, already over the layer's scale. A value is one of 16
even levels, ±0.5 to ±7.5 steps.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.formats.rounding import narrow

NAME = "kvq4"
LAYOUT_VERSION = 1
STEP_DTYPE = torch.float16
MIN_HEAD_SIZE = 64  # A smaller head would spend over a quarter of a bit a value on its step.
TOP_LEVEL = 7.5
FINE_TOP_LEVEL = 127.5  # of the recent window, which has two codes a value

_RMS_SHARE, _PEAK_SHARE = 0.37, 1.05 / TOP_LEVEL
_LEAST_PEAK_SHARE = 0.7 / TOP_LEVEL
_LARGEST_FEEDBACK = 12.0  # in steps
_MOST_ROTATED = 64  # channels
_SIGN = 8


@dataclass(frozen=True)
class Kvq4Format(CacheFormat):
    """`scale` is each vector's step, [..., 1]."""

    def bytes_per_head(self, head_size: int) -> int:
        return super().bytes_per_head(head_size) + STEP_DTYPE.itemsize

    def encode(self, x: Tensor, scale: Tensor) -> Tensor:
        return pack(in_steps(x, scale))

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return narrow(unpack(codes) * scale.float(), dtype)


# It has the range of a profile's scales, so clipping and headroom mean what they do in FP8.
KVQ4 = Kvq4Format(torch.uint8, bits=4, max=PROFILE_FORMAT.max)


def step_of(x: Tensor, largest: float = torch.inf) -> Tensor:
    """It gives up a bell curve's far tails for finer levels, but at most 30% of any value."""
    squares = pad(x.square(), (0, 2 ** (x.shape[-1] - 1).bit_length() - x.shape[-1]))
    while squares.shape[-1] > 1:  # in the kernels' order
        squares = squares[..., ::2] + squares[..., 1::2]
    rms = (squares / squares.new_full((), x.shape[-1])).sqrt()
    peak = x.abs().amax(-1, keepdim=True)
    step = (_RMS_SHARE * rms).clamp(_LEAST_PEAK_SHARE * peak, _PEAK_SHARE * peak)
    return narrow(step.clamp_max(largest), STEP_DTYPE)


def in_steps(x: Tensor, step: Tensor) -> Tensor:
    """A vector of zeros has a step of 0, and one with a NaN has a step of NaN."""
    return x * step.float().reciprocal().masked_fill(step == 0, 0)


def nearest_level(x: Tensor) -> Tensor:
    """A tie goes away from 0. Both zeros and NaN go to +0.5."""
    magnitude = x.nan_to_num(0).abs().floor().clamp_max(TOP_LEVEL - 0.5) + 0.5
    return magnitude.where(~(x < 0), -magnitude)


def rounding_error(x: Tensor) -> Tensor:
    """What later channels make up for. That includes the clipping of a tail."""
    return (x.clamp(-_LARGEST_FEEDBACK, _LARGEST_FEEDBACK) - nearest_level(x)).half().float()


def pack(x: Tensor) -> Tensor:
    """Two codes a byte, of values in steps. The two bytes of a word hold each other's signs."""
    levels = nearest_level(x).unflatten(-1, (-1, 2, 2))
    codes: Tensor = levels.abs().byte() | (levels < 0).flip(-2).byte() * _SIGN
    return (codes[..., 0] | codes[..., 1] << 4).flatten(-2)


def unpack(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).unflatten(-2, (-1, 2))
    magnitude: Tensor = codes % _SIGN + 0.5
    return magnitude.where(codes.flip(-2) < _SIGN, -magnitude).flatten(-3)


def encode_finely(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """256 levels that clip nothing: the codes of `low` and of `high`, and the step."""
    step = narrow(x.abs().amax(-1, keepdim=True) * (1 / FINE_TOP_LEVEL), STEP_DTYPE)
    scaled = in_steps(x, step)
    high = nearest_level(scaled / 16)
    return pack(scaled - 16 * high), pack(high), step


def decode_finely(low: Tensor, high: Tensor, step: Tensor) -> Tensor:
    return (16 * unpack(high) + unpack(low)) * step.float()


def rotate(x: Tensor) -> Tensor:
    """V's Hadamard transform, which spreads a large channel over a block. It is its own inverse."""
    size = x.shape[-1]
    block = min(size & -size, _MOST_ROTATED)
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 2**stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x.mul(block**-0.5)


def split_pages(pages: Tensor, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """K's codes, V's codes and the steps, each [pages, tokens, heads, ...].

    `pages` is [pages, heads, bytes]. A head's bytes are its tokens' codes, and then their steps.
    """
    tokens = pages.shape[-1] // (2 * KVQ4.bytes_per_head(head_size))
    codes, steps = (
        part.unflatten(-1, (tokens, -1)).transpose(1, 2)
        for part in pages.tensor_split([tokens * head_size], dim=-1)
    )
    return codes[..., : head_size // 2], codes[..., head_size // 2 :], steps.view(STEP_DTYPE)
