"""Gives a vLLM backend kvq's attention. It needs nothing of the backend but its cache."""

from typing import Any

from torch import Tensor

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.vllm import formats
from kvq_plugin.engines.vllm.writer import CACHELESS_ATTENTION, BypassUnlessQuantized, CacheWriter
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.ops.attention.softmax import Softmax

NOT_CAUSAL = "a mask that is not causal"  # what a step without a `kvq_batch` attends with


class AttentionImpl(CacheWriter):
    """Mixed in before `stock_class`. `attend` replaces `forward` where the plan says so."""

    kvq_cast_query: Any = None  # the layer's rounding of Q to FP8, which it no longer does itself
    stock_refusal: str | None = None  # why the stock class does not take this cache on this card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = self.kvq_arguments = self.arguments_of(*args, **kwargs)
        cache_dtype = arguments["kv_cache_dtype"]
        if cache_dtype in ADDED:
            self.stock_refusal = f"it has no kernel for {cache_dtype}"
        else:
            try:
                super().__init__(*args, **kwargs)
                return
            except (ValueError, NotImplementedError) as error:
                self.stock_refusal = str(error)
        super().__init__(**arguments | {"kv_cache_dtype": "auto"})
        self.supports_quant_query_input = False
        if getattr(self.writing_impl, "attn_type", None) not in CACHELESS_ATTENTION:
            self.kv_cache_dtype = cache_dtype

    def fused_output_quant_supported(self, quant_key: Any) -> Any:
        stock: Any = super()
        return self.kvq.attention is None and stock.fused_output_quant_supported(quant_key)

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *args: Any,
        **options: Any,
    ) -> Any:
        """A model that writes the cache itself passes None for `key` and `value`."""
        attention, is_shaped = self.kvq.attention, self.kvq.tables is not None
        assert attention
        assert self.kvq.kernels
        if is_shaped:
            self.kvq.was_written = self.kvq.was_shaped = True
        if attn_metadata is None:
            return output.fill_(0)  # a run that only measures memory
        batch: Any = getattr(attn_metadata, "kvq_batch", None)
        if attention.accepts(
            query,
            writes_cache=key is not None and value is not None,
            options=in_use(*args, **options) if batch else [NOT_CAUSAL],
        ):
            attention.forward(
                query, key, value, output, self.paged_cache(layer, kv_cache), softmax_of(layer),
                batch, self.kvq.kernels, is_written=not is_shaped,
            )  # fmt: skip
            return output

        if self.stock_refusal:
            cause = f"{attention.fallback_reason}. Nor can vLLM: {self.stock_refusal}"
            raise RuntimeError(f"kvq cannot attend in {layer.layer_name}: {cause}")
        others: Any = (key, value, kv_cache, attn_metadata, output, *args)
        if is_shaped:
            return self.shape_and_attend(layer, query, *others, **options)
        if self.kvq_cast_query is not None and query.itemsize > 1:
            query = self.kvq_cast_query(query.flatten(1), layer._q_scale)[0].view(query.shape)
        return self.stock_class.forward(self, layer, query, *others, **options)


class AddedFormats:
    """Mixed in before a backend that has kvq's attention. The plan refuses what it cannot serve."""

    supports_kv_cache_update_bypass = BypassUnlessQuantized()

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> Any:
        stock: Any = super()
        return stock.supports_kv_cache_dtype(formats.as_stock_reads(kv_cache_dtype))

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: Any, kv_cache_dtype: str | None, *args: Any, **options: Any
    ) -> Any:
        stock: Any = super()
        as_read = formats.as_stock_reads(kv_cache_dtype)
        return stock.supports_combination(head_size, dtype, as_read, *args, **options)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        stock: Any = super()
        return formats.sized(stock.customize_spec(spec))


def softmax_of(layer: Any) -> Softmax:
    impl = getattr(layer.impl, "writing_impl", layer.impl)
    return Softmax(
        impl.scale,
        getattr(layer, "sliding_window", None),
        getattr(impl, "logits_soft_cap", None) or None,
        getattr(impl, "sinks", None),
        vars(layer).get("attention_chunk_size"),
    )
