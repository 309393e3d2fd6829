"""TRITON_ATTN with kvq's cache write."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from kvq_plugin.engines.vllm.writer import CacheWriter
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import format_of


class KvqTritonAttentionImpl(CacheWriter, TritonAttentionImpl):
    stock_class = TritonAttentionImpl

    def cache_format(self) -> CacheFormat:
        # This backend reads every FP8 cache in the platform's format, even under fp8_e5m2.
        return format_of(self.fp8_dtype)


class KvqTritonAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonAttentionImpl]:
        return KvqTritonAttentionImpl
