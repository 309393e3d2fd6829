"""FLASH_ATTN with kvq's cache write and, where the plan says so, kvq's attention."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from kvq_plugin.engines.patch import in_use
from kvq_plugin.engines.vllm import kvq4
from kvq_plugin.engines.vllm.metadata import KvqMetadataBuilder
from kvq_plugin.engines.vllm.writer import CACHELESS_ATTENTION, BypassUnlessQuantized, Fp8Writer
from kvq_plugin.formats.kvq4 import NAME as KVQ4_NAME
from kvq_plugin.ops.attention.prefill import Call
from kvq_plugin.runtime.obstacles import cannot_have_kvq4, to_attending_a_call
from kvq_plugin.runtime.reader import LayerReader, Softmax
from kvq_plugin.shaping.op import write_shaped_kv


class KvqFlashAttentionImpl(Fp8Writer, FlashAttentionImpl):
    stock_class = FlashAttentionImpl
    kvq_reader: LayerReader
    kvq_cast_query: Any = None  # the layer's rounding of Q to FP8, which it no longer does itself

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Prefill is in 16 bits, for which vLLM may choose another version than for an FP8 cache.
        self.prefill_version = flash_attn.get_flash_attn_version(
            head_size=self.head_size, has_sinks=self.sinks is not None
        )

    @classmethod
    def class_for(cls, cache_dtype: str) -> Any:
        return Kvq4FlashAttentionImpl if cache_dtype == KVQ4_NAME else cls

    @property
    def keys_seen(self) -> int | None:
        """The sliding window, the query's own token included."""
        earlier: int = self.sliding_window[0]
        return earlier + 1 if earlier >= 0 else None

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *args: Any,
        **options: Any,
    ) -> Any:
        batch = getattr(attn_metadata, "kvq_batch", None)
        cause = to_attending_a_call(
            writes_cache=key is not None and value is not None,
            rounds_query=query.itemsize < 2,
            options=in_use(*args, **options) if batch else ["a mask that is not causal"],
        )
        if cause or batch is None or key is None or value is None:
            if attn_metadata is not None:  # Otherwise the run only measures memory.
                self._fall_back(layer, cause or "")
            call = (key, value, kv_cache, attn_metadata, output, *args)
            return self._attend_as_stock(layer, query, *call, **options)

        caches, steps = self._parts(kv_cache)
        scales = (layer._k_scale, layer._v_scale)
        if self.kvq_tables:
            self.kvq_was_called = True
            unrounded = key.new_empty(key.shape)
            query = write_shaped_kv(
                query, key, value, *caches, batch.slots, *scales, self.kvq_tables,
                query_dtype=query.dtype, round_query=False, stats=self.kvq_stats,
                key_copy=unrounded, steps=steps,
            )  # fmt: skip
            key = unrounded
        softmax = Softmax(self.scale, self.keys_seen, self.logits_soft_cap or None, self.sinks)
        self.kvq_reader.attend(
            query, key, value, output, caches, scales, softmax, batch, self._prefill, steps
        )
        return output

    def _parts(self, kv_cache: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
        return self._caches(kv_cache), None

    def _prefill(
        self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, call: Call
    ) -> Tensor:
        log_sum_exps: Tensor = flash_attn.flash_attn_varlen_func(
            q=query,
            k=key,
            v=value,
            out=output,
            cu_seqlens_q=call.query_starts,
            cu_seqlens_k=call.key_starts,
            max_seqlen_q=call.most_queries,
            max_seqlen_k=call.most_keys,
            softmax_scale=self.scale,
            causal=call.is_causal,
            window_size=list(self.sliding_window),
            softcap=self.logits_soft_cap,
            s_aux=self.sinks if call.is_causal else None,
            fa_version=self.prefill_version,
            return_softmax_lse=True,
        )[1]
        return log_sum_exps

    def _fall_back(self, layer: Any, cause: str) -> None:
        """For what only a step shows, such as its mask."""
        self.kvq_warn(f"kvq leaves some steps to vLLM's kernel: {cause}.")
        self.kvq_reader.fall_back(cause)

    def _attend_as_stock(self, layer: Any, query: Tensor, *call: Any, **options: Any) -> Any:
        if self.kvq_tables:
            return self.shape_and_attend(layer, query, *call, **options)
        _, _, _, attn_metadata, *_ = call
        if self.kvq_cast_query is not None and attn_metadata is not None and query.itemsize > 1:
            query = self.kvq_cast_query(query.flatten(1), layer._q_scale)[0].view(query.shape)
        return self.stock_class.forward(self, layer, query, *call, **options)


class Kvq4FlashAttentionImpl(KvqFlashAttentionImpl):
    """vLLM's kernel serves only prefill here, in 16 bits. It never sees the cache."""

    stock_class = FlashAttentionImpl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The stock class refuses a dtype that its kernel cannot read.
        super().__init__(**self.arguments_of(*args, **kwargs) | {"kv_cache_dtype": "auto"})
        self.supports_quant_query_input = False
        if self.attn_type not in CACHELESS_ATTENTION:
            self.kv_cache_dtype = KVQ4_NAME

    def _parts(self, kv_cache: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
        key_cache, value_cache, steps = kvq4.parts_of(kv_cache, self.head_size)
        return (key_cache, value_cache), steps

    def _fall_back(self, layer: Any, cause: str) -> None:
        raise RuntimeError(cannot_have_kvq4(layer.layer_name, cause))

    def _attend_as_stock(self, layer: Any, query: Tensor, *call: Any, **options: Any) -> Any:
        _, _, _, _, output, *_ = call
        return output.fill_(0)  # a run that only measures memory


class KvqFlashAttentionBackend(FlashAttentionBackend):
    supports_kv_cache_update_bypass = BypassUnlessQuantized()

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype == KVQ4_NAME or bool(super().supports_kv_cache_dtype(kv_cache_dtype))

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: Any, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> Any:
        """kvq's plan says what kvq4 cannot serve, with the remedy."""
        as_read = "auto" if kv_cache_dtype == KVQ4_NAME else kv_cache_dtype
        return super().supports_combination(head_size, dtype, as_read, *others, **named)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return kvq4.sized(spec)

    @staticmethod
    def get_impl_cls() -> type[KvqFlashAttentionImpl]:
        return KvqFlashAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
