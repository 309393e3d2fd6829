"""The rounding rule in plain PyTorch: what every op's reference and kernel must compute."""

import torch
from torch import Tensor

from kvq_plugin.formats import Fp8Format


def _quotient(x: Tensor, scale: Tensor) -> Tensor:
    """`scale` is a tensor on x's device: torch's GPU division by a number is a multiplication."""
    return x.float() / scale


def encode(x: Tensor, scale: Tensor, fp8: Fp8Format) -> Tensor:
    """The bytes of `round_to_nearest_even(clamp(x / scale))`."""
    scaled = _quotient(x, scale)
    # What torch's cast does on overflow depends on its version.
    codes = scaled.clamp(-fp8.max, fp8.max).to(fp8.dtype).view(torch.uint8)
    return codes.masked_fill(scaled.isnan(), fp8.nan_code)


def decode(codes: Tensor, scale: Tensor, fp8: Fp8Format, dtype: torch.dtype) -> Tensor:
    """`codes * scale` in fp32, rounded once to `dtype`."""
    x = (codes.view(fp8.dtype).float() * scale).to(dtype)
    # Processors disagree on a NaN's bits. These are the ones that NVIDIA GPUs produce.
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    return x.view(bits).masked_fill(x.isnan(), torch.iinfo(bits).max).view(dtype)


def finite_magnitude(x: Tensor) -> Tensor:
    """`|x|` in fp32, with 0 for NaN and infinities."""
    return x.float().abs().nan_to_num(nan=0.0, posinf=0.0)


def dynamic_scale(amax: Tensor, fp8: Fp8Format) -> Tensor:
    return _quotient(amax, torch.full_like(amax, fp8.max)).clamp_min(fp8.min_scale)
