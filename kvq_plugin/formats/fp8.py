"""The FP8 formats."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.rounding import narrow, quotient

_HALF_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True, kw_only=True)
class Fp8Format(CacheFormat):
    """One byte a value, under one fp32 scale for a tensor or a head. Its window is fp16."""

    nan_code: int
    label, bits = "FP8", 8
    input_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    def encode(self, x: Tensor, scale: Tensor) -> Tensor:
        """The bytes of `round_to_nearest_even(clamp(x / scale))`."""
        scaled = quotient(x, scale)
        # What torch's cast does on overflow depends on its version.
        codes = scaled.clamp(-self.max, self.max).to(self.dtype).view(torch.uint8)
        return codes.masked_fill(scaled.isnan(), self.nan_code)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """`codes * scale` in fp32, rounded once to `dtype`."""
        return narrow(codes.view(self.dtype).float() * scale.float(), dtype)

    def split_pages(self, pages: Tensor, head_size: int) -> tuple[Tensor, Tensor, None]:
        key, value = pages.view(self.dtype).transpose(1, 2).tensor_split([head_size], dim=-1)
        return key, value, None

    def normalize(self, rows: Tensor, scale: Tensor, side: int) -> Tensor:
        return quotient(rows, scale)

    def read(self, codes: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int) -> Tensor:
        return self.decode(codes, scale, torch.float32)

    def encode_recent(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        halves = narrow(x.clamp(-_HALF_MAX, _HALF_MAX), torch.float16).contiguous()
        low, high = halves[..., None].view(torch.uint8).unbind(-1)
        return low, high, None

    def read_recent(
        self, low: Tensor, high: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int
    ) -> Tensor:
        halves: Tensor = (low.int() | high.int() << 8).short().view(torch.float16)
        return halves.float() * scale

    def as_recent(self, rows: Tensor, scale: Tensor, side: int) -> Tensor:
        """Only fp16's range matters, and not its rounding."""
        return rows.float().clamp(-_HALF_MAX * scale, _HALF_MAX * scale)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fp8(id: int, dtype: torch.dtype, **fields: Any) -> Fp8Format:
    return Fp8Format(
        name=dtype_name(dtype), id=id, dtype=dtype, max=torch.finfo(dtype).max, **fields
    )


E4M3 = _fp8(0, torch.float8_e4m3fn, nan_code=0x7F)
E5M2 = _fp8(1, torch.float8_e5m2, nan_code=0x7F)
# The same bits mean half as much as in E4M3. No kernel has it.
E4M3FNUZ = _fp8(3, torch.float8_e4m3fnuz, nan_code=0x80, scale_factor=2.0)

DEFAULT_FORMAT = E4M3  # what "fp8" and plain bytes mean
KERNEL_FORMATS = (E4M3, E5M2)  # those that have a CUDA codec
PROFILE_FORMAT = E4M3  # the one that a profile's scales are stored for
SHAPED_FORMAT = E4M3  # the one that shaped Q and K are rounded to

FORMATS = {fp8.dtype: fp8 for fp8 in (E4M3, E5M2, E4M3FNUZ)}


def format_of(dtype: torch.dtype, name: str = "fp8_dtype") -> Fp8Format:
    """The format that `dtype` stores. Plain bytes count as E4M3."""
    if dtype == torch.uint8:
        return DEFAULT_FORMAT
    if dtype not in FORMATS:
        raise ValueError(
            f"{name} must be FP8 or uint8 (float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz), "
            f"not {dtype}"
        )
    return FORMATS[dtype]
