"""FLASH_ATTN with kvq's cache write."""

from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from kvq_plugin.engines.vllm.writer import Fp8Writer


class KvqFlashAttentionImpl(Fp8Writer, FlashAttentionImpl):
    stock_class = FlashAttentionImpl


class KvqFlashAttentionBackend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashAttentionImpl]:
        return KvqFlashAttentionImpl
