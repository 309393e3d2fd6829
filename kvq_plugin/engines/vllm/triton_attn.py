"""TRITON_ATTN with kvq's cache write."""

import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from kvq_plugin.engines.vllm.writer import Fp8Writer


class KvqTritonAttentionImpl(Fp8Writer, TritonAttentionImpl):
    stock_class = TritonAttentionImpl

    def stored_dtype(self) -> torch.dtype:
        # This backend reads every FP8 cache in the platform's format, even under fp8_e5m2.
        dtype: torch.dtype = self.fp8_dtype
        return dtype


class KvqTritonAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonAttentionImpl]:
        return KvqTritonAttentionImpl
