"""Quantising by a scale for the tensor, each token or each channel, and undoing that."""

from functools import partial

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.ops.checks import (
    require_float,
    require_float32,
    require_one_device,
    require_same_shape,
    typed_as,
)
from kvq_plugin.ops.matrices import matrix
from kvq_plugin.ops.registry import define_op


def compute_scale(
    x: Tensor,
    *,
    per: str = "tensor",
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The scale that maps the largest finite magnitude to the format's.

    Its shape is [1] per "tensor", [rows, 1] per "token" and [1, columns] per "channel".
    """
    scale = matrix.new_scale(x, per, scale_dtype)
    torch.ops.kvq.compute_scale.default(_operand(x, scale), fp8_dtype, scale)
    return scale


def quantize(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    per: str = "tensor",
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Return `(fp8(x / scale), scale)`. Without a scale, it is `compute_scale`'s."""
    dtype = format_of(fp8_dtype).dtype
    if scale is None:
        scale = matrix.new_scale(x, per, scale_dtype)
        q = _new_result(x, scale, dtype)
        torch.ops.kvq.quantize_dynamic.default(_operand(x, scale), _operand(q, scale), scale)
    else:
        given = matrix.given_scale(x, scale, per)
        q = _new_result(x, scale, dtype)
        torch.ops.kvq.quantize.default(_operand(x, scale), given, _operand(q, scale))
    return q, scale


def dequantize(
    q: Tensor, scale: Tensor, dtype: torch.dtype, *, fp8_dtype: torch.dtype | None = None
) -> Tensor:
    """Return `q * scale` as `dtype`. A uint8 `q` holds E4M3 unless `fp8_dtype` says otherwise."""
    require_float(dtype, "dtype")
    codes, given = typed_as(q, fp8_dtype, "q"), matrix.given_scale(q, scale)
    x = _new_result(q, scale, dtype)
    torch.ops.kvq.dequantize.default(_operand(codes, scale), given, _operand(x, scale))
    return x


def per_tensor_quant_fp8(
    input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool
) -> None:
    """`quantize` in SGLang's spelling: static reads `output_s`, dynamic writes it."""
    torch.ops.kvq.per_tensor_quant_fp8.default(input, output_q, output_s, is_static)


def _operand(x: Tensor, scale: Tensor) -> Tensor:
    """Under one scale, the ops take any shape."""
    return x if scale.numel() == 1 else matrix.as_matrix(x)


def _new_result(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype) if scale.numel() == 1 else matrix.new_like(x, dtype)


def _check_operands(
    tensors: dict[str, Tensor], scale: Tensor, *, is_static: bool, scale_name: str = "scale"
) -> None:
    """Takes the input and any output, by the op's own names."""
    if scale.numel() != 1:
        matrix.check_operands(tensors, scale, is_static=is_static)
        return
    require_one_device(tensors | {scale_name: scale})
    require_same_shape(tensors)
    require_float(scale.dtype, scale_name)
    for name, output in list(tensors.items())[1:]:
        if not output.is_contiguous():
            raise ValueError(f"{name} must be contiguous")


def _check_quantize(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    *,
    is_static: bool,
    names: tuple[str, str, str] = ("x", "q", "scale"),
) -> None:
    x_name, q_name, scale_name = names
    _check_operands({x_name: x, q_name: q}, scale, is_static=is_static, scale_name=scale_name)
    require_float(x.dtype, x_name)
    format_of(q.dtype, q_name)


def _check_per_tensor(x: Tensor, q: Tensor, scale: Tensor, is_static: bool) -> None:
    require_float32(scale, "output_s")
    if scale.numel() != 1:
        raise ValueError(f"output_s must have 1 element, not shape {list(scale.shape)}")
    _check_quantize(x, q, scale, is_static=is_static, names=("input", "output_q", "output_s"))


def _check_dequantize(q: Tensor, scale: Tensor, x: Tensor) -> None:
    _check_operands({"q": q, "x": x}, scale, is_static=True)
    require_float(x.dtype, "x")
    format_of(q.dtype, "q")


def _check_compute_scale(x: Tensor, fp8_dtype: torch.dtype, scale: Tensor) -> None:
    _check_operands({"x": x}, scale, is_static=False)
    require_float(x.dtype, "x")
    format_of(fp8_dtype)


def _compute_scale_reference(x: Tensor, fp8_dtype: torch.dtype, scale: Tensor) -> None:
    matrix.find_scale(x, format_of(fp8_dtype), scale)


def _quantize_reference(x: Tensor, q: Tensor, scale: Tensor, is_static: bool) -> None:
    if not is_static:
        _compute_scale_reference(x, q.dtype, scale)
    q.view(torch.uint8).copy_(format_of(q.dtype).encode(x, matrix.broadcastable(scale)))


def _dequantize_reference(q: Tensor, scale: Tensor, x: Tensor) -> None:
    x.copy_(format_of(q.dtype).decode(q, matrix.broadcastable(scale), x.dtype))


define_op(
    "compute_scale(Tensor x, ScalarType fp8_dtype, Tensor(a!) scale) -> ()",
    check=_check_compute_scale,
    reference=_compute_scale_reference,
)
define_op(
    "quantize(Tensor x, Tensor scale, Tensor(a!) q) -> ()",
    check=lambda x, scale, q: _check_quantize(x, q, scale, is_static=True),
    reference=lambda x, scale, q: _quantize_reference(x, q, scale, is_static=True),
)
define_op(
    "quantize_dynamic(Tensor x, Tensor(a!) q, Tensor(b!) scale) -> ()",
    check=partial(_check_quantize, is_static=False),
    reference=partial(_quantize_reference, is_static=False),
)
define_op(
    "per_tensor_quant_fp8(Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, "
    "bool is_static) -> ()",
    check=_check_per_tensor,
    reference=_quantize_reference,
)
define_op(
    "dequantize(Tensor q, Tensor scale, Tensor(a!) x) -> ()",
    check=_check_dequantize,
    reference=_dequantize_reference,
)
