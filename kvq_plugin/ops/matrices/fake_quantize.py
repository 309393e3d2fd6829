"""Quantising and dequantising in one step, with a straight-through gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.ops.checks import require_float
from kvq_plugin.ops.matrices import matrix
from kvq_plugin.ops.matrices.round_trip import Minifloat, define_round_trip, run_round_trip

FLOAT16_MAX = torch.finfo(torch.float16).max


def fake_quantize(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    per: str | None = None,
    through: torch.dtype = torch.float8_e4m3fn,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `round(x / scale) * scale` as `dtype`, by default x's. Gradients pass unchanged.

    `through` is an FP8 dtype or float16. Without a scale, `per` asks for a dynamic one; with
    neither, the scale is 1.
    """
    require_float(x.dtype, "x")
    require_float(dtype or x.dtype, "dtype")
    scale = None if scale is None else matrix.given_scale(x, scale, per).detach()
    return _straight_through(x, scale, per, through, dtype or x.dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        per: str | None,
        through: torch.dtype,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.input_dtype = x.dtype
        return run_round_trip("fake_quantize", x, scale, per, through, dtype)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.to(ctx.input_dtype), None, None, None, None


_straight_through: Callable[..., Tensor] = _StraightThrough.apply


def _minifloat_of(through: torch.dtype) -> Minifloat:
    if through == torch.float16:
        return Minifloat(FLOAT16_MAX, 1 / (FLOAT16_MAX * 512), lambda x: x.half().float())
    if through not in FORMATS:
        raise ValueError(f"through must be float16 or FP8, not {through}")
    fp8 = FORMATS[through]
    return Minifloat(fp8.max, fp8.min_scale, lambda x: x.to(fp8.dtype).float())


define_round_trip("fake_quantize", "ScalarType through", _minifloat_of)
