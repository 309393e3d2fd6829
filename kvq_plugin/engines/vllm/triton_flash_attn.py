"""TRITON_FLASH_ATTN with kvq's cache write."""

from vllm.v1.attention.backends.triton_flash_attn import TritonFlashAttentionBackend

from kvq_plugin.engines.vllm.composite import CompositeWriter

_StockImpl = TritonFlashAttentionBackend.get_impl_cls()


class KvqTritonFlashAttentionImpl(CompositeWriter, _StockImpl):  # type: ignore[misc, valid-type]
    stock_class = _StockImpl


class KvqTritonFlashAttentionBackend(TritonFlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonFlashAttentionImpl]:
        return KvqTritonFlashAttentionImpl
