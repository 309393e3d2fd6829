"""The arithmetic that every format shares, as the references and the kernels must do it."""

from typing import Protocol

import torch
from torch import Tensor


class Range(Protocol):
    """What a dynamic scale needs to know of a format."""

    @property
    def max(self) -> float: ...
    @property
    def min_scale(self) -> float: ...


def quotient(x: Tensor, scale: Tensor) -> Tensor:
    """`scale` is a tensor on x's device: torch's GPU division by a number is a multiplication."""
    return x.float() / scale.float()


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
