"""kvq's cache write for a backend that attends with Triton or with another backend, by batch."""

from typing import Any

import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from kvq_plugin.engines.vllm.writer import Fp8Writer


class CompositeWriter(Fp8Writer):
    """Both stock implementations stay inside it. The Triton one has the stock write."""

    general_impl: Any

    @classmethod
    def writing_class(cls) -> Any:
        return TritonAttentionImpl

    @property
    def writing_impl(self) -> Any:
        return self.general_impl

    def stored_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.general_impl.fp8_dtype
        return dtype
