"""Argument checks that the ops share. csrc/bindings makes the same ones for CUDA tensors."""

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import format_of

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def require_one_device(tensors: dict[str, Tensor]) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on the same device as {first_name}")


def require_float(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {dtype}")


def require_float32(scale: Tensor, name: str) -> None:
    if scale.dtype != torch.float32:
        raise ValueError(f"{name} must be float32, not {scale.dtype}")


def require_same_shape(tensors: dict[str, Tensor]) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.shape != first.shape:
            raise ValueError(
                f"{name} must have the shape of {first_name}: "
                f"{list(tensor.shape)} against {list(first.shape)}"
            )


def require_no_overlap(output: Tensor, name: str) -> None:
    dims = zip(output.shape, output.stride(), strict=True)
    if any(stride == 0 and size > 1 for size, stride in dims) and output.numel() > 0:
        raise ValueError(f"{name} is written, so it cannot be an expanded view")


def typed_as(codes: Tensor, fp8_dtype: torch.dtype | None, name: str) -> Tensor:
    """View plain bytes in the format that the caller names. A typed tensor must agree with it."""
    if fp8_dtype is None or codes.dtype == fp8_dtype:
        return codes
    fp8 = format_of(fp8_dtype)
    if codes.dtype != torch.uint8:
        raise ValueError(f"{name} is {codes.dtype}, but fp8_dtype is {fp8_dtype}")
    return codes.view(fp8.dtype)
