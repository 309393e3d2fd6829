"""What the rest of kvq may know of a cache format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheFormat(ABC):
    dtype: torch.dtype  # of a cache tensor
    bits: int  # of one value's code
    max: float  # the largest magnitude at a scale of 1

    @property
    def min_scale(self) -> float:
        """The floor of a dynamic scale, which keeps it positive when the input is all zeros."""
        return 1 / (self.max * 512)

    def bytes_per_head(self, head_size: int) -> int:
        """Of one token's K, or of its V."""
        return head_size * self.bits // 8

    @abstractmethod
    def encode(self, x: Tensor, scale: Tensor) -> Tensor:
        """The bytes that stand for `x`."""

    @abstractmethod
    def decode(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """The values that `codes` stand for."""
