"""FLASHINFER with kvq's cache write and, where the plan says so, kvq's attention."""

from typing import Any

import torch
from vllm.v1.attention.backends.flashinfer import (
    FlashInferBackend,
    FlashInferImpl,
    FlashInferMetadataBuilder,
)

from kvq_plugin.engines.vllm.attention import AddedFormats, AttentionImpl
from kvq_plugin.engines.vllm.metadata import BatchBuilder


def query_dtypes(attn_metadata: Any) -> tuple[torch.dtype, torch.dtype]:
    """FlashInfer may cast Q itself, for the prefill alone. That keeps what is already rounded."""
    return attn_metadata.q_data_type_prefill, attn_metadata.q_data_type_decode


class KvqFlashInferImpl(AttentionImpl, FlashInferImpl):
    stock_class = FlashInferImpl

    def attends_with_fp8_query(self, attn_metadata: Any) -> bool:
        return self.supports_quant_query_input or self.cache_format().dtype in query_dtypes(
            attn_metadata
        )


class KvqMetadataBuilder(BatchBuilder, FlashInferMetadataBuilder):
    pass


class KvqFlashInferBackend(AddedFormats, FlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashInferImpl]:
        return KvqFlashInferImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
