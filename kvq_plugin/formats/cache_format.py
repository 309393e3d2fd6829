"""What the rest of kvq may know of a cache format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

K, V = range(2)  # the sides of a cache
VECTOR_SCALE_DTYPE = torch.float16


@dataclass(frozen=True, kw_only=True)
class CacheFormat(ABC):
    """A vector is one head's K or V of one token. A `scale` is the layer's, [heads or 1, 1]."""

    name: str  # in the status, and as --kv-cache-dtype where kvq adds it to the engines
    id: int  # its FormatId in csrc/formats/format.h
    dtype: torch.dtype  # of a cache tensor
    max: float  # the largest magnitude at a scale of 1
    scale_factor: float = 1.0  # turns a profile's scale, which is always E4M3's, into its own

    label: ClassVar[str]  # in a sentence
    bits: ClassVar[int]  # of one value's code. The recent window has twice as many.
    input_dtypes: ClassVar[tuple[torch.dtype, ...]]  # that its write takes
    has_vector_scales: ClassVar[bool] = False  # one for each vector, under the layer's scale
    is_uniform: ClassVar[bool] = False  # Its levels are evenly spaced, unlike a float's.
    is_native: ClassVar[bool] = True  # The engines' kernels read it, and not only kvq's.
    needs_profile: ClassVar[bool] = False  # one that was fitted for it
    needs_window: ClassVar[bool] = False  # for every request, where FP8 only gains from one
    layout_version: ClassVar[int | None] = None  # of a layout that kvq defines

    @property
    def range_dtype(self) -> torch.dtype:
        """The FP8 dtype with its range."""
        return self.dtype if self.is_native else torch.float8_e4m3fn

    @property
    def min_scale(self) -> float:
        """The floor of a dynamic scale, which keeps it positive when the input is all zeros."""
        return 1 / (self.max * 512)

    @property
    def values_per_byte(self) -> int:
        return 8 // self.bits

    def bytes_per_head(self, head_size: int) -> int:
        """Of one vector."""
        return head_size * self.bits // 8 + self.has_vector_scales * VECTOR_SCALE_DTYPE.itemsize

    def head_size_problem(self, head_size: int) -> str | None:
        """Why it cannot hold such heads."""
        return None

    @abstractmethod
    def split_pages(self, pages: Tensor, head_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """K's codes, V's codes and the vector scales, each [pages, tokens, heads, ...].

        `pages` is bytes, [pages, heads, tokens, bytes of K and V], as vLLM allocates them.
        """

    @abstractmethod
    def normalize(self, rows: Tensor, scale: Tensor, side: int) -> Tensor:
        """Rows as the format holds them before rounding, in fp32."""

    @abstractmethod
    def read(self, codes: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int) -> Tensor:
        """The cached rows, in fp32."""

    @abstractmethod
    def encode_recent(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Normalised rows as the recent window stores them: two planes, and any vector scales."""

    @abstractmethod
    def read_recent(
        self, low: Tensor, high: Tensor, vector_scale: Tensor | None, scale: Tensor, side: int
    ) -> Tensor:
        """The window's rows, in fp32."""

    def as_recent(self, rows: Tensor, scale: Tensor, side: int) -> Tensor:
        """What the window keeps of the rows, in fp32."""
        return self.read_recent(*self.encode_recent(self.normalize(rows, scale, side)), scale, side)
