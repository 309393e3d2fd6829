"""Simulated FP4 (E2M1), and the differentiable gradient estimator of arXiv 2501.17116."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kvq_plugin.formats.rounding import narrow, quotient
from kvq_plugin.ops.checks import require_float, require_one_device, require_same_shape
from kvq_plugin.ops.matrices import matrix
from kvq_plugin.ops.matrices.round_trip import Minifloat, define_round_trip, run_round_trip
from kvq_plugin.ops.registry import define_op

MAX = 6.0
# FP8's floor would be 1/3072 here, and FP4 has no range to spare below it.
MIN_SCALE = 2.0**-50


def quantize_fp4(x: Tensor, *, ties: str = "up") -> Tensor:
    """Round to ±{0, 0.5, 1, 1.5, 2, 3, 4, 6} in x's dtype. `ties`: "up" (to +Inf) or "even"."""
    return run_round_trip("quantize_fp4", x, None, None, _ties_up(ties), x.dtype)[0]


def fp4_dge_derivative(x: Tensor, k: float, clamp_max: float) -> Tensor:
    """`min(|2 (x - lo) / δ - 1| ** (1/k - 1) / k, clamp_max)` on a bin [lo, lo + δ); 0 past ±6."""
    return _run_dge(x, None, None, k, clamp_max)


def fake_quantize_fp4(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    per: str | None = None,
    ties: str = "up",
    k: float = 5.0,
    clamp_max: float = 3.0,
) -> Tensor:
    """Return `quantize_fp4(x / scale) * scale`, whose derivative is the estimator's at `x / scale`.

    Without a scale, `per` asks for a dynamic one; with neither, the scale is 1.
    """
    _check_estimator(k, clamp_max)
    scale = None if scale is None else matrix.given_scale(x, scale, per).detach()
    return _estimate(x, scale, per, _ties_up(ties), k, clamp_max)


class _Estimator(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        per: str | None,
        ties_up: bool,
        k: float,
        clamp_max: float,
    ) -> Tensor:
        y, scale = run_round_trip("quantize_fp4", x, scale, per, ties_up, x.dtype)
        ctx.save_for_backward(x, scale)
        ctx.k, ctx.clamp_max = k, clamp_max
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        input_gradient = _run_dge(x, scale, matrix.as_matrix(gradient), ctx.k, ctx.clamp_max)
        return input_gradient, None, None, None, None, None


_estimate: Callable[..., Tensor] = _Estimator.apply


def _run_dge(
    x: Tensor, scale: Tensor | None, gradient: Tensor | None, k: float, clamp_max: float
) -> Tensor:
    y = matrix.new_like(x, x.dtype)
    torch.ops.kvq.fp4_dge.default(
        matrix.as_matrix(x), scale, gradient, k, clamp_max, matrix.as_matrix(y)
    )
    return y


def _ties_up(ties: str) -> bool:
    if ties not in ("up", "even"):
        raise ValueError(f"ties must be 'up' or 'even', not {ties!r}")
    return ties == "up"


def _check_estimator(k: float, clamp_max: float) -> None:
    if not 0 < k < math.inf:
        raise ValueError(f"k must be positive and finite, not {k}")
    if not clamp_max > 0:
        raise ValueError(f"clamp_max must be positive, not {clamp_max}")


def _check_dge(
    x: Tensor, scale: Tensor | None, gradient: Tensor | None, k: float, clamp_max: float, y: Tensor
) -> None:
    _check_estimator(k, clamp_max)
    matrix.check_operands({"x": x, "y": y}, scale, is_static=True)
    require_float(x.dtype, "x")
    tensors = {"x": x, "y": y} if gradient is None else {"x": x, "y": y, "gradient": gradient}
    require_one_device(tensors)
    require_same_shape(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype != x.dtype:
            raise ValueError(f"{name} must have the dtype of x")


def _bin_width(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0)).to(x.dtype)


def _round(x: Tensor, *, ties_up: bool) -> Tensor:
    width = _bin_width(x)
    bins = x / width
    # floor(bins + 0.5) would round in the addition.
    nearest = bins.floor() + (bins >= bins.floor() + 0.5) if ties_up else bins.round()
    return (nearest * width).copysign(x)


def _dge_reference(
    x: Tensor, scale: Tensor | None, gradient: Tensor | None, k: float, clamp_max: float, y: Tensor
) -> None:
    magnitude = (x.float() if scale is None else quotient(x, matrix.broadcastable(scale))).abs()
    within = (magnitude / _bin_width(magnitude)).frac()
    slope = ((2 * within - 1).abs() ** (1 / k - 1) * (1 / k)).clamp_max(clamp_max)
    slope = slope.masked_fill(magnitude > MAX, 0).masked_fill(magnitude.isnan(), math.nan)
    y.copy_(narrow(slope if gradient is None else slope * gradient.float(), y.dtype))


define_round_trip(
    "quantize_fp4",
    "bool ties_up",
    lambda ties_up: Minifloat(MAX, MIN_SCALE, partial(_round, ties_up=ties_up)),
)
define_op(
    "fp4_dge(Tensor x, Tensor? scale, Tensor? gradient, float k, float clamp_max, "
    "Tensor(a!) y) -> ()",
    check=_check_dge,
    reference=_dge_reference,
)
