"""A tap that rounds attention's inputs as an FP8 engine does, through kvq's own ops."""

from collections import defaultdict

import torch
from torch import Tensor

from kvq_plugin.calibrate.model import Attend
from kvq_plugin.ops.kv_cache import read_kv, write_kv
from kvq_plugin.ops.quantize import dequantize, quantize
from kvq_plugin.ops.shape_qk import write_shaped_kv
from kvq_plugin.ops.shaping_tables import ShapingTables
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.profile import LayerScales, Profile
from kvq_plugin.shaping import Shaping

_STOCK = LayerScales(torch.ones(1), torch.ones(1))


class Fp8Attention:
    """Without a profile, every scale is 1, as in the engines."""

    def __init__(self, profile: Profile | None, *, fp8_query: bool, by_layer: bool) -> None:
        self._profile = profile
        self._fp8_query = fp8_query
        self._by_layer = by_layer
        self._squares: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self.stats: dict[int, WriteStats] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        _, heads, _, head_size = k.shape
        scales, shaping = _STOCK, None
        if self._profile:
            scales = self._profile.layer(layer, kv_heads=heads)
            shaping = self._profile.shaping_of(layer, kv_heads=heads, head_size=head_size)
        if layer not in self.stats:
            self.stats[layer] = WriteStats(heads, k.device)
        output = attend(
            *through_fp8(q, k, v, scales, shaping, self.stats[layer], fp8_query=self._fp8_query)
        )
        if self._by_layer:
            exact = attend(q, k, v).float()
            squares = torch.stack([(output - exact).square().sum(), exact.square().sum()])
            self._squares[layer] += squares.cpu()
        return output

    def layer_errors(self) -> dict[int, float]:
        """The error that each layer adds to its own attention output, relative to that output."""
        return {
            layer: float((error / total).sqrt()) for layer, (error, total) in self._squares.items()
        }

    def clipped(self) -> int:
        counts = (stats.read() for stats in self.stats.values())
        return sum(sum(count.key.clipped) + sum(count.value.clipped) for count in counts)


def through_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: LayerScales,
    shaping: Shaping | None,
    stats: WriteStats | None = None,
    *,
    fp8_query: bool = True,
) -> list[Tensor]:
    """Q, K and V as attention sees them in an engine."""
    # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
    query, key, value = (x[0].transpose(0, 1).to(k.dtype) for x in (q, k, v))
    cache = (
        key.new_empty(key.shape, dtype=torch.float8_e4m3fn),
        key.new_empty(value.shape, dtype=torch.float8_e4m3fn),
        torch.arange(len(key), device=k.device),
        (shaping.key_scale if shaping else scales.k_scale).to(k.device),
        scales.v_scale.to(k.device),
    )
    if shaping:
        tables = ShapingTables.of(shaping, k.device)
        query = write_shaped_kv(
            query, key, value, *cache, tables,
            query_dtype=key.dtype, round_query=fp8_query, stats=stats,
        )  # fmt: skip
    else:
        write_kv(key, value, *cache, stats=stats)
        query = _rounded_query(query, scales) if fp8_query else query
    rounded = zip((query, *read_kv(*cache, k.dtype)), (q, k, v), strict=True)
    return [x.transpose(0, 1)[None].to(like.dtype) for x, like in rounded]


def _rounded_query(q: Tensor, scales: LayerScales) -> Tensor:
    scale = torch.ones(1) if scales.q_scale is None else scales.q_scale.max()
    return dequantize(*quantize(q, scale.to(q.device)), q.dtype)
