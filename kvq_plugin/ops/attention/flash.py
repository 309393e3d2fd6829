"""What the engines' builds of FlashAttention have in common."""

from typing import Any

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import K
from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import PagedCache

_LARGEST_HEAD = 256  # but in version 4
_UNEQUAL_HEADS = (192, 128)  # the one pair that versions 3 and 4 have on every card


def takes(version: int, key_size: int, value_size: int, dtype: torch.dtype) -> bool:
    if key_size != value_size:
        return dtype.itemsize == 2 and version > 2 and (key_size, value_size) == _UNEQUAL_HEADS
    return dtype.itemsize == 2 and (key_size <= _LARGEST_HEAD or version == 4)


def takes_fp8(key_size: int, value_size: int, dtype: torch.dtype) -> bool:
    """In Q, K and V, with an output of this dtype."""
    return dtype == torch.bfloat16 and key_size == value_size <= _LARGEST_HEAD and not key_size % 16


def options_of(softmax: Softmax) -> dict[str, Any]:
    return {
        "softmax_scale": softmax.scale,
        "window_size": softmax.window_size,
        "softcap": softmax.cap or 0.0,
        "return_softmax_lse": True,
    }


def descales_of(cache: PagedCache, sequences: Sequences) -> dict[str, Tensor]:
    shape = (len(sequences.seq_lens), cache.head_shape(K)[0])
    return {"k_descale": cache.k_scale.expand(shape), "v_descale": cache.v_scale.expand(shape)}
