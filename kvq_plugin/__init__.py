"""Fast, exact FP8 KV cache kernels for LLM servers.

The names listed here are the public API. Importing them loads no engine, server or model code.
"""

from kvq_plugin.ops.kv_cache import downcast_fp8, read_kv, write_kv
from kvq_plugin.ops.quantize import compute_scale, dequantize, per_tensor_quant_fp8, quantize
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.load import load_profile
from kvq_plugin.profile.profile import Profile
from kvq_plugin.version import __version__

__all__ = [
    "Profile",
    "WriteStats",
    "__version__",
    "compute_scale",
    "dequantize",
    "downcast_fp8",
    "load_profile",
    "per_tensor_quant_fp8",
    "quantize",
    "read_kv",
    "write_kv",
]
