"""kvq in a backend that attends with Triton or with another backend, by batch."""

from typing import Any

from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from kvq_plugin.engines.vllm.triton_attn import ReadsPlatformFormat


class CompositeImpl(ReadsPlatformFormat):
    """Both stock implementations stay inside it. The Triton one has the stock write."""

    general_impl: Any

    @classmethod
    def writing_class(cls) -> Any:
        return TritonAttentionImpl

    @property
    def writing_impl(self) -> Any:
        return self.general_impl
