"""The FP8 formats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.rounding import narrow, quotient


@dataclass(frozen=True)
class Fp8Format(CacheFormat):
    """One byte a value, under one fp32 scale for a tensor or a head."""

    nan_code: int
    # What turns a profile's scale, which is always E4M3's, into one for this format.
    scale_factor: float = 1.0

    def encode(self, x: Tensor, scale: Tensor) -> Tensor:
        """The bytes of `round_to_nearest_even(clamp(x / scale))`."""
        scaled = quotient(x, scale)
        # What torch's cast does on overflow depends on its version.
        codes = scaled.clamp(-self.max, self.max).to(self.dtype).view(torch.uint8)
        return codes.masked_fill(scaled.isnan(), self.nan_code)

    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """`codes * scale` in fp32, rounded once to `dtype`."""
        return narrow(codes.view(self.dtype).float() * scale.float(), dtype)


E4M3 = Fp8Format(torch.float8_e4m3fn, bits=8, max=448.0, nan_code=0x7F)
E5M2 = Fp8Format(torch.float8_e5m2, bits=8, max=57344.0, nan_code=0x7F)
# The same bits mean half as much as in E4M3.
E4M3FNUZ = Fp8Format(torch.float8_e4m3fnuz, bits=8, max=240.0, nan_code=0x80, scale_factor=2.0)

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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
