"""How many tokens a cache holds, once kvq has taken its windows and workspace."""

import math
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from kvq_plugin.engines.forecast.setup import Setup
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.runtime.attention import memory
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.plan import LayerPlan

_UNQUANTISED = ("auto", "bfloat16", "bf16", "float16")


class Capacity(BaseModel):
    tokens: int
    is_estimate: bool  # where no flag fixes the cache's size, or layers keep different amounts
    bytes_per_token: int  # on one GPU
    requests_with_window: int


def capacity(
    setup: Setup, worker: WorkerFacts, layers: Sequence[LayerFacts], plans: Mapping[str, LayerPlan]
) -> Capacity | None:
    """None where the size of the weights or of the format is unknown."""
    if not (layers and (worker.has_quantized_cache or setup.cache in _UNQUANTISED)):
        return None
    stage = layers[: math.ceil(len(layers) / setup.stages)]
    attended = [one for one in stage if not plans[one.name].attention_fallback_reason]
    if (budget := setup.cache_bytes) is None:
        if (weights := setup.model.weight_bytes()) is None:
            return None
        budget = int(setup.usable_bytes() - weights / setup.tensor_ranks / setup.stages)
        budget -= memory.workspace_bytes(worker, attended) if attended else 0
    left = budget - (memory.window_bytes(worker, attended, budget) if attended else 0)
    per_token = sum(
        _bytes_per_token(one) * (setup.share_kept(one.sliding_window) if one.sliding_window else 1)
        for one in stage
        if not one.shares_with
    )
    tokens = max(int(left / per_token), 0)
    is_capped = setup.most_tokens is not None and setup.most_tokens <= tokens
    if setup.most_tokens and is_capped:
        tokens = setup.most_tokens
        budget = budget if memory.needs_windows(stage) else int(tokens * per_token)
    is_uneven = setup.model.has_state or any(one.sliding_window for one in layers)
    return Capacity(
        tokens=tokens,
        is_estimate=not is_capped and (setup.cache_bytes is None or is_uneven),
        bytes_per_token=round(per_token),
        requests_with_window=memory.window_rows(worker, attended, budget) if attended else 0,
    )


def _bytes_per_token(layer: LayerFacts) -> int:
    if layer.format == KVQ4:
        return 2 * layer.heads.count * KVQ4.bytes_per_head(layer.head_size)
    values = layer.heads.count * (layer.head_size + (layer.value_head_size or 0))
    return values * (1 if layer.format else 2)
