"""One value that describes a paged cache to the attention and shaping ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import VECTOR_SCALE_DTYPE, CacheFormat, K, V
from kvq_plugin.formats.fp8 import format_of
from kvq_plugin.formats.registry import BY_ID
from kvq_plugin.formats.rounding import narrow
from kvq_plugin.ops.cache.checks import check_cache_dims
from kvq_plugin.ops.checks import require_one_device

# An op's schema has no structs, so these are the cache's arguments in it.
SCHEMA = (
    "int format_id, Tensor{k} key_cache, Tensor{v} value_cache, Tensor k_scale, Tensor v_scale, "
    "Tensor{s}? vector_scales"
)
READ_SCHEMA = SCHEMA.format(k="", v="", s="")
_WORD_BYTES = 4


class PagedCache(NamedTuple):
    """The codes are [pages, page_size, heads, bytes], or [slots, heads, bytes], in any strides."""

    format: CacheFormat
    key: Tensor
    value: Tensor
    k_scale: Tensor  # fp32, with one element or one for each head
    v_scale: Tensor
    vector_scales: Tensor | None = None  # as the codes, but [..., heads, K or V]
    is_latent: bool = False  # MLA: V is a view of K's first channels, and each byte is read once.

    @classmethod
    def of_latent(cls, rows: Tensor, latent_size: int, scale: Tensor) -> "PagedCache":
        """`rows` is the FP8 cache of `write_mla`."""
        key, format = rows.unsqueeze(-2), format_of(rows.dtype, "cache")
        return cls(format, key, key[..., :latent_size], scale, scale, is_latent=True)

    @classmethod
    def empty(
        cls,
        format: CacheFormat,
        slots: tuple[int, ...],
        key: Tensor,
        value: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
    ) -> "PagedCache":
        """For rows like `key` and `value`, [tokens, heads, head_size]."""
        shape = (*slots, key.shape[1])
        key_codes, value_codes = (
            x.new_empty((*shape, x.shape[-1] // format.values_per_byte), dtype=format.dtype)
            for x in (key, value)
        )
        pairs = None
        if format.has_vector_scales:
            pairs = key.new_empty((*shape, 2), dtype=VECTOR_SCALE_DTYPE)
        return cls(format, key_codes, value_codes, k_scale, v_scale, pairs)

    @classmethod
    def from_arguments(cls, format_id: int, *tensors: Any) -> "PagedCache":
        return cls(BY_ID[format_id], *tensors)

    def arguments(self) -> tuple[Any, ...]:
        return (self.format.id, *self[1:-1])

    def codes(self, side: int) -> Tensor:
        return self.value if side == V else self.key

    def scale(self, side: int) -> Tensor:
        """[heads or 1, 1]."""
        return (self.v_scale if side == V else self.k_scale).reshape(-1, 1)

    def head_shape(self, side: int) -> tuple[int, int]:
        *_, heads, size = self.codes(side).shape
        return heads, size * self.format.values_per_byte

    @property
    def page_size(self) -> int:
        return self.key.shape[1] if self.key.dim() == 4 else 1

    def codes_at(self, side: int, slots: Tensor) -> Tensor:
        return self._at(self.codes(side).view(torch.uint8), slots)

    def read(self, side: int, slots: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """K or V, [slots, heads, head_size], in plain PyTorch."""
        pairs = self.vector_scales
        vector_scale = None if pairs is None else self._at(pairs, slots)[..., side, None]
        rows = self.format.read(self.codes_at(side, slots), vector_scale, self.scale(side), side)
        return narrow(rows, dtype)

    def check(self) -> None:
        """That the tensors hold the format. csrc/bindings/paged_cache.h makes the same checks."""
        check_cache_dims(self.key, "key_cache")
        check_cache_dims(self.value, "value_cache")
        if (self.vector_scales is not None) != self.format.has_vector_scales:
            raise ValueError("vector scales must be given exactly where the format has them")
        if self.vector_scales is not None:
            self._check_words(self.vector_scales)
        elif format_of(self.key.dtype, "key_cache") != self.format:
            raise ValueError("key_cache must have the dtype of its format")

    def _check_words(self, pairs: Tensor) -> None:
        """`steps` is the vector scales' name in the public API."""
        require_one_device({"key_cache": self.key, "value_cache": self.value, "steps": pairs})
        if self.key.dtype != self.format.dtype:
            raise ValueError("with steps, key_cache must be uint8 [slots, heads, head_size / 2]")
        if cause := self.format.head_size_problem(self.head_shape(K)[1]):
            raise ValueError(cause)
        if _layout(self.key) != _layout(self.value):
            raise ValueError("value_cache must have the dtype, shape and strides of key_cache")
        if (pairs.dtype, pairs.shape) != (VECTOR_SCALE_DTYPE, (*self.key.shape[:-1], 2)):
            raise ValueError(
                "steps must be float16, with a pair for each slot and head of key_cache"
            )
        if not pairs.numel():
            raise ValueError(f"a {self.format.name} cache must have a slot")
        for name, rows in (("key_cache", self.key), ("steps", pairs)):
            *_, (*outer, inner) = _layout(rows)
            if inner != 1 or any(stride * rows.itemsize % _WORD_BYTES for stride in outer):
                raise ValueError(f"each head of {name} must be whole, aligned words of 4 bytes")

    def _at(self, tensor: Tensor, slots: Tensor) -> Tensor:
        paged = tensor if tensor.dim() == 4 else tensor[:, None]
        return paged[slots // self.page_size, slots % self.page_size]


def _layout(rows: Tensor) -> tuple[torch.dtype, torch.Size, list[int]]:
    dims = zip(rows.shape, rows.stride(), strict=True)
    return rows.dtype, rows.shape, [stride if size > 1 else 0 for size, stride in dims]
