"""A tap that rounds attention's inputs as an engine's cache does, through kvq's own ops."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.ops.matrices.quantize import dequantize, quantize
from kvq_plugin.profile.profile import Profile
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.round_trip import Storage, round_trip
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.sources.protocol import Attend

_ONE = torch.ones(1)


class Reading(NamedTuple):
    """How attention reads the cache."""

    fp8_query: bool
    recent_tokens: int = 0  # that each query reads unrounded


class Seen(NamedTuple):
    """Each is [1, heads, tokens, head_size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    recent_k: Tensor  # as the recent window holds it; shaped, if K is
    recent_v: Tensor

    @classmethod
    def of(cls, rows: Iterable[Tensor], q: Tensor, k: Tensor, v: Tensor) -> "Seen":
        """From [tokens, heads, head_size], in the dtypes of the model's own."""
        pairs = zip(rows, (q, k, v, k, v), strict=True)
        return cls(*(x.transpose(0, 1)[None].to(like.dtype) for x, like in pairs))

    def attended(self, attend: Attend, recent_tokens: int) -> Tensor:
        if not recent_tokens:
            return attend(self.q, self.k, self.v)
        assert attend.with_recent
        return attend.with_recent(
            self.q, self.k, self.v, self.recent_k, self.recent_v, recent_tokens
        )


class Fp8Layer:
    """One layer's way from the model's Q, K and V to those that attention sees in an engine."""

    def __init__(
        self,
        profile: Profile | None,
        layer: int,
        k: Tensor,
        v: Tensor,
        reading: Reading,
        shares_with: int | None = None,
    ) -> None:
        """Without a profile, every scale is 1, as in the engines."""
        _, heads, _, head_size = k.shape
        format: CacheFormat = PROFILE_FORMAT
        k_scale, v_scale, tables, latent = _ONE, _ONE, None, None
        self._q_scale = _ONE.to(k.device)
        if profile:
            # A shared cache has its writer's scales. Checkpoints have none for its other readers.
            scales = profile.layer(layer if shares_with is None else shares_with, heads)
            format, k_scale, v_scale = profile.format_of(layer), scales.k_scale, scales.v_scale
            if (own := profile.layers.get(layer)) and own.q_scale is not None:
                self._q_scale = own.q_scale.max().to(k.device)
        if profile and layer in profile.shaping:
            shaping = profile.shaping_of(layer, heads, head_size, v.shape[-1])
            if isinstance(shaping, LatentShaping):
                latent = shaping.to(k.device)
                k_scale, v_scale = latent.key_scale, latent.key_scale
                self._q_scale = latent.query_scale
            else:
                k_scale, tables = shaping.key_scale, ShapingTables.of(shaping, k.device)
        self.storage = Storage(format, k_scale.to(k.device), v_scale.to(k.device), tables, latent)
        self._fp8_query = reading.fp8_query and format.is_native
        self.stats = WriteStats(heads, k.device)

    def rounded(
        self, q: Tensor, k: Tensor, v: Tensor, into: tuple[PagedCache, Tensor] | None = None
    ) -> Seen:
        """For a whole sequence, or for the last tokens of one that lies `into` a cache."""
        # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
        query, key, value = (x[0].transpose(0, 1).to(k.dtype) for x in (q, k, v))
        query, key = self.storage.with_rotary_shaped(query, key)
        if self._fp8_query and not self.storage.tables:
            query = dequantize(*quantize(query, self._q_scale), query.dtype)
        rows = round_trip(
            query,
            key,
            value,
            self.storage,
            round_query=self._fp8_query,
            stats=self.stats,
            into=into,
        )
        return Seen.of(rows, q, k, v)


class Fp8Attention:
    def __init__(
        self,
        profile: Profile | None,
        reading: Reading | Mapping[int, Reading],
        *,
        by_layer: bool = False,
    ) -> None:
        """`reading` is for every layer, or by layer."""
        self._profile, self._reading, self._by_layer = profile, reading, by_layer
        self._squares: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self.layers: dict[int, Fp8Layer] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        reading = self._reading if isinstance(self._reading, Reading) else self._reading[layer]
        if layer not in self.layers:
            self.layers[layer] = Fp8Layer(self._profile, layer, k, v, reading, attend.shares_with)
        output = self.layers[layer].rounded(q, k, v).attended(attend, reading.recent_tokens)
        if self._by_layer:
            exact = attend(q, k, v).float()
            squares = torch.stack([(output - exact).square().sum(), exact.square().sum()])
            self._squares[layer] += squares.cpu()
        return output

    def layer_errors(self) -> dict[int, float]:
        """The error that each layer adds to its own attention output, relative to that output."""
        return {
            layer: float((error / total).sqrt())
            for layer, (error, total) in sorted(self._squares.items())
        }

    def clipped(self) -> int:
        counts = (layer.stats.read() for layer in self.layers.values())
        return sum(sum(one.key.clipped + one.value.clipped + one.query_clipped) for one in counts)
