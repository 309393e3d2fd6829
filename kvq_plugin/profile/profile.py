"""A model's KV cache scales, and how they were made."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.formats import E4M3
from kvq_plugin.profile.identity import MAX_LAYERS, ModelIdentity

DEFAULT_HEADROOM = 2.0
MAX_HEADS = 4096


class Recipe(BaseModel):
    """`name` is absmax, live, or the format that the scales were read from."""

    model_config = ConfigDict(frozen=True)

    name: str
    per: Literal["head", "tensor"] | None = None
    headroom: float | None = Field(default=None, allow_inf_nan=False)
    max_model_len: int | None = None
    tokens: int | None = None
    text_sha256: str | None = None


@dataclass(frozen=True)
class LayerScales:
    """fp32 vectors for an E4M3 cache, with one element or one for each KV head."""

    k_scale: Tensor
    v_scale: Tensor
    q_scale: Tensor | None = None

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, scale) for name, scale in vars(self).items() if scale is not None)


@dataclass(frozen=True)
class Profile:
    """`layers` is keyed by layer index. Layers without attention have no entry."""

    layers: dict[int, LayerScales]
    recipe: Recipe
    model: ModelIdentity = field(default_factory=ModelIdentity)

    def __post_init__(self) -> None:
        if not self.layers:
            raise InputError("holds no KV cache scales")
        object.__setattr__(self, "layers", dict(sorted(self.layers.items())))
        count = self.model.layers or MAX_LAYERS
        for index, layer in self.layers.items():
            if not 0 <= index < count:
                raise InputError(f"layer {index} is outside the {count} layers there can be")
            for name, scale in layer.items():
                _check_scale(scale, f"layer {index}: {name}")

    def layer(self, index: int, kv_heads: int) -> LayerScales:
        """One layer's scales, checked against the layer that will use them."""
        if index not in self.layers:
            raise InputError(f"the profile has no scales for layer {index}")
        for name, scale in self.layers[index].items():
            if len(scale) not in (1, kv_heads):
                raise InputError(f"layer {index}: {name} is for {len(scale)} heads, not {kv_heads}")
        return self.layers[index]


def scale_for(amax: Tensor, headroom: float = DEFAULT_HEADROOM) -> Tensor:
    """The least power of two under which `headroom` times `amax` is not clipped.

    A power of two moves the range and leaves the rounding as it is at scale 1. Any other scale
    rounds differently, and is as likely to be worse than no calibration as better.
    """
    least = (amax.double() * headroom / E4M3.max).clamp_min(E4M3.min_scale)
    return least.log2().ceil().exp2().float()


def require_layers(present: set[int], expected: set[int]) -> None:
    if missing := sorted(expected - present):
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"has no scales for layer {missing[0]}{others}")


def _check_scale(scale: Tensor, name: str) -> None:
    if scale.dtype != torch.float32 or scale.dim() != 1 or not 1 <= len(scale) <= MAX_HEADS:
        raise InputError(f"{name} must be 1 to {MAX_HEADS} float32 values, not {list(scale.shape)}")
    bad = scale[~(scale.isfinite() & (scale > 0))]
    if len(bad):
        raise InputError(f"{name} is {float(bad[0]):g}, but a scale must be positive and finite")
