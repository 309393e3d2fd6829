"""FLASHINFER with kvq's cache write."""

from typing import Any

from vllm.v1.attention.backends.flashinfer import FlashInferBackend, FlashInferImpl

from kvq_plugin.engines.vllm.writer import Fp8Writer


class KvqFlashInferImpl(Fp8Writer, FlashInferImpl):
    stock_class = FlashInferImpl

    def attends_with_fp8_query(self, attn_metadata: Any) -> bool:
        # It may cast Q itself, for the prefill alone. The cast keeps what is already rounded.
        dtypes = (attn_metadata.q_data_type_prefill, attn_metadata.q_data_type_decode)
        return self.supports_quant_query_input or self.stored_dtype() in dtypes


class KvqFlashInferBackend(FlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashInferImpl]:
        return KvqFlashInferImpl
