"""Offers a vLLM layer's Q, K and V to the sampler of the live error."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

from kvq_plugin.ops.checks import FLOAT_DTYPES
from kvq_plugin.runtime.sampler import LayerSampler


def sampled(attend: Callable[..., Any], sampler: LayerSampler) -> Callable[..., Any]:
    @functools.wraps(attend)
    def forward(
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        rows = sampler.rows_due(getattr(attn_metadata, "num_actual_tokens", 0))
        if rows and key is not None and value is not None and key.dtype == value.dtype:
            _take(sampler, layer, rows, query[rows], key[rows], value[rows])
        return attend(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)

    return forward


def _take(
    sampler: LayerSampler, layer: Any, rows: slice, query: Tensor, key: Tensor, value: Tensor
) -> None:
    slots = get_forward_context().slot_mapping.get(layer.layer_name)
    if slots is None or key.dtype not in FLOAT_DTYPES:
        return
    if query.dtype != key.dtype:  # The layer has rounded it for vLLM's kernel.
        query = query.to(key.dtype) * layer._q_scale.max()
    scales = (layer._k_scale, layer._v_scale)
    sampler.take(query, key, value, slots[rows], scales, layer.impl.writing_impl.scale)
