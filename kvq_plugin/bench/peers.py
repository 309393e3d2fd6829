"""The baselines (peers): the kernels of whichever engines are installed."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kvq_plugin.bench.results import SGLANG, VLLM, VLLM_TRITON

Kernel = Callable[..., Any]


@dataclass
class Peers:
    # (key, value, key_cache, value_cache, slots, k_scale, v_scale)
    writers: dict[str, Kernel] = field(default_factory=dict)
    # (x, q, scale, is_static)
    quantizers: dict[str, Kernel] = field(default_factory=dict)
    # (x, q, scale), dynamic
    token_quantizers: dict[str, Kernel] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)


def load_peers() -> Peers:
    peers = Peers()
    for name, load in ((VLLM, _load_vllm), (VLLM_TRITON, _load_triton), (SGLANG, _load_sglang)):
        try:
            load(peers)
        except Exception as error:  # An engine's import can fail in any way.
            peers.missing[name] = f"{type(error).__name__}: {error}"
    return peers


def _with_dtype_argument(write: Kernel) -> Kernel:
    return lambda *tensors: write(*tensors[:5], "fp8", *tensors[5:])


def _load_vllm(peers: Peers) -> None:
    importlib.import_module("vllm._C_stable_libtorch")
    static, dynamic = torch.ops._C.static_scaled_fp8_quant, torch.ops._C.dynamic_scaled_fp8_quant
    peers.writers[VLLM] = _with_dtype_argument(torch.ops._C_cache_ops.reshape_and_cache_flash)
    peers.quantizers[VLLM] = lambda x, q, scale, is_static: (static if is_static else dynamic)(
        q, x, scale
    )
    per_token = torch.ops._C.dynamic_per_token_scaled_fp8_quant
    peers.token_quantizers[VLLM] = lambda x, q, scale: per_token(q, x, scale, None)


def _load_triton(peers: Peers) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    peers.writers[VLLM_TRITON] = _with_dtype_argument(triton_reshape_and_cache_flash)


def _load_sglang(peers: Peers) -> None:
    from sglang.kernels.ops.kvcache.fused_fp8_qkv_kv_cache import fused_fp8_qkv_kv_cache
    from sglang.kernels.ops.quantization.per_tensor_quant_fp8 import per_tensor_quant_fp8

    def quantize(x: torch.Tensor, q: torch.Tensor, scale: torch.Tensor, is_static: bool) -> None:
        if not is_static:
            scale.zero_()  # Its reduction starts from whatever the scale holds.
        per_tensor_quant_fp8(x, q, scale, is_static)

    peers.writers[SGLANG] = lambda *tensors: fused_fp8_qkv_kv_cache(None, *tensors)
    peers.quantizers[SGLANG] = quantize
