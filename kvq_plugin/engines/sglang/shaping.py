"""Shapes Q and K before any of SGLang's own kernels sees them.

The backend's own write then stores the shaped keys as they are, and a prefill that attends to keys
outside the cache gets shaped ones too.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kvq_plugin.engines.sglang.writer import hooks_of
from kvq_plugin.runtime import obstacles
from kvq_plugin.shaping.op import shape_qk


def shape(
    layer: Any,
    q: Tensor,
    k: Tensor | None,
    save_kv_cache: bool,
    positions: Tensor | None,
    options: Mapping[str, Any],
) -> tuple[Tensor, Tensor]:
    """Shaped Q and K, after RoPE where the layer was left to apply it."""
    hooks = hooks_of(layer)
    if cause := obstacles.to_shaping_a_call(  # The first call is part of the start-up.
        writes_cache=k is not None and save_kv_cache,
        options=[name for name in options if options[name] is not None],
        has_offset=hooks.has_offset,
    ):
        raise obstacles.cannot_shape_a_call(f"layer {layer.layer_id}", cause)
    assert k is not None
    assert hooks.tables is not None
    hooks.was_shaped = True
    query, key = (q, k) if positions is None else layer.rotary_emb(positions, q, k)
    query, key = shape_qk(
        query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
        key.reshape(-1, layer.tp_k_head_num, layer.qk_head_dim),
        layer.k_scale,
        hooks.tables,
        round_query=hooks.rounds_query,
        stats=hooks.stats,
    )
    return query.view(q.shape), key
