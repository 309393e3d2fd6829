"""TRITON_FLASH_ATTN with kvq's cache write and, where the plan says so, kvq's attention."""

from vllm.v1.attention.backends.triton_flash_attn import TritonFlashAttentionBackend

from kvq_plugin.engines.vllm.attention import AddedFormats
from kvq_plugin.engines.vllm.composite import CompositeImpl
from kvq_plugin.engines.vllm.metadata import BatchBuilder

_StockImpl = TritonFlashAttentionBackend.get_impl_cls()
_StockBuilder = TritonFlashAttentionBackend.get_builder_cls()


class KvqTritonFlashAttentionImpl(CompositeImpl, _StockImpl):  # type: ignore[misc, valid-type]
    stock_class = _StockImpl


class KvqMetadataBuilder(BatchBuilder, _StockBuilder):  # type: ignore[misc, valid-type]
    pass


class KvqTritonFlashAttentionBackend(AddedFormats, TritonFlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonFlashAttentionImpl]:
        return KvqTritonFlashAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
