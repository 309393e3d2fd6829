"""Whether a profile does a model more harm than stock FP8, as one for other weights can."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvq_plugin.fit.expected_error import storage_of
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.profile.profile import Profile
from kvq_plugin.shaping.cache_error import TOKENS, squared_error
from kvq_plugin.shaping.round_trip import Storage
from kvq_plugin.sources.protocol import Attend, Source

RUN_TOKENS = TOKENS + 1
_STOCK_FACTOR = 2  # Stock FP8 also rounds Q, which doubles the logits' squared error.
# kvq4's cache has more error than FP8's, and its window makes up for about this much of it.
_FITTED_FACTOR = 6


@torch.no_grad()
def error_over_stock(model: Source, profile: Profile, tokens: Sequence[int]) -> float:
    """The profile's squared error on these tokens, over what is harmless. Above 1, it harms."""
    totals = torch.zeros(3, dtype=torch.float64)

    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        if attend.shares_with is None and layer in profile.layers:
            query, key, value = [x[0, :, -TOKENS:].transpose(0, 1).bfloat16() for x in (q, k, v)]
            one, scale = k.new_ones(1, dtype=torch.float32), attend.scaling or k.shape[-1] ** -0.5
            storages = (
                storage_of(profile, layer, model.ranks.first_head(layer), k),
                Storage(PROFILE_FORMAT, one, one, None),
            )
            errors = [float(squared_error(query, key, value, s, scale).sum()) for s in storages]
            fitted = sum(error**2 for error in profile.expected_error.get(layer, ()))
            if math.isfinite(errors[1]):  # No cache mends a model that gives NaN.
                totals.add_(totals.new_tensor([*errors, fitted]))
        return attend(q, k, v)

    model.run(tap, [tokens[at % len(tokens)] for at in range(RUN_TOKENS)])
    found, stock, fitted = torch.stack(model.ranks.gather(totals)).sum(0).tolist()
    harmless = max(_STOCK_FACTOR * stock, _FITTED_FACTOR * fitted)
    return float(found / harmless) if harmless else 0.0
