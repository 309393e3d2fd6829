"""A tap that rounds attention's inputs as an FP8 engine does, through kvq's own ops."""

from collections import defaultdict

import torch
from torch import Tensor

from kvq_plugin.calibrate.model import Attend
from kvq_plugin.ops.kv_cache import read_kv, write_kv
from kvq_plugin.ops.quantize import dequantize, quantize
from kvq_plugin.ops.write_stats import WriteStats
from kvq_plugin.profile.profile import LayerScales, Profile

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
        scales = self._profile.layer(layer, kv_heads=k.shape[1]) if self._profile else _STOCK
        if layer not in self.stats:
            self.stats[layer] = WriteStats(k.shape[1], k.device)
        cached = _through_cache(k, v, scales, self.stats[layer])
        output = attend(_rounded_query(q, scales) if self._fp8_query else q, *cached)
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


def _through_cache(k: Tensor, v: Tensor, scales: LayerScales, stats: WriteStats) -> list[Tensor]:
    # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
    key, value = k[0].transpose(0, 1), v[0].transpose(0, 1).to(k.dtype)
    cache = (
        key.new_empty(key.shape, dtype=torch.float8_e4m3fn),
        key.new_empty(value.shape, dtype=torch.float8_e4m3fn),
        torch.arange(len(key), device=k.device),
        scales.k_scale.to(k.device),
        scales.v_scale.to(k.device),
    )
    write_kv(key, value, *cache, stats=stats)
    key, value = read_kv(*cache, k.dtype)
    return [key.transpose(0, 1)[None], value.transpose(0, 1)[None].to(v.dtype)]


def _rounded_query(q: Tensor, scales: LayerScales) -> Tensor:
    scale = torch.ones(1) if scales.q_scale is None else scales.q_scale.max()
    return dequantize(*quantize(q, scale.to(q.device)), q.dtype)
