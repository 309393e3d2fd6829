"""Replaces the cache write of a vLLM attention implementation."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.vllm import patches
from kvq_plugin.engines.vllm.formats import CACHE_DTYPES
from kvq_plugin.errors import InputError
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.ops import kernels
from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.checks import FLOAT_DTYPES
from kvq_plugin.runtime.engine_layer import LayerHooks
from kvq_plugin.runtime.obstacles import cannot_have_format, cannot_shape_a_call
from kvq_plugin.shaping.op import write_shaped_kv

logger = init_logger("vllm.kvq")

CACHELESS_ATTENTION = ("encoder", "encoder_only")


def platform_obstacle() -> str | None:
    """Why the stock write is the better choice on this machine, or None."""
    if current_platform.is_cuda():
        return kernels.obstacle(torch.device("cuda"))
    if current_platform.device_type in ("cpu", ""):
        return None  # The reference is the CPU path.
    return f"kvq has no kernels for {current_platform.device_name}"


class BypassUnlessQuantized:
    """For `supports_kv_cache_update_bypass`. A model that uses that hides K and V from kvq."""

    def __get__(self, *_: object) -> bool:
        config = get_current_vllm_config_or_none()
        return config is not None and config.cache_config.cache_dtype not in CACHE_DTYPES


class CacheWriter:
    """Mixed in before `stock_class`."""

    stock_class: ClassVar[Any]
    head_size: int
    kv_cache_dtype: str
    supports_quant_query_input: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Other caches get the stock class itself: some models test for it by identity.
        if "stock_class" in vars(cls) and (args or kwargs):
            dtype = cls.arguments_of(*args, **kwargs).get("kv_cache_dtype", "")
            change = patches.problem_in(cls.writing_class(), patches.WRITE)
            if change and dtype in ADDED:
                raise InputError(cannot_have_format("this model", ADDED[dtype], change))
            if change or dtype not in CACHE_DTYPES:
                return cls.stock_class(*args, **kwargs)
        return super().__new__(cls)

    @classmethod
    def arguments_of(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The constructor's, by name."""
        signatures = (inspect.signature(one.__init__) for one in cls.writing_class().__mro__)
        named = next(one for one in signatures if "kv_cache_dtype" in one.parameters)
        bound = named.bind(None, *args, **kwargs)
        return dict(list(bound.arguments.items())[1:])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kvq = LayerHooks(logger.warning_once)
        self.kvq_writes = (
            getattr(self.writing_impl, "attn_type", None) not in CACHELESS_ATTENTION
            and self.writing_impl.kv_sharing_target_layer_name is None
            and platform_obstacle() is None
        )

    @classmethod
    def writing_class(cls) -> Any:
        """The class of `writing_impl`."""
        return cls.stock_class

    @property
    def writing_impl(self) -> Any:
        """The implementation that has the stock write, and keeps the layer's settings."""
        return self

    def cache_format(self) -> CacheFormat:
        """The format in which this backend's attention reads the cache."""
        return CACHE_DTYPES[self.kv_cache_dtype]

    def do_kv_cache_update(
        self,
        layer: Any,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        *args: Any,
        **options: Any,
    ) -> None:
        unknown = (args or options) and in_use(*args, **options)
        if self.kvq.tables and unknown:
            raise cannot_shape_a_call(layer.layer_name, f"vLLM writes with {unknown[0]}")
        if self.kvq.tables:
            return  # The layer's forward pass writes, once Q is there too.
        is_plain = not unknown and key.dtype in FLOAT_DTYPES and value.dtype == key.dtype
        if self.kvq_writes and is_plain:
            cache, scales = self.paged_cache(layer, kv_cache), (layer._k_scale, layer._v_scale)
            write_kv(
                key, value, cache.key, cache.value, slot_mapping, *scales, stats=self.kvq.stats
            )
            self.kvq.was_written = True
            return
        if self.kvq_writes:
            given = unknown[0] if unknown else f"K of {key.dtype} and V of {value.dtype}"
            self.kvq.warn(f"kvq leaves some writes to vLLM: they come with {given}.")
        arguments = (layer, key, value, kv_cache, slot_mapping, *args)
        self.stock_class.do_kv_cache_update(self, *arguments, **options)

    def attends_with_fp8_query(self, attn_metadata: Any) -> bool:
        return self.supports_quant_query_input

    def shape_and_attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if key is None or value is None:
            raise cannot_shape_a_call(layer.layer_name, "the model writes its cache")
        self.kvq.was_written = self.kvq.was_shaped = True
        query_dtype = self.cache_format().dtype if self.supports_quant_query_input else query.dtype
        slots = get_forward_context().slot_mapping.get(layer.layer_name)
        if attn_metadata is None or self.kvq.tables is None:
            query = torch.zeros_like(query, dtype=query_dtype)  # a run that only measures memory
        elif slots is None:
            raise cannot_shape_a_call(
                layer.layer_name, "vLLM attends without a slot mapping for it"
            )
        else:
            query = write_shaped_kv(
                query, key, value, self.paged_cache(layer, kv_cache), slots, self.kvq.tables,
                query_dtype=query_dtype, round_query=self.attends_with_fp8_query(attn_metadata),
                stats=self.kvq.stats,
            )  # fmt: skip
        arguments = (layer, query, key, value, kv_cache, attn_metadata, *args)
        return self.stock_class.forward(self, *arguments, **kwargs)

    def paged_cache(self, layer: Any, kv_cache: Tensor) -> PagedCache:
        format = self.cache_format()
        key, value, vector_scales = format.split_pages(kv_cache, self.head_size)
        return PagedCache(format, key, value, layer._k_scale, layer._v_scale, vector_scales)
