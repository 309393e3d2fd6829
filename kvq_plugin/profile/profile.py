"""A model's KV cache scales, any shaping of Q and K, and how they were made."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.fp8 import PROFILE_FORMAT
from kvq_plugin.formats.registry import FITTED
from kvq_plugin.profile.identity import MAX_LAYERS, ModelIdentity
from kvq_plugin.profile.probe import Probe
from kvq_plugin.profile.rope import require_same_rope
from kvq_plugin.shaping.cache_error import CacheError
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import Shaping

DEFAULT_HEADROOM = 2.0
MAX_HEADS = 4096


class Recipe(BaseModel):
    """`name` is absmax, precise, live, or the format that the scales were read from."""

    model_config = ConfigDict(frozen=True)

    name: str
    per: Literal["head", "tensor"] | None = None
    headroom: float | None = Field(default=None, allow_inf_nan=False)
    max_model_len: int | None = None
    tokens: int | None = None
    text_sha256: str | None = None
    rope: str | None = None  # what a shaping was fitted for
    rope_pairs: Literal["halves", "adjacent"] | None = None  # the channels that RoPE rotates
    dtype: str | None = None  # in which the model ran
    attention: Literal["kvq"] | None = None  # set where a shaping was fitted for K alone
    engine: str | None = None  # set where an engine ran the model, and not transformers
    cache: Literal["kvq4"] | None = None  # set where the shaping is for that format, and not FP8

    @property
    def format(self) -> CacheFormat:
        """The one that it was fitted for."""
        return FITTED[self.cache or "fp8"]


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
    """`layers` is keyed by layer index. Layers without attention have no entry.

    Those scales are always for K and Q as the model makes them. A shaping brings its own.
    """

    layers: dict[int, LayerScales]
    recipe: Recipe
    model: ModelIdentity = field(default_factory=ModelIdentity)
    shaping: Mapping[int, Shaping | LatentShaping] = field(default_factory=dict)
    latent_layers: frozenset[int] = frozenset()  # MLA layers, whose K and V scale is the latent's
    probe: Probe | None = None
    expected_error: dict[int, CacheError] = field(default_factory=dict)  # as the fit measured it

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
        if self.shaping and not (self.recipe.max_model_len and self.recipe.rope):
            raise InputError("does not say which context and RoPE its shaping was fitted for")
        require_layers(set(self.layers), set(self.shaping) | self.latent_layers)
        if self.recipe.format.needs_profile and not self.shaping:
            raise InputError(f"is for {self.recipe.cache}, but shapes no layer")
        if self.probe:
            self.probe.check(self.model.vocabulary)
        for index, shaping in self.shaping.items():
            try:
                shaping.check()
                if isinstance(shaping, LatentShaping) != (index in self.latent_layers):
                    raise InputError("its shaping is for another kind of attention")
            except InputError as error:
                raise InputError(f"layer {index}: {error}") from None

    def layer(self, index: int, kv_heads: int) -> LayerScales:
        """One layer's scales, checked against the layer that will use them."""
        if index not in self.layers:
            raise InputError(f"the profile has no scales for layer {index}")
        for name, scale in self.layers[index].items():
            if len(scale) not in (1, kv_heads):
                raise InputError(f"layer {index}: {name} is for {len(scale)} heads, not {kv_heads}")
        return self.layers[index]

    def scales_in_force(self, index: int) -> LayerScales:
        """What attention multiplies the cache and Q by, with any shaping applied."""
        scales, shaping = self.layers[index], self.shaping.get(index)
        if isinstance(shaping, LatentShaping):
            return LayerScales(shaping.key_scale, shaping.key_scale, shaping.query_scale)
        return LayerScales(shaping.key_scale, scales.v_scale, torch.ones(1)) if shaping else scales

    def format_of(self, index: int) -> CacheFormat:
        """A layer that could not be shaped for the recipe's format has FP8."""
        return self.recipe.format if index in self.shaping else PROFILE_FORMAT

    def steps(self, index: int) -> list[str]:
        return self.shaping[index].transforms if index in self.shaping else []

    def shaping_of(
        self, index: int, kv_heads: int, head_size: int, value_size: int = 0
    ) -> Shaping | LatentShaping:
        """One layer's shaping, checked against the layer that will use it. MLA needs V's size."""
        shaping = self.shaping[index]
        if isinstance(shaping, LatentShaping):
            fitted = (1, value_size + len(shaping.bias))
        else:
            fitted = (shaping.heads, shaping.head_size)
        if fitted != (kv_heads, head_size):
            raise InputError(
                f"layer {index} was fitted for {fitted[0]} heads of {fitted[1]}, "
                f"not {kv_heads} of {head_size}. Run `kvq calibrate` on this model."
            )
        return shaping

    def require_fit_for(self, config: Mapping[str, Any], length: int) -> None:
        """A shaping holds only at the positions, and under the RoPE, that it was fitted for."""
        fitted = self.recipe.max_model_len
        if not (self.shaping and fitted and self.recipe.rope):
            return
        if length > fitted:
            raise InputError(
                f"the profile was fitted for up to {fitted:,} tokens, not {length:,}; "
                f"use at most that many, or calibrate with --max-model-len {length}"
            )
        require_same_rope(self.recipe.rope, fitted, config, length)

    def require_scales_only(self, target: str) -> None:
        if self.shaping:
            raise InputError(
                f"{target} holds only scales, and would lose this profile's shaping of Q and K; "
                "serve it with KVQ_PROFILE, or export a profile made with --recipe absmax"
            )


def scale_for(amax: Tensor, headroom: float = DEFAULT_HEADROOM) -> Tensor:
    """The least power of two under which `headroom` times `amax` is not clipped.

    A power of two moves the range and leaves the rounding as it is at scale 1. Any other scale
    rounds differently, and is as likely to be worse than no calibration as better.
    """
    least = (amax.double() * headroom / PROFILE_FORMAT.max).clamp_min(PROFILE_FORMAT.min_scale)
    return least.log2().ceil().exp2().float()


def layer_from(index: int, scales: dict[str, Tensor]) -> LayerScales:
    for name in ("k_scale", "v_scale"):
        if name not in scales:
            raise InputError(f"layer {index} has no {name}")
    return LayerScales(**scales)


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
