"""Fits a profile to a live model. Every rank calls this, and gets the whole model's profile."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.errors import InputError
from kvq_plugin.fit.recipes import fit_profile
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.profile import Profile
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import LayerFacts


def all_layers(model: LiveModel) -> list[LayerFacts]:
    parts = model.ranks.gather([layer.facts for layer in model.layers])
    return [facts for part in parts for facts in part]


def obstacle(layers: list[LayerFacts]) -> str | None:
    """Why this engine would have no use for a profile."""
    if not layers:
        return "the model has no attention layer with a KV cache"
    causes = (obstacles.to_scaling_a_latent(layer) for layer in layers if layer.is_mla)
    return next(filter(None, causes), None)


def fit(
    model: LiveModel,
    settings: Settings,
    text: Path,
    *,
    on_progress: Callable[[float], None],
    on_warning: Callable[[str], None],
) -> Profile:
    layers = all_layers(model)
    if cause := obstacle(layers):
        raise InputError(f"there is nothing to fit: {cause}")
    with model.running():
        profile = fit_profile(model, settings, text, on_progress=on_progress, on_warning=on_warning)
    # Such a layer's Q is not observed, so it keeps the engine's scale.
    unseen = {one.index for one in layers if one.is_mla and one.custom_attention}
    scales = {
        index: replace(layer, q_scale=None) if index in unseen else layer
        for index, layer in profile.layers.items()
    }
    recipe = profile.recipe.model_copy(update={"engine": model.worker.engine})
    errors = {index: one for index, one in profile.expected_error.items() if index not in unseen}
    return replace(profile, layers=scales, recipe=recipe, expected_error=errors)
