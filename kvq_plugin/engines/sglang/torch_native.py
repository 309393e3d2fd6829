"""Adds K and V scales to SGLang's torch_native backend, which neither applies nor undoes them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvq_plugin.engines.sglang.writer import hooks_of


def attend(
    stock: Callable[..., Tensor],
    backend: Any,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    hooks = hooks_of(layer)
    if hooks.format is None or layer.k_scale is None:
        return stock(backend, q, k, v, layer, *args, **kwargs)
    # Attention is linear in V, and K's scale is one more factor of the logits.
    scaling = layer.scaling
    layer.scaling = scaling * layer.k_scale_float
    hooks.forced_scales = (layer.k_scale, layer.v_scale)
    try:
        return stock(backend, q, k, v, layer, *args, **kwargs) * float(layer.v_scale_float)
    finally:
        layer.scaling, hooks.forced_scales = scaling, None
