"""Replaces the FP8 cache write of a vLLM attention implementation."""

import inspect
from typing import Any, ClassVar

import torch
import vllm
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvq_plugin.engines.settings import REMEDY
from kvq_plugin.ops import kernels
from kvq_plugin.ops.checks import FLOAT_DTYPES
from kvq_plugin.ops.kv_cache import write_kv
from kvq_plugin.ops.write_stats import WriteStats

logger = init_logger("vllm.kvq")

CACHE_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
CACHELESS_ATTENTION = ("encoder", "encoder_only")
HOOK_PARAMETERS = ["self", "layer", "key", "value", "kv_cache", "slot_mapping"]


def platform_obstacle() -> str | None:
    """Why the stock write is the better choice on this machine, or None."""
    if current_platform.is_cuda():
        return kernels.obstacle(torch.device("cuda"))
    if current_platform.device_type in ("cpu", ""):
        return None  # The reference is the CPU path.
    return f"kvq has no kernels for {current_platform.device_name}"


def require_parameters(stock_class: Any, expected: list[str]) -> None:
    hook = getattr(stock_class, "do_kv_cache_update", None)
    if hook is None or list(inspect.signature(hook).parameters) != expected:
        raise RuntimeError(
            f"kvq cannot write the cache of vLLM {vllm.__version__}: "
            f"{stock_class.__name__}.do_kv_cache_update has changed. {REMEDY}"
        )


class Fp8Writer:
    """Mixed in before `stock_class`, whose attention it leaves as it is."""

    stock_class: ClassVar[Any]
    attn_type: str
    head_size: int
    kv_cache_dtype: str
    kv_sharing_target_layer_name: str | None
    kvq_stats: WriteStats | None = None
    kvq_was_called = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Other caches get the stock class itself: some models test for it by identity.
        if "stock_class" in vars(cls) and (args or kwargs):
            bound = inspect.signature(cls.stock_class.__init__).bind(None, *args, **kwargs)
            if bound.arguments.get("kv_cache_dtype") not in CACHE_DTYPES:
                return cls.stock_class(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kvq_writes = (
            self.kv_cache_dtype in CACHE_DTYPES
            and getattr(self, "attn_type", None) not in CACHELESS_ATTENTION
            and self.kv_sharing_target_layer_name is None
            and platform_obstacle() is None
        )
        if self.kvq_writes:
            require_parameters(self.stock_class, HOOK_PARAMETERS)

    def stored_dtype(self) -> torch.dtype:
        """The format in which this backend's attention reads the cache."""
        return CACHE_DTYPES[self.kv_cache_dtype]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.kvq_writes and key.dtype in FLOAT_DTYPES and value.dtype == key.dtype:
            # [blocks, heads, block_size, K|V] -> 2 x [blocks, block_size, heads, head_size]
            pages = kv_cache.view(self.stored_dtype()).transpose(1, 2)
            key_cache, value_cache = pages.split(self.head_size, dim=-1)
            scales = (layer._k_scale, layer._v_scale)
            write_kv(
                key, value, key_cache, value_cache, slot_mapping, *scales, stats=self.kvq_stats
            )
            self.kvq_was_called = True
            return
        if self.kvq_writes:
            logger.warning_once("kvq leaves K of %s and V of %s to vLLM.", key.dtype, value.dtype)
        self.stock_class.do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping)
