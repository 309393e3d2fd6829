"""Offers an SGLang layer's Q, K and V to the sampler of the live error."""

from typing import Any

from torch import Tensor

from kvq_plugin.engines.sglang.writer import hooks_of, scale_on_device
from kvq_plugin.ops.checks import FLOAT_DTYPES


def offer(layer: Any, q: Tensor, k: Tensor | None, v: Tensor | None, step: Any) -> None:
    """After RoPE, and before any shaping."""
    sampler = hooks_of(layer).sampler
    if sampler is None or k is None or v is None or (slots := step.out_cache_loc) is None:
        return
    rows = sampler.rows_due(min(len(k), len(slots)))
    if rows and q.dtype == k.dtype == v.dtype and k.dtype in FLOAT_DTYPES:
        sampler.take(
            q[rows].reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            k[rows].reshape(-1, layer.tp_k_head_num, layer.qk_head_dim),
            v[rows].reshape(-1, layer.tp_v_head_num, layer.v_head_dim),
            slots[rows],
            (scale_on_device(layer.k_scale, k.device), scale_on_device(layer.v_scale, k.device)),
            layer.scaling,
        )
