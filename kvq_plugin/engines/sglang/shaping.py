"""Shapes Q and K before any of SGLang's own kernels sees them.

The backend's own write then stores the shaped keys as they are, and a prefill that attends to keys
outside the cache gets shaped ones too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.runtime import obstacles
from kvq_plugin.shaping.op import shape_qk
from kvq_plugin.shaping.tables import ShapingTables


@dataclass
class LayerShaping:
    tables: ShapingTables
    has_offset: bool
    rounds_query: bool
    stats: WriteStats | None = None
    was_called: bool = False

    def apply(
        self,
        layer: Any,
        q: Tensor,
        k: Tensor | None,
        save_kv_cache: bool,
        positions: Tensor | None,
        options: Mapping[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """Shaped Q and K, after RoPE where the layer was left to apply it."""
        if cause := obstacles.to_shaping_a_call(  # The first call is part of the start-up.
            writes_cache=k is not None and save_kv_cache,
            options=[name for name in options if options[name] is not None],
            has_offset=self.has_offset,
        ):
            raise obstacles.cannot_shape_a_call(f"layer {layer.layer_id}", cause)
        assert k is not None
        self.was_called = True
        query, key = (q, k) if positions is None else layer.rotary_emb(positions, q, k)
        query, key = shape_qk(
            query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            key.reshape(-1, layer.tp_k_head_num, layer.qk_head_dim),
            layer.k_scale,
            self.tables,
            round_query=self.rounds_query,
            stats=self.stats,
        )
        return query.view(q.shape), key
