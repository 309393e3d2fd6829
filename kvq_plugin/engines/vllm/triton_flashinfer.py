"""TRITON_FLASHINFER with kvq's cache write and, where the plan says so, kvq's attention."""

from typing import Any

from vllm.v1.attention.backends.triton_flashinfer import TritonFlashInferBackend

from kvq_plugin.engines.vllm.attention import AddedFormats
from kvq_plugin.engines.vllm.composite import CompositeImpl
from kvq_plugin.engines.vllm.flashinfer import query_dtypes
from kvq_plugin.engines.vllm.metadata import BatchBuilder

_StockImpl = TritonFlashInferBackend.get_impl_cls()
_StockBuilder = TritonFlashInferBackend.get_builder_cls()


class KvqTritonFlashInferImpl(CompositeImpl, _StockImpl):  # type: ignore[misc, valid-type]
    stock_class = _StockImpl

    def attends_with_fp8_query(self, attn_metadata: Any) -> bool:
        is_flashinfer = self.get_impl_for_metadata(attn_metadata) is self.causal_impl
        return self.supports_quant_query_input or (
            is_flashinfer and self.cache_format().dtype in query_dtypes(attn_metadata)
        )


class KvqMetadataBuilder(BatchBuilder, _StockBuilder):  # type: ignore[misc, valid-type]
    pass


class KvqTritonFlashInferBackend(AddedFormats, TritonFlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonFlashInferImpl]:
        return KvqTritonFlashInferImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
