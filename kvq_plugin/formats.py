"""The FP8 formats and their limits."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Fp8Format:
    dtype: torch.dtype
    max: float
    nan_code: int

    @property
    def min_scale(self) -> float:
        """The floor of a dynamic scale, which keeps it positive when the input is all zeros."""
        return 1 / (self.max * 512)


E4M3 = Fp8Format(torch.float8_e4m3fn, max=448.0, nan_code=0x7F)
E5M2 = Fp8Format(torch.float8_e5m2, max=57344.0, nan_code=0x7F)
E4M3FNUZ = Fp8Format(torch.float8_e4m3fnuz, max=240.0, nan_code=0x80)

PROFILE_FORMAT = E4M3  # the one that a profile's scales are stored for
SHAPED_FORMAT = E4M3  # the one that shaped Q and K are rounded to

FORMATS = {fp8.dtype: fp8 for fp8 in (E4M3, E5M2, E4M3FNUZ)}


def format_of(dtype: torch.dtype, name: str = "fp8_dtype") -> Fp8Format:
    """The format that `dtype` stores. Plain bytes count as E4M3."""
    if dtype == torch.uint8:
        return E4M3
    if dtype not in FORMATS:
        raise ValueError(
            f"{name} must be FP8 or uint8 (float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz), "
            f"not {dtype}"
        )
    return FORMATS[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def scale_factor(dtype: torch.dtype) -> float:
    """What turns a stored scale, which is always E4M3's, into one for a cache of `dtype`.

    The same bits mean half as much in E4M3FNUZ. E5M2 holds E4M3's whole range as it is.
    """
    return 2.0 if dtype == E4M3FNUZ.dtype else 1.0
