"""Which KV heads a tensor-parallel rank holds, and their scales."""

from dataclasses import dataclass

from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.profile.profile import LayerScales


@dataclass(frozen=True)
class HeadShard:
    first: int
    count: int
    total: int

    @classmethod
    def of_rank(cls, rank: int, ranks: int, local_heads: int, model_heads: int) -> "HeadShard":
        """With more ranks than heads, neighbouring ranks hold copies of one head."""
        if local_heads == 1 and model_heads < ranks:
            return cls(rank // (ranks // model_heads), 1, model_heads)
        return cls(rank * local_heads, local_heads, local_heads * ranks)


def scales_for_rank(
    layer: LayerScales, shard: HeadShard, *, per_head: bool, format: CacheFormat
) -> LayerScales:
    """Where attention reads one scale, every rank gets the largest, so that their caches agree."""

    def local(scale: Tensor, by_head: bool) -> Tensor:
        if by_head and len(scale) > 1:
            return scale[shard.first : shard.first + shard.count] * format.scale_factor
        return scale.max().reshape(1) * format.scale_factor

    q_scale = None if layer.q_scale is None else local(layer.q_scale, by_head=False)
    return LayerScales(local(layer.k_scale, per_head), local(layer.v_scale, per_head), q_scale)


def collapse_notes(layer: LayerScales, backend: str, *, per_head: bool) -> list[str]:
    notes = []
    if not per_head and max(len(layer.k_scale), len(layer.v_scale)) > 1:
        notes.append(f"per-head scales are collapsed to their maximum, as {backend} reads only one")
    if layer.q_scale is not None and len(layer.q_scale) > 1:
        notes.append("Q's per-head scales are collapsed to their maximum")
    return notes
