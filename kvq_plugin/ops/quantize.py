"""Quantising a whole tensor by one scale, given or found, and undoing that."""

from functools import partial

import torch
from torch import Tensor

from kvq_plugin.formats import format_of
from kvq_plugin.ops.checks import require_float, require_float32, require_one_device, typed_as
from kvq_plugin.ops.registry import define_op
from kvq_plugin.ops.rounding import decode, dynamic_scale, encode, finite_magnitude


def compute_scale(
    x: Tensor, *, per: str = "tensor", fp8_dtype: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """The fp32 scale, of shape [1], that maps x's largest finite magnitude to the format's."""
    _check_per(per)
    scale = x.new_empty(1, dtype=torch.float32)
    torch.ops.kvq.compute_scale.default(x, fp8_dtype, scale)
    return scale


def quantize(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    per: str = "tensor",
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Return `(fp8(x / scale), scale)`. Without a scale, the same launch computes one."""
    _check_per(per)
    q = x.new_empty(x.shape, dtype=format_of(fp8_dtype).dtype)
    if scale is None:
        scale = x.new_empty(1, dtype=torch.float32)
        torch.ops.kvq.quantize_dynamic.default(x, q, scale)
    else:
        torch.ops.kvq.quantize.default(x, scale, q)
    return q, scale


def dequantize(
    q: Tensor, scale: Tensor, dtype: torch.dtype, *, fp8_dtype: torch.dtype | None = None
) -> Tensor:
    """Return `q * scale` as `dtype`. A uint8 `q` holds E4M3 unless `fp8_dtype` says otherwise."""
    require_float(dtype, "dtype")
    x = q.new_empty(q.shape, dtype=dtype)
    torch.ops.kvq.dequantize.default(typed_as(q, fp8_dtype, "q"), scale, x)
    return x


def per_tensor_quant_fp8(
    input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool
) -> None:
    """`quantize` in SGLang's spelling: static reads `output_s`, dynamic writes it."""
    torch.ops.kvq.per_tensor_quant_fp8.default(input, output_q, output_s, is_static)


def _check_per(per: str) -> None:
    if per != "tensor":
        raise ValueError(f"per must be 'tensor', not {per!r}")


def _check_scale(scale: Tensor, name: str) -> None:
    require_float32(scale, name)
    if scale.numel() != 1:
        raise ValueError(f"{name} must have 1 element, not shape {list(scale.shape)}")


def _check_mapping(tensors: dict[str, Tensor]) -> None:
    """Takes the input, the output and the scale, by the op's own names."""
    require_one_device(tensors)
    (source_name, source), (name, output), (scale_name, scale) = tensors.items()
    if output.shape != source.shape:
        raise ValueError(
            f"{name} must have the shape of {source_name}: "
            f"{list(output.shape)} against {list(source.shape)}"
        )
    if not output.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    _check_scale(scale, scale_name)


def _check_quantize(
    x: Tensor, q: Tensor, scale: Tensor, names: tuple[str, str, str] = ("x", "q", "scale")
) -> None:
    _check_mapping(dict(zip(names, (x, q, scale), strict=True)))
    require_float(x.dtype, names[0])
    format_of(q.dtype, names[1])


def _check_dequantize(q: Tensor, scale: Tensor, x: Tensor) -> None:
    _check_mapping({"q": q, "x": x, "scale": scale})
    require_float(x.dtype, "x")
    format_of(q.dtype, "q")


def _check_compute_scale(x: Tensor, fp8_dtype: torch.dtype, scale: Tensor) -> None:
    require_one_device({"x": x, "scale": scale})
    require_float(x.dtype, "x")
    format_of(fp8_dtype)
    _check_scale(scale, "scale")


def _compute_scale_reference(x: Tensor, fp8_dtype: torch.dtype, scale: Tensor) -> None:
    amax = finite_magnitude(x).amax() if x.numel() else scale.new_zeros(())
    scale.copy_(dynamic_scale(amax, format_of(fp8_dtype)))


def _quantize_reference(x: Tensor, q: Tensor, scale: Tensor, is_static: bool) -> None:
    if not is_static:
        _compute_scale_reference(x, q.dtype, scale)
    q.view(torch.uint8).copy_(encode(x, scale.reshape(()), format_of(q.dtype)))


def _dequantize_reference(q: Tensor, scale: Tensor, x: Tensor) -> None:
    x.copy_(decode(q, scale.reshape(()), format_of(q.dtype), x.dtype))


define_op(
    "compute_scale(Tensor x, ScalarType fp8_dtype, Tensor(a!) scale) -> ()",
    check=_check_compute_scale,
    reference=_compute_scale_reference,
)
define_op(
    "quantize(Tensor x, Tensor scale, Tensor(a!) q) -> ()",
    check=lambda x, scale, q: _check_quantize(x, q, scale),
    reference=lambda x, scale, q: _quantize_reference(x, q, scale, is_static=True),
)
define_op(
    "quantize_dynamic(Tensor x, Tensor(a!) q, Tensor(b!) scale) -> ()",
    check=_check_quantize,
    reference=partial(_quantize_reference, is_static=False),
)
define_op(
    "per_tensor_quant_fp8(Tensor input, Tensor(a!) output_q, Tensor(b!) output_s, "
    "bool is_static) -> ()",
    check=lambda x, q, scale, _: _check_quantize(x, q, scale, ("input", "output_q", "output_s")),
    reference=_quantize_reference,
)
define_op(
    "dequantize(Tensor q, Tensor scale, Tensor(a!) x) -> ()",
    check=_check_dequantize,
    reference=_dequantize_reference,
)
