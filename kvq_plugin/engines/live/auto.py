"""The profile that an engine gives itself: the stored one, which its first start fits."""

import time
from collections.abc import Collection
from logging import Logger
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.engines.live import fitting, store
from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.errors import InputError, one_line
from kvq_plugin.fit import neutral
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import Profile, Recipe
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.announcement import fits_nothing
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.plan import Refusal, format_refusal, plan
from kvq_plugin.runtime.worker import IN_MEMORY, WorkerRuntime
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import MAX_HEAD_SIZE, Shaping
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend

_PROGRESS_LINES = 5


def provide(runtime: WorkerRuntime, model: LiveModel, *, has_dummy_weights: bool) -> bool:
    """Returns whether the profile came from the store, and so has yet to be probed."""
    layers = fitting.all_layers(model)
    settings = settings_for(model.worker, layers)
    if cause := unsupported_reason(model.worker, layers):
        runtime.warn(fits_nothing(cause))
        return False
    failure = None
    try:
        if has_dummy_weights:
            runtime.logger.info("kvq serves with neutral tables until real weights arrive.")
            profile = neutral_profile(model.worker, layers, settings, _shapeable(model))
            path, is_stored = IN_MEMORY, False
        else:
            profile, path, is_stored = _stored_or_fitted(runtime, model, settings)
    except Exception as error:  # A model can fail in any way.
        if not model.worker.profile_is_optional or settings.format.needs_profile:
            raise
        failure = failure_of(error, runtime.logger)
    else:
        plans = plan(model.worker, [layer.facts for layer in model.layers], profile)
        if isinstance(plans, Refusal) and plans.is_about_profile:
            failure = plans.cause if model.worker.profile_is_optional else None
    if cause := next(filter(None, model.ranks.gather(failure)), None):
        runtime.warn(fits_nothing(cause))
        return False
    runtime.use_profile(profile, path)
    return is_stored


def failure_of(error: Exception, logger: Logger) -> str:
    if isinstance(error, InputError):
        return one_line(str(error))
    logger.exception("kvq's fit failed.")
    return one_line(f"the fit raised {error!r}")


def settings_for(worker: WorkerFacts, layers: list[LayerFacts]) -> Settings:
    """FP8 is fitted for both Q and K, which suits kvq's attention as well as the engine's."""
    if cause := format_refusal(worker, layers):
        raise InputError(cause)
    for layer in layers:
        if layer.format and layer.format.needs_profile:
            return Settings(cache=layer.format.name)
    return Settings(recipe="precise")


def unsupported_reason(worker: WorkerFacts, layers: list[LayerFacts]) -> str | None:
    """Why a fit would be of no use. The default also spares a start one that shapes nothing."""
    if (cause := fitting.obstacle(layers)) or not worker.profile_is_optional:
        return cause
    causes = [
        obstacles.to_scales(one, are_for_latent=one.is_mla)
        or (not one.is_mla and obstacles.to_shaping(one, has_offset=False, is_shared=False))
        for one in layers
    ]
    return obstacles.without_remedy(causes[0]) if causes[0] and all(causes) else None


def neutral_profile(
    worker: WorkerFacts, layers: list[LayerFacts], settings: Settings, shapeable: Collection[int]
) -> Profile:
    """It has the structure of a fit's result."""
    by_index = {layer.index: layer for layer in layers if layer.index is not None}
    shared = {name for one in layers if one.shares_with for name in (one.name, one.shares_with)}
    recipe = Recipe.model_validate(
        {
            "name": neutral.RECIPE,
            "max_model_len": worker.max_model_len,
            "rope": describe_rope(worker.config, worker.max_model_len),
            "cache": None if settings.format.is_native else settings.cache,
            "engine": worker.engine,
        }
    )
    return Profile(
        {index: neutral.scales(layer.heads.total) for index, layer in by_index.items()},
        recipe,
        ModelIdentity.from_config(worker.config, None),
        {
            index: shaping
            for index, layer in by_index.items()
            if index in shapeable
            and layer.name not in shared
            and (shaping := _neutral_shaping(layer, settings))
        },
        latent_layers=frozenset(index for index, layer in by_index.items() if layer.is_mla),
    )


def _neutral_shaping(layer: LayerFacts, settings: Settings) -> Shaping | LatentShaping | None:
    key_size, value_size = layer.head_sizes
    if layer.is_mla:
        return neutral.latent_shaping(key_size - value_size) if key_size > value_size else None
    if key_size > MAX_HEAD_SIZE or (layer.fp8_reason and not settings.format.is_native):
        return None
    return neutral.shaping(settings.format, layer.heads.total, key_size)


def _shapeable(model: LiveModel) -> set[int]:
    """Only a call shows some of what keeps a layer from being shaped."""
    found = set()

    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        found.update([layer] if attend.may_be_shaped else [])
        return attend(q, k, v)

    with model.running(2):
        model.run(tap, [0, 0])
    return set().union(*model.ranks.gather(found))


def _stored_or_fitted(
    runtime: WorkerRuntime, model: LiveModel, settings: Settings
) -> tuple[Profile, Path, bool]:
    logger, start = runtime.logger, time.monotonic()

    def keep_in_memory(error: InputError) -> None:
        if not model.worker.profile_is_optional:
            raise error
        runtime.warn(f"kvq keeps its profile in memory, and fits it at each start. {error}")

    try:
        stored, profile = model.ranks.on_first(lambda: store.find(model, settings))
    except InputError as error:
        keep_in_memory(error)
        return fit(model, settings, logger), IN_MEMORY, False
    if profile:
        line = "kvq reuses the profile %s, found in %.1f s."
        logger.info(line, stored.path, time.monotonic() - start)
        return profile, stored.path, True
    logger.info("kvq fits the %s recipe, once, and stores it in %s.", settings.recipe, stored.path)
    fitted = fit(model, settings, logger)
    try:
        return model.ranks.on_first(lambda: stored.keep(fitted)), stored.path, False
    except InputError as error:
        keep_in_memory(error)
        return fitted, IN_MEMORY, False


def fit(model: LiveModel, settings: Settings, logger: Logger) -> Profile:
    start, lines, on_gpu = time.monotonic(), 0, torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()

    def log_progress(share: float) -> None:
        nonlocal lines
        if (due := int(share * _PROGRESS_LINES)) > lines and share < 1:
            lines = due
            logger.info("kvq has done %.0f%% of the fit.", 100 * share)

    profile = fitting.fit(
        model, settings, text.CALIBRATION_TEXT, on_progress=log_progress, on_warning=logger.warning
    )
    peak = f" and {(torch.cuda.max_memory_allocated() - held) / 1e9:.2f} GB" if on_gpu else ""
    logger.info("kvq fitted the profile in %.1f s%s.", time.monotonic() - start, peak)
    return profile
