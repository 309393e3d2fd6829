"""Shapes Q and K before any of SGLang's backends sees them.

The backend's own write then stores the shaped keys as they are, and a prefill that attends to keys
outside the cache gets shaped ones too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvq_plugin.engines.sglang.writer import PADDING_SLOT
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.runtime import obstacles
from kvq_plugin.shaping.op import shape_qk, write_shaped_kv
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
        writes_cache = k is not None and save_kv_cache
        self._admit(layer, writes_cache, [name for name in options if options[name] is not None])
        assert k is not None
        query, key = (q, k) if positions is None else layer.rotary_emb(positions, q, k)
        query, key = self._shape(layer, query, key, round_query=self.rounds_query)
        return query.view(q.shape), key

    def apply_unrounded(
        self, layer: Any, q: Tensor, k: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For kvq's attention: shaped Q, shaped K as the cache keeps it, and K unrounded."""
        self._admit(layer, True, [] if sinks is None else ["sinks"])
        unrounded = k.new_empty(k.shape)
        return *self._shape(layer, q, k, round_query=False, key_copy=unrounded), unrounded

    def write_kvq4(
        self,
        layer: Any,
        rows: tuple[Tensor, Tensor, Tensor],
        caches: tuple[Tensor, Tensor],
        steps: Tensor,
        slots: Tensor,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Shapes Q and K, and writes K and V. Returns shaped Q, and K unrounded."""
        self._admit(layer, True, [] if sinks is None else ["sinks"])
        unrounded = rows[1].new_empty(rows[1].shape)
        query = write_shaped_kv(
            *rows, *caches, slots, layer.k_scale, layer.v_scale, self.tables,
            query_dtype=rows[0].dtype, round_query=False, stats=self.stats, key_copy=unrounded,
            steps=steps, skip_slot=PADDING_SLOT,
        )  # fmt: skip
        layer.kvq_writes.was_written = True
        return query, unrounded

    def _admit(self, layer: Any, writes_cache: bool, options: list[str]) -> None:
        """The first call is part of the start-up."""
        if cause := obstacles.to_shaping_a_call(
            writes_cache=writes_cache, options=options, has_offset=self.has_offset
        ):
            raise obstacles.cannot_shape_a_call(f"layer {layer.layer_id}", cause)
        self.was_called = True

    def _shape(self, layer: Any, q: Tensor, k: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return shape_qk(
            q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            k.reshape(-1, layer.tp_k_head_num, layer.qk_head_dim),
            layer.k_scale,
            self.tables,
            stats=self.stats,
            **options,
        )
