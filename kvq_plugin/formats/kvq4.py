"""kvq4: four bits a value, and one fp16 scale for each vector. See docs/reference/profiles.md.

A value is one of 16 even levels, ±0.5 to ±7.5, times its vector's scale and the layer's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat, V
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.formats.rounding import narrow, quotient

LAYOUT_VERSION = 1
TOP_LEVEL = 7.5
FINE_TOP_LEVEL = 127.5  # of the recent window, which has two codes a value

_RMS_SHARE, _PEAK_SHARE = 0.37, 1.05 / TOP_LEVEL
_LEAST_PEAK_SHARE = 0.7 / TOP_LEVEL
_LARGEST_FEEDBACK = 12.0  # in vector scales
_MOST_ROTATED = 64  # channels
_SIGN = 8
# A smaller head would spend over a quarter of a bit a value on its scale.
_HEAD_SIZES = range(64, 257, 8)


@dataclass(frozen=True, kw_only=True)
class Kvq4Format(CacheFormat):
    """V is rotated before it is rounded. Its window has 256 levels, in two planes of 16."""

    label, bits, layout_version = "4-bit", 4, LAYOUT_VERSION
    input_dtypes = (torch.bfloat16, torch.float16)
    has_vector_scales = is_uniform = needs_profile = needs_window = True
    is_native = False

    def encode(self, x: Tensor, vector_scale: Tensor) -> Tensor:
        return pack(in_levels(x, vector_scale))

    def decode(self, codes: Tensor, vector_scale: Tensor, dtype: torch.dtype) -> Tensor:
        return narrow(unpack(codes) * vector_scale.float(), dtype)

    def head_size_problem(self, head_size: int) -> str | None:
        if head_size in _HEAD_SIZES:
            return None
        return f"kvq4 holds heads whose size is a multiple of 8, from 64 to 256, not {head_size}"

    def split_pages(self, pages: Tensor, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
        # vLLM moves whole pages, so their inside is ours, whichever order it gave them.
        count, heads, tokens, size = pages.shape
        in_memory_order = pages if pages.stride(2) == size else pages.transpose(1, 2)
        return split_pages(in_memory_order.view(count, heads, tokens * size), head_size)

    def normalize(self, rows: Tensor, scale: Tensor, side: int) -> Tensor:
        x = quotient(rows, scale).clamp(-self.max, self.max)
        return rotate(x) if side == V else x

    def read(self, codes: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int) -> Tensor:
        assert vector_scale is not None
        return _denormalize(self.decode(codes, vector_scale, torch.float32), scale, side)

    def encode_recent(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return encode_finely(x)

    def read_recent(
        self, low: Tensor, high: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int
    ) -> Tensor:
        assert vector_scale is not None
        return _denormalize(decode_finely(low, high, vector_scale), scale, side)


# It has the range of a profile's scales, so clipping and headroom mean what they do in FP8.
KVQ4 = Kvq4Format(name="kvq4", id=2, dtype=torch.uint8, max=PROFILE_FORMAT.max)


def vector_scale_of(x: Tensor, largest: float = torch.inf) -> Tensor:
    """It gives up a bell curve's far tails for finer levels, but at most 30% of any value."""
    squares = pad(x.square(), (0, 2 ** (x.shape[-1] - 1).bit_length() - x.shape[-1]))
    while squares.shape[-1] > 1:  # in the kernels' order
        squares = squares[..., ::2] + squares[..., 1::2]
    rms = (squares / squares.new_full((), x.shape[-1])).sqrt()
    peak = x.abs().amax(-1, keepdim=True)
    scale = (_RMS_SHARE * rms).clamp(_LEAST_PEAK_SHARE * peak, _PEAK_SHARE * peak)
    return narrow(scale.clamp_max(largest), VECTOR_SCALE_DTYPE)


def in_levels(x: Tensor, scale: Tensor) -> Tensor:
    """A vector of zeros has a scale of 0, and one with a NaN has a scale of NaN."""
    return x * scale.float().reciprocal().masked_fill(scale == 0, 0)


def nearest_level(x: Tensor) -> Tensor:
    """A tie goes away from 0. Both zeros and NaN go to +0.5."""
    magnitude = x.nan_to_num(0).abs().floor().clamp_max(TOP_LEVEL - 0.5) + 0.5
    return magnitude.where(~(x < 0), -magnitude)


def rounding_error(x: Tensor) -> Tensor:
    """What later channels make up for. That includes the clipping of a tail."""
    return (x.clamp(-_LARGEST_FEEDBACK, _LARGEST_FEEDBACK) - nearest_level(x)).half().float()


def pack(x: Tensor) -> Tensor:
    """Two codes a byte, of values in levels. The two bytes of a word hold each other's signs."""
    levels = nearest_level(x).unflatten(-1, (-1, 2, 2))
    codes: Tensor = levels.abs().byte() | (levels < 0).flip(-2).byte() * _SIGN
    return (codes[..., 0] | codes[..., 1] << 4).flatten(-2)


def unpack(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).unflatten(-2, (-1, 2))
    magnitude: Tensor = codes % _SIGN + 0.5
    return magnitude.where(codes.flip(-2) < _SIGN, -magnitude).flatten(-3)


def encode_finely(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """256 levels that clip nothing: the codes of `low` and of `high`, and the scale."""
    scale = narrow(x.abs().amax(-1, keepdim=True) * (1 / FINE_TOP_LEVEL), VECTOR_SCALE_DTYPE)
    scaled = in_levels(x, scale)
    high = nearest_level(scaled / 16)
    return pack(scaled - 16 * high), pack(high), scale


def decode_finely(low: Tensor, high: Tensor, scale: Tensor) -> Tensor:
    return (16 * unpack(high) + unpack(low)) * scale.float()


def rotate(x: Tensor) -> Tensor:
    """V's Hadamard transform, which spreads a large channel over a block. It is its own inverse."""
    size = x.shape[-1]
    block = min(size & -size, _MOST_ROTATED)
    for stage in range(block.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 2**stage)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x.mul(block**-0.5)


def split_pages(pages: Tensor, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """K's codes, V's codes and the vector scales, each [pages, tokens, heads, ...].

    `pages` is [pages, heads, bytes]. A head's bytes are its tokens' codes, and then their scales.
    """
    tokens = pages.shape[-1] // (2 * KVQ4.bytes_per_head(head_size))
    codes, scales = (
        part.unflatten(-1, (tokens, -1)).transpose(1, 2)
        for part in pages.tensor_split([tokens * head_size], dim=-1)
    )
    return (
        codes[..., : head_size // 2],
        codes[..., head_size // 2 :],
        scales.view(VECTOR_SCALE_DTYPE),
    )


def _denormalize(x: Tensor, scale: Tensor, side: int) -> Tensor:
    return (rotate(x) if side == V else x) * scale
