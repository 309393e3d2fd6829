"""`torch.ops.kvq.adamw_step`: one AdamW step of many tensors whose moments take a byte each."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops import kernels
from kvq_plugin.ops.checks import require_float
from kvq_plugin.ops.registry import define_op
from kvq_plugin.training.adamw_moments import group_count
from kvq_plugin.training.adamw_reference import Moments, Rule, step_tensor

_LISTS = ("params", "grads", *(f"{name}s" for name in Moments._fields))


def moment_dtypes(coat: bool) -> tuple[torch.dtype, ...]:
    """In the order of Moments' fields."""
    second = (E4M3.dtype, torch.float32) if coat else (torch.uint8, torch.int32)
    return (E4M3.dtype, torch.float32, *second)


def check_rule(rule: Rule) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= (value := getattr(rule, name)) < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {value}")
    for name in ("beta1", "beta2"):
        if not 0 <= (value := getattr(rule, name)) < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, not {value}")


def _split(arguments: tuple[Any, ...]) -> tuple[tuple[list[Tensor], ...], Rule]:
    return arguments[: len(_LISTS)], Rule(*arguments[len(_LISTS) :])


def _check(steps: Tensor, *arguments: Any) -> None:
    lists, rule = _split(arguments)
    check_rule(rule)
    if not (steps.is_cpu and steps.dtype == torch.int64 and steps.stride() == (1,)):
        raise ValueError("steps must be a contiguous int64 vector on the CPU")
    if any(len(tensors) != len(steps) for tensors in lists):
        raise ValueError(f"each list must have one tensor for each of the {len(steps)} steps")
    for index, tensors in enumerate(zip(*lists, strict=True)):
        param = tensors[0]
        require_float(param.dtype, "params")
        dtypes = (param.dtype, param.dtype, *moment_dtypes(rule.coat))
        for name, tensor, dtype in zip(_LISTS, tensors, dtypes, strict=True):
            count = group_count(param.numel()) if name.endswith("scales") else param.numel()
            _check_tensor(tensor, f"{name}[{index}]", lists[0][0].device, dtype, count)


def _check_tensor(
    tensor: Tensor, name: str, device: torch.device, dtype: torch.dtype, count: int
) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the same device as params[0]")
    if tensor.dtype != dtype and (tensor.dtype, dtype) != (torch.uint8, E4M3.dtype):
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.numel() != count:
        raise ValueError(f"{name} must have {count} elements, not shape {list(tensor.shape)}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _reference(steps: Tensor, *arguments: Any) -> None:
    lists, rule = _split(arguments)
    if (steps < 1).any():
        raise ValueError("steps must be at least 1")
    if any(param.is_cuda for param in lists[0]):
        warnings.warn(f"FP8AdamW is running without its kernel: {kernels.load()}", stacklevel=1)
    for step, param, grad, *moments in zip(steps.tolist(), *lists, strict=True):
        step_tensor(param, grad, Moments(*moments), step, rule)


define_op(
    "adamw_step(Tensor steps, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_scales, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] exp_avg_sq_scales, "
    "float lr, float beta1, float beta2, float eps, float weight_decay, bool coat) -> ()",
    check=_check,
    reference=_reference,
)
