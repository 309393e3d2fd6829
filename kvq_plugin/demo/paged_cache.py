"""A transformers cache layer for one sequence, stored as an engine would store it."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from kvq_plugin.ops.kv_cache import read_kv, write_kv
from kvq_plugin.ops.quantize import compute_scale

BLOCK_SIZE = 16
HEADROOM = 2.0


class PagedFp8Layer(DynamicLayer):
    """Keeps K and V only as FP8 bytes, in shuffled pages. The prompt sets the scales."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._blocks = math.ceil(max_tokens / BLOCK_SIZE)
        self._length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        _, heads, _, head_size = key_states.shape
        device = key_states.device
        shape = (self._blocks, BLOCK_SIZE, heads, head_size)
        self._key_cache = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        self._value_cache = torch.empty_like(self._key_cache)
        self._scales = (
            compute_scale(key_states) * HEADROOM,
            compute_scale(value_states) * HEADROOM,
        )
        pages = torch.randperm(self._blocks, device=device)
        self._slots = (
            pages[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)
        ).ravel()
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
        key, value = key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)
        start, self._length = self._length, self._length + len(key)
        caches = (self._key_cache, self._value_cache)
        write_kv(key, value, *caches, self._slots[start : self._length], *self._scales)
        key, value = read_kv(*caches, self._slots[: self._length], *self._scales, key.dtype)
        return key.transpose(0, 1)[None], value.transpose(0, 1)[None]

    def get_seq_length(self) -> int:
        return self._length

    def bytes_per_token(self) -> int:
        return (self._key_cache.nbytes + self._value_cache.nbytes) // len(self._slots)
