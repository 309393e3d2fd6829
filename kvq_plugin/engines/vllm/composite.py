"""kvq's cache write for a backend that attends with Triton or with another backend, by batch."""

from typing import Any

from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from kvq_plugin.engines.vllm.writer import CacheWriter
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import format_of


class CompositeWriter(CacheWriter):
    """Both stock implementations stay inside it. The Triton one has the stock write."""

    general_impl: Any

    @classmethod
    def writing_class(cls) -> Any:
        return TritonAttentionImpl

    @property
    def writing_impl(self) -> Any:
        return self.general_impl

    def cache_format(self) -> CacheFormat:
        return format_of(self.general_impl.fp8_dtype)
