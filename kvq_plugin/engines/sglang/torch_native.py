"""Adds K and V scales to SGLang's torch_native backend, which neither applies nor undoes them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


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
    writes = getattr(layer, "kvq_writes", None)
    if writes is None or layer.k_scale is None or layer.kvq_format is None:
        return stock(backend, q, k, v, layer, *args, **kwargs)
    # Attention is linear in V, and K's scale is one more factor of the logits.
    scaling = layer.scaling
    layer.scaling = scaling * layer.k_scale_float
    writes.forced_scales = (layer.k_scale, layer.v_scale)
    try:
        return stock(backend, q, k, v, layer, *args, **kwargs) * float(layer.v_scale_float)
    finally:
        layer.scaling, writes.forced_scales = scaling, None
