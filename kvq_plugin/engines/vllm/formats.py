"""vLLM's cache dtypes as kvq's formats, and the formats that kvq adds to them."""

from dataclasses import replace
from typing import Any

import torch

from kvq_plugin.engines.startup import require_profile_for
from kvq_plugin.errors import InputError
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import E4M3, E5M2
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.runtime.obstacles import FEW_BITS_FOR_MLA, cannot_have_format

CACHE_DTYPES: dict[str, CacheFormat] = {"fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": E5M2, **ADDED}


def register() -> None:
    from vllm.config import cache

    for name, format in ADDED.items():
        if not cache.is_known_kv_cache_dtype(name):
            cache.register_kv_cache_dtype(name)(_handler_of(format))


def prepare(vllm_config: Any) -> None:
    """In a worker, before it builds the model."""
    if (format := ADDED.get(vllm_config.cache_config.cache_dtype)) is None:
        return
    if vllm_config.model_config.use_mla:  # vLLM would only say that no backend takes the format.
        raise InputError(cannot_have_format("this model", format, FEW_BITS_FOR_MLA))
    require_profile_for(format)
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.kv_cache_dtype is None:
        # vLLM's kernel attends in a draft model, and it reads FP8 only beside bf16.
        is_bf16 = vllm_config.model_config.dtype == torch.bfloat16
        speculation.kv_cache_dtype = "fp8" if is_bf16 else "auto"


def give_fp8(layer: Any, vllm_config: Any, cause: str) -> None:
    """In place of an added format, before vLLM asks the layer for its cache's shape."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    layer.kv_cache_dtype, layer.kvq_fp8_reason = "fp8", cause
    with set_current_vllm_config(vllm_config):
        layer.impl = type(layer.impl)(**layer.impl.kvq_arguments | {"kv_cache_dtype": "fp8"})
        layer.impl.process_weights_after_loading(vllm_config.model_config.dtype)
        if layer.impl.supports_quant_query_input:
            layer.query_quant = QuantFP8(static=True, group_shape=GroupShape.PER_TENSOR)


def as_stock_reads(cache_dtype: str | None) -> str | None:
    """Beside an added format, vLLM's kernels serve only prefill, in 16 bits."""
    return "auto" if cache_dtype in ADDED else cache_dtype


def sized(spec: Any) -> Any:
    """The cache's specification, with an added format's bytes for each head and token."""
    for format in ADDED.values():
        if spec.dtype == format.dtype and spec.kv_quant_mode.name == "CUSTOM":
            return replace(spec, state_content_bytes=2 * format.bytes_per_head(spec.head_size))
    return spec


def _handler_of(format: CacheFormat) -> type:
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Handler:
        name = format.name

        def torch_dtype(self) -> torch.dtype:
            return format.dtype

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    return Handler
