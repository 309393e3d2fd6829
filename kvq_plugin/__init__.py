"""Fast FP8 KV cache kernels for LLM servers.

The names listed here are the public API. The ops need nothing but torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvq_plugin.ops.attention.decode import decode_attention
from kvq_plugin.ops.attention.mla import decode_mla
from kvq_plugin.ops.cache.mla import write_mla
from kvq_plugin.ops.cache.op import downcast_fp8, read_kv, write_kv
from kvq_plugin.ops.cache.paged_append import append_paged_kv_cache
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.matrices.fake_quantize import fake_quantize
from kvq_plugin.ops.matrices.quantize import (
    compute_scale,
    dequantize,
    per_tensor_quant_fp8,
    quantize,
)
from kvq_plugin.version import __version__

if TYPE_CHECKING:
    from kvq_plugin.profile.load import load_profile
    from kvq_plugin.profile.profile import Profile

__all__ = [
    "Profile",
    "WriteStats",
    "__version__",
    "append_paged_kv_cache",
    "compute_scale",
    "decode_attention",
    "decode_mla",
    "dequantize",
    "downcast_fp8",
    "fake_quantize",
    "load_profile",
    "per_tensor_quant_fp8",
    "quantize",
    "read_kv",
    "write_kv",
    "write_mla",
]

_ON_FIRST_USE = {"load_profile": "kvq_plugin.profile.load", "Profile": "kvq_plugin.profile.profile"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_FIRST_USE[name]), name)
