"""Shapes Q and K on entry to SGLang's attention layer, before any backend sees them.

The backend's own write then stores the shaped keys as they are, and a prefill that attends to keys
outside the cache gets shaped ones too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvq_plugin.ops.shape_qk import shape_qk
from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.runtime.shaping_plan import SCALES_ONLY


@dataclass
class LayerShaping:
    tables: ShapingTables
    has_offset: bool
    rounds_query: bool
    was_called: bool = False


def attend(
    stock: Callable[..., Any],
    layer: Any,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    forward_batch: Any,
    save_kv_cache: bool = True,
    key_value_num_tokens: int | None = None,
    positions: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if (shaping := getattr(layer, "kvq_shaping", None)) is not None:
        # Only a call shows these, and the first call is part of the start-up.
        if k is None or not save_kv_cache:
            raise _refusal(layer, "the model writes its cache itself")
        harmless = () if shaping.has_offset else ("sinks",)
        if extra := [name for name in kwargs if kwargs[name] is not None and name not in harmless]:
            raise _refusal(layer, f"the model attends with {extra[0]}")
        if positions is not None:
            (q, k), positions = layer.rotary_emb(positions, q, k), None
        query, k = shape_qk(
            q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            k.reshape(-1, layer.tp_k_head_num, layer.qk_head_dim),
            layer.k_scale,
            shaping.tables,
            round_query=shaping.rounds_query,
        )
        q = query.view(q.shape)
        shaping.was_called = True
    return stock(
        layer, q, k, v, forward_batch, save_kv_cache, key_value_num_tokens, positions, **kwargs
    )


def _refusal(layer: Any, cause: str) -> RuntimeError:
    return RuntimeError(f"kvq cannot shape layer {layer.layer_id}: {cause}; {SCALES_ONLY}")
