"""TRITON_ATTN with kvq's cache write and, where the plan says so, kvq's attention."""

from vllm.v1.attention.backends import triton_attn

from kvq_plugin.engines.vllm.attention import AddedFormats, AttentionImpl
from kvq_plugin.engines.vllm.metadata import BatchBuilder
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.registry import ADDED


class ReadsPlatformFormat(AttentionImpl):
    """Triton reads every FP8 cache in the platform's format, even under fp8_e5m2."""

    def cache_format(self) -> CacheFormat:
        return ADDED.get(self.kv_cache_dtype) or format_of(self.writing_impl.fp8_dtype)


class KvqTritonAttentionImpl(ReadsPlatformFormat, triton_attn.TritonAttentionImpl):
    stock_class = triton_attn.TritonAttentionImpl


class KvqMetadataBuilder(BatchBuilder, triton_attn.TritonAttentionMetadataBuilder):
    pass


class KvqTritonAttentionBackend(AddedFormats, triton_attn.TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonAttentionImpl]:
        return KvqTritonAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
