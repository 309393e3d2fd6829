"""Ops that divide by a scale, round to a narrow format and multiply back, storing no codes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.rounding import narrow, quotient
from kvq_plugin.ops.checks import require_float
from kvq_plugin.ops.matrices import matrix
from kvq_plugin.ops.registry import define_op


@dataclass(frozen=True)
class Minifloat:
    """The values of a narrow format."""

    max: float
    min_scale: float
    round: Callable[[Tensor], Tensor]  # from fp32 within ±max, to fp32


def define_round_trip(name: str, option: str, minifloat_of: Callable[[Any], Minifloat]) -> None:
    """Define `name`, which reads an optional scale, and `name_dynamic`, which writes one.

    `option` declares the argument that `minifloat_of` turns into a format.
    """

    def check(x: Tensor, scale: Tensor | None, choice: Any, y: Tensor, *, is_static: bool) -> None:
        minifloat_of(choice)
        matrix.check_operands({"x": x, "y": y}, scale, is_static=is_static)
        require_float(x.dtype, "x")
        require_float(y.dtype, "y")

    def reference(
        x: Tensor, scale: Tensor | None, choice: Any, y: Tensor, *, is_static: bool
    ) -> None:
        minifloat = minifloat_of(choice)
        if scale is None:
            scale = x.new_ones(())
        elif not is_static:
            matrix.find_scale(x, minifloat, scale)
        scale = matrix.broadcastable(scale).float()
        rounded = minifloat.round(quotient(x, scale).clamp(-minifloat.max, minifloat.max))
        y.copy_(narrow(rounded * scale, y.dtype))

    for suffix, scale_type, is_static in (("", "Tensor?", True), ("_dynamic", "Tensor(b!)", False)):
        define_op(
            f"{name}{suffix}(Tensor x, {scale_type} scale, {option}, Tensor(a!) y) -> ()",
            check=partial(check, is_static=is_static),
            reference=partial(reference, is_static=is_static),
        )


def run_round_trip(
    name: str, x: Tensor, scale: Tensor | None, per: str | None, choice: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Return the result and its scale: the one from `matrix.given_scale`, or a dynamic one."""
    if scale is None and per is not None:
        name, scale = f"{name}_dynamic", matrix.new_scale(x, per)
    y = matrix.new_like(x, dtype)
    getattr(torch.ops.kvq, name).default(matrix.as_matrix(x), scale, choice, matrix.as_matrix(y))
    return y, scale
