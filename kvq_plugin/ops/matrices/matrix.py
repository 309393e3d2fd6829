"""A tensor as a matrix of tokens by channels, and the three shapes that its scale can have."""

import math

import torch
from torch import Tensor

from kvq_plugin.formats.rounding import Range, dynamic_scale, finite_magnitude
from kvq_plugin.ops.checks import require_float, require_one_device, require_same_shape


def matrix_shape(x: Tensor) -> tuple[int, int]:
    """The last dimension holds the channels, and all the others the tokens."""
    return math.prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(matrix_shape(x))


def new_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, unless x is a column-major matrix: then both are walked in memory order."""
    if x.dim() == 2 and x.stride(0) == 1 and x.stride(1) >= x.shape[0] > 1:
        return x.new_empty_strided(x.shape, (1, x.shape[0]), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def _scale_shape(x: Tensor, per: str) -> tuple[int, ...]:
    if per == "tensor":
        return (1,)
    if per not in ("token", "channel"):
        raise ValueError(f"per must be 'tensor', 'token' or 'channel', not {per!r}")
    rows, columns = matrix_shape(x)
    return (rows, 1) if per == "token" else (1, columns)


def new_scale(x: Tensor, per: str, dtype: torch.dtype = torch.float32) -> Tensor:
    require_float(dtype, "scale_dtype")
    return x.new_empty(_scale_shape(x, per), dtype=dtype)


def given_scale(x: Tensor, scale: Tensor, per: str | None = None) -> Tensor:
    """The caller's scale as the ops take it. Its shape decides, and `per` must agree."""
    if not isinstance(scale, Tensor):
        raise ValueError(f"scale must be a tensor, not {type(scale).__name__}")
    if x.dim() > 2 and scale.shape in ((*x.shape[:-1], 1), (*[1] * (x.dim() - 1), x.shape[-1])):
        scale = as_matrix(scale)
    if per is not None and per != "tensor":
        shape = _scale_shape(x, per)
        if scale.shape != shape and not scale.numel() == math.prod(shape) == 1:
            raise ValueError(f"a scale per {per} must be {list(shape)}, not {list(scale.shape)}")
    return scale


def check_operands(tensors: dict[str, Tensor], scale: Tensor | None, *, is_static: bool) -> None:
    """Takes the input and any output, by the op's own names."""
    (x_name, x), *outputs = tensors.items()
    require_one_device(tensors if scale is None else tensors | {"scale": scale})
    if scale is not None:
        _check_scale(x_name, x, scale, is_static)
    if x.dim() != 2:
        raise ValueError(f"{x_name} must be a matrix, not shape {list(x.shape)}")
    require_same_shape(tensors)
    for name, output in outputs:
        if not (output.is_contiguous() or output.t().is_contiguous()):
            raise ValueError(f"{name} must be contiguous or column-major")


def _check_scale(x_name: str, x: Tensor, scale: Tensor, is_static: bool) -> None:
    require_float(scale.dtype, "scale")
    if scale.numel() == 1:
        return
    if x.dim() != 2 or scale.shape not in ((x.shape[0], 1), (1, x.shape[1])):
        raise ValueError(
            "scale must have 1 element, or be [rows, 1] or [1, columns] of the matrix "
            f"{x_name}: {list(scale.shape)} against {list(x.shape)}"
        )
    if not is_static and not scale.is_contiguous():
        raise ValueError("scale is written, so it must be contiguous")


def broadcastable(scale: Tensor) -> Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale


def find_scale(x: Tensor, limits: Range, scale: Tensor) -> None:
    """The reference for every dynamic scale. The shape of `scale` says what it is per."""
    if x.numel() == 0:
        amax = torch.zeros_like(scale, dtype=torch.float32)
    elif scale.numel() == 1:
        amax = finite_magnitude(x).amax()
    else:
        amax = finite_magnitude(x).amax(dim=1 if scale.shape[1] == 1 else 0, keepdim=True)
    scale.copy_(dynamic_scale(amax, limits, scale.dtype))
