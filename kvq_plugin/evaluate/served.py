"""A cache as a server would read it: by kvq's attention where the plan allows, else by its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvq_plugin.evaluate.fp8_attention import Reading
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.profile.identity import text_config
from kvq_plugin.runtime import obstacles, plan
from kvq_plugin.runtime.facts import (
    AttentionMode,
    BackendFacts,
    LayerFacts,
    WorkerFacts,
)
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.sources.protocol import Attend, Source, require_attention

# A card or a backend is the engine's choice, so verify assumes one that is no obstacle.
_ANY_BACKEND = BackendFacts(names=("any",), scaling_backends=("any",))
_CAUSAL_LAYER_TYPES = (
    "full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding",
)  # fmt: skip


@dataclass(frozen=True)
class Serving:
    layers: list[int]
    fallback_reasons: dict[int, str]  # why a layer keeps the engine's attention
    refusal: str | None = None  # why an engine would not start with this format

    def readings(self, *, kvq: Reading, stock: Reading) -> dict[int, Reading]:
        return {layer: stock if layer in self.fallback_reasons else kvq for layer in self.layers}


def plan_serving(model: Source, mode: AttentionMode, format: CacheFormat) -> Serving:
    """Asks the engines' plan, about the layers that a run of the model shows."""
    config = model.config
    layers: dict[int, LayerFacts] = {}

    def survey(index: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        _, heads, _, head_size = k.shape
        layers[index] = LayerFacts(
            name=f"layer {index}",
            index=index,
            heads=HeadShard(0, heads, heads),
            head_size=head_size,
            value_head_size=v.shape[-1],
            group=q.shape[1] // heads,
            backend=_ANY_BACKEND,
            format=format,
            is_mla=attend.is_latent,
            shares_with=None if attend.shares_with is None else f"layer {attend.shares_with}",
            sliding_window=attend.window,
            extra_mask=_extra_mask(config, index),
        )
        return attend(q, k, v)

    model.run(survey, [0, 0])
    require_attention(model, layers)
    worker = WorkerFacts(
        config=config,
        max_model_len=0,
        has_quantized_cache=True,
        attention=mode,
    )
    asked = list(layers.values())
    served = [
        replace(one, format=E4M3) if obstacles.fp8_reason(one, asked) else one for one in asked
    ]
    # The engine cannot read an added format, so that has no fallback.
    reasons = {
        index: plan.attention_fallback_reason(worker, layer)
        for index, layer in zip(layers, served, strict=True)
        if layer.format and layer.format.is_native
    }
    fallbacks = {index: why for index, why in reasons.items() if why}
    return Serving(list(layers), fallbacks, plan.format_refusal(worker, served))


def _extra_mask(config: Mapping[str, Any], index: int) -> str | None:
    text = text_config(config)
    kind = dict(enumerate(text.get("layer_types") or ())).get(index, "full_attention")
    masks = {
        "ALiBi": text.get("alibi"),
        f"the mask of {kind}": kind not in _CAUSAL_LAYER_TYPES,
    }
    return next((name for name, is_used in masks.items() if is_used), None)
