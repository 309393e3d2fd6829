"""The absmax recipe: each scale covers the largest value seen, with headroom."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.fit import join
from kvq_plugin.fit.settings import Settings
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe, scale_for
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import Shaping
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend, Source, require_attention

SEQUENCE_TOKENS = 2048


class Maxima:
    """A tap that keeps each head's largest magnitude, and nothing that grows with the text."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self._latent_layers: set[int] = set()

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        self._latent_layers.update([layer] * attend.is_latent)
        sides = (q, k, k if attend.is_latent else v)  # A latent has its row's scale.
        found = [x.abs().amax(dim=(0, 2, 3)).float() for x in sides]
        self.layers[layer] = list(map(torch.maximum, found, self.layers.get(layer, found)))
        return attend(q, k, v)

    def require_finite(self) -> None:
        for index, found in self.layers.items():
            if not torch.cat(found).isfinite().all():
                raise InputError(f"layer {index} produced NaN or infinity; try --dtype float32")

    def profile(
        self,
        model: Source,
        settings: Settings,
        recipe: Recipe,
        shaping: Mapping[int, Shaping | LatentShaping],
    ) -> Profile:
        """With the whole model's scales."""
        self.require_finite()
        ranks = model.ranks
        own = {
            index: [ranks.copies(index, one).amax(0).cpu() for one in found]
            for index, found in sorted(self.layers.items())
        }
        scales = {
            index: _fit([torch.cat(side) for side in zip(*parts, strict=True)], settings)
            for index, parts in join.shards(ranks, own).items()
        }
        latent = frozenset().union(*ranks.gather(self._latent_layers))
        return Profile(scales, recipe, model.identity, shaping, latent)


@torch.inference_mode()
def calibrate(
    model: Source,
    settings: Settings,
    path: Path = text.CALIBRATION_TEXT,
    *,
    max_model_len: int | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
    on_warning: Callable[[str], None] = lambda _: None,
) -> Profile:
    length = min(filter(None, (SEQUENCE_TOKENS, max_model_len, model.context, model.longest_run)))
    maxima, tokens = Maxima(), 0
    for sequence in text.sequences(path, model.tokenizer, length, on_progress):
        model.run(maxima, sequence)
        require_attention(model, maxima.layers)
        tokens += len(sequence)
    if tokens == 0:
        raise InputError(f"{path}: holds no text")
    recipe = recipe_of(model, settings, path, tokens, max_model_len or model.context)
    return maxima.profile(model, settings, recipe, {})


def recipe_of(
    model: Source, settings: Settings, path: Path, tokens: int, max_model_len: int | None
) -> Recipe:
    return Recipe(
        name=settings.recipe,
        per="head" if settings.per == "head" else "tensor",
        headroom=settings.headroom,
        max_model_len=max_model_len,
        tokens=tokens,
        text_sha256=text.digest(path),
        dtype=dtype_name(model.dtype),
    )


def _fit(maxima: list[Tensor], settings: Settings) -> LayerScales:
    q, k, v = maxima
    if settings.per == "tensor":
        k, v = k.amax(0, keepdim=True), v.amax(0, keepdim=True)
    # The engines quantise Q by one scale.
    q = q.amax(0, keepdim=True)
    return LayerScales(*(scale_for(amax, settings.headroom) for amax in (k, v, q)))
