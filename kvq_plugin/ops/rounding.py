"""The rounding rule in plain PyTorch: what every op's reference and kernel must compute."""

from typing import Protocol

import torch
from torch import Tensor

from kvq_plugin.formats import Fp8Format


class Range(Protocol):
    """What a dynamic scale needs to know of a format."""

    @property
    def max(self) -> float: ...
    @property
    def min_scale(self) -> float: ...


def quotient(x: Tensor, scale: Tensor) -> Tensor:
    """`scale` is a tensor on x's device: torch's GPU division by a number is a multiplication."""
    return x.float() / scale.float()


def encode(x: Tensor, scale: Tensor, fp8: Fp8Format) -> Tensor:
    """The bytes of `round_to_nearest_even(clamp(x / scale))`."""
    scaled = quotient(x, scale)
    # What torch's cast does on overflow depends on its version.
    codes = scaled.clamp(-fp8.max, fp8.max).to(fp8.dtype).view(torch.uint8)
    return codes.masked_fill(scaled.isnan(), fp8.nan_code)


def decode(codes: Tensor, scale: Tensor, fp8: Fp8Format, dtype: torch.dtype) -> Tensor:
    """`codes * scale` in fp32, rounded once to `dtype`."""
    return narrow(codes.view(fp8.dtype).float() * scale.float(), dtype)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round an fp32 result to `dtype`."""
    x = x.to(dtype)
    # Processors disagree on a NaN's bits. These are the ones that NVIDIA GPUs produce.
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    return x.view(bits).masked_fill(x.isnan(), torch.iinfo(bits).max).view(dtype)


def finite_magnitude(x: Tensor) -> Tensor:
    """`|x|` in fp32, with 0 for NaN and infinities."""
    return x.float().abs().nan_to_num(nan=0.0, posinf=0.0)


def dynamic_scale(amax: Tensor, limits: Range, dtype: torch.dtype = torch.float32) -> Tensor:
    """The scale that maps `amax` to the largest value, as `dtype` holds it: positive and finite."""
    scale = quotient(amax, torch.full_like(amax, limits.max))
    return scale.clamp(limits.min_scale, torch.finfo(dtype).max).to(dtype)
