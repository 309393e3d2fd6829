"""The dtype in which a model runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kvq_plugin.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MEMORY_OVERHEAD = 1.3  # peak memory over the weights': activations, logits and statistics
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MATMULS = {functional.linear, functional.scaled_dot_product_attention, torch.addmm, torch.matmul}


def check(name: str) -> None:
    if name.lower() not in ("auto", *DTYPES):
        raise InputError(f"--dtype must be auto, {', '.join(DTYPES)}, not {name!r}")


def choose(name: str, config: Any, device: str, build: Callable[[], Any]) -> torch.dtype:
    """`auto` is fp32 if the network that `build` makes fits on the device, and else 16 bits."""
    if name.lower() != "auto":
        return DTYPES[name.lower()]
    half = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    # GPU kernels for quantised weights take 16-bit activations.
    if device != "cpu" and getattr(config, "quantization_config", None):
        return half
    with torch.device("meta"):
        parameters = sum(one.numel() for one in build().parameters())
    return torch.float32 if 4 * parameters * _MEMORY_OVERHEAD <= free_bytes(device) else half


def free_bytes(device: str) -> int:
    if device == "cpu":
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
        available = int(psutil.virtual_memory().available)
        return available if limit == "max" else min(available, int(limit))
    gpus: Any = [device] if device.startswith("cuda") else range(torch.cuda.device_count())
    return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def fast_matmuls(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return _Fp32Matmuls() if device.type == "cpu" and dtype != torch.float32 else nullcontext()


class _Fp32Matmuls(TorchFunctionMode):
    """Multiplies 16-bit tensors in fp32 and rounds the result, as a GPU does.

    Most CPUs have no 16-bit arithmetic, and torch's emulation is several times slower than this.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS:
            return func(*args, **kwargs or {})
        named = {name: _upcast(value) for name, value in (kwargs or {}).items()}
        return func(*map(_upcast, args), **named).to(args[0].dtype)


def _upcast(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
