"""TRITON_MLA with kvq's description of each step, and with an FP8 cache on any card."""

from typing import Any

from vllm.v1.attention.backends.mla import triton_mla

from kvq_plugin.engines.vllm.metadata import LatentBatchBuilder


class KvqTritonMLAImpl(triton_mla.TritonMLAImpl):
    stock_refusal: str | None = None  # why its decode kernel cannot read this cache on this card

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            super().__init__(*args, **options)
        except ValueError as error:
            if not options.get("kv_cache_dtype", "").startswith("fp8"):
                raise
            super().__init__(*args, **options | {"kv_cache_dtype": "auto"})
            self.kv_cache_dtype, self.stock_refusal = options["kv_cache_dtype"], str(error)

    def register_decode_warmup(self, *args: Any, **options: Any) -> None:
        if not self.stock_refusal:
            super().register_decode_warmup(*args, **options)


class KvqMetadataBuilder(LatentBatchBuilder, triton_mla.TritonMLAMetadataBuilder):
    pass


class KvqTritonMLABackend(triton_mla.TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonMLAImpl]:
        return KvqTritonMLAImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
