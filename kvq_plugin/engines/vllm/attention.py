"""Gives a vLLM backend kvq's attention. The backend adds a prefill kernel, and nothing else."""

from typing import Any

from torch import Tensor

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.vllm import formats
from kvq_plugin.engines.vllm.writer import CACHELESS_ATTENTION, BypassUnlessQuantized, CacheWriter
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.ops.attention.prefill import Kernel
from kvq_plugin.ops.attention.softmax import Softmax


class AttentionImpl(CacheWriter):
    """Mixed in before `stock_class`. `attend` replaces `forward` where the plan says so."""

    attn_type: str
    scale: float
    sliding_window: tuple[int, int]
    logits_soft_cap: float | None
    sinks: Tensor | None
    prefill_kernel: Kernel
    kvq_cast_query: Any = None  # the layer's rounding of Q to FP8, which it no longer does itself

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = self.arguments_of(*args, **kwargs)
        if (cache_dtype := arguments.get("kv_cache_dtype")) not in ADDED:
            super().__init__(*args, **kwargs)
            return
        # The stock class refuses a dtype that its kernel cannot read.
        super().__init__(**arguments | {"kv_cache_dtype": formats.as_stock_reads(cache_dtype)})
        self.supports_quant_query_input = False
        if self.attn_type not in CACHELESS_ATTENTION:
            self.kv_cache_dtype = str(cache_dtype)

    @property
    def keys_seen(self) -> int | None:
        """The sliding window, the query's own token included."""
        earlier, _ = self.sliding_window
        return earlier + 1 if earlier >= 0 else None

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
        if is_shaped:
            self.kvq.was_written = self.kvq.was_shaped = True
        if attn_metadata is None:
            return output.fill_(0)  # a run that only measures memory
        batch: Any = getattr(attn_metadata, "kvq_batch", None)
        if attention.accepts(
            query,
            writes_cache=key is not None and value is not None,
            options=in_use(*args, **options) if batch else ["a mask that is not causal"],
        ):
            softmax = Softmax(self.scale, self.keys_seen, self.logits_soft_cap or None, self.sinks)
            attention.forward(
                query, key, value, output, self.paged_cache(layer, kv_cache), softmax, batch,
                self.prefill_kernel, is_written=not is_shaped,
            )  # fmt: skip
            return output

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
        return formats.sized(spec)
