"""FLASH_ATTN with kvq's cache write and, where the plan says so, kvq's attention."""

from typing import Any

from vllm.v1.attention.backends import flash_attn

from kvq_plugin.engines.vllm.attention import AddedFormats, AttentionImpl
from kvq_plugin.engines.vllm.metadata import BatchBuilder


class KvqFlashAttentionImpl(AttentionImpl, flash_attn.FlashAttentionImpl):
    stock_class = flash_attn.FlashAttentionImpl


class KvqMetadataBuilder(BatchBuilder, flash_attn.FlashAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.uses_stock_kernel:
            self.aot_schedule = False  # It plans that kernel's launch.

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **options: Any
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, *args, **options)
        # Llama 4's local chunks give a NumPy integer, on which FlashAttention-4 fails.
        metadata.max_query_len = int(metadata.max_query_len)
        return metadata


class KvqFlashAttentionBackend(AddedFormats, flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashAttentionImpl]:
        return KvqFlashAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
