"""FLASHINFER with kvq's cache write."""

from vllm.v1.attention.backends.flashinfer import FlashInferBackend, FlashInferImpl

from kvq_plugin.engines.vllm.writer import Fp8Writer


class KvqFlashInferImpl(Fp8Writer, FlashInferImpl):
    stock_class = FlashInferImpl


class KvqFlashInferBackend(FlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashInferImpl]:
        return KvqFlashInferImpl
