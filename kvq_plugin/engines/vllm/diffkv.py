"""The backends for V heads of another size than K's, with kvq's cache write and attention."""

from typing import Any

from vllm.v1.attention.backends import flash_attn_diffkv, triton_attn_diffkv

from kvq_plugin.engines.vllm import flash_attn
from kvq_plugin.engines.vllm.attention import AddedFormats, AttentionImpl
from kvq_plugin.engines.vllm.metadata import BatchBuilder
from kvq_plugin.engines.vllm.triton_attn import ReadsPlatformFormat


class _DiffKV(AddedFormats):
    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """The stock code reads it from its own class."""
        stock: Any = next(one for one in cls.__mro__ if "head_size_v" in vars(one))
        stock.set_head_size_v(head_size_v)


class KvqFlashAttentionDiffKVImpl(AttentionImpl, flash_attn_diffkv.FlashAttentionDiffKVImpl):
    stock_class = flash_attn_diffkv.FlashAttentionDiffKVImpl


class KvqFlashAttentionDiffKVBackend(_DiffKV, flash_attn_diffkv.FlashAttentionDiffKVBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqFlashAttentionDiffKVImpl]:
        return KvqFlashAttentionDiffKVImpl

    @staticmethod
    def get_builder_cls() -> type[flash_attn.KvqMetadataBuilder]:
        return flash_attn.KvqMetadataBuilder


class KvqTritonAttentionDiffKVImpl(
    ReadsPlatformFormat, triton_attn_diffkv.TritonAttentionDiffKVImpl
):
    stock_class = triton_attn_diffkv.TritonAttentionDiffKVImpl


class KvqMetadataBuilder(BatchBuilder, triton_attn_diffkv.TritonAttentionDiffKVMetadataBuilder):
    pass


class KvqTritonAttentionDiffKVBackend(_DiffKV, triton_attn_diffkv.TritonAttentionDiffKVBackend):
    @staticmethod
    def get_impl_cls() -> type[KvqTritonAttentionDiffKVImpl]:
        return KvqTritonAttentionDiffKVImpl

    @staticmethod
    def get_builder_cls() -> type[KvqMetadataBuilder]:
        return KvqMetadataBuilder
