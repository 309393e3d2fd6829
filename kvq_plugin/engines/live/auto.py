"""KVQ_PROFILE=auto: the stored profile of this model, which its first start fits."""

import time
from logging import Logger
from pathlib import Path

import torch

from kvq_plugin.engines.live import fitting
from kvq_plugin.engines.live.model import LiveModel
from kvq_plugin.engines.settings import profile_store
from kvq_plugin.errors import InputError
from kvq_plugin.fit.absmax import SEQUENCE_TOKENS
from kvq_plugin.fit.recipes import REVISION
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.fingerprint import fingerprint
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.store import StoredProfile
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.plan import attention_fallback_reason, format_refusal
from kvq_plugin.runtime.worker import WorkerRuntime
from kvq_plugin.sources import text

_PROGRESS_LINES = 5


def provide(runtime: WorkerRuntime, model: LiveModel) -> bool:
    """Returns whether it has just been fitted to this model."""
    logger, fitted = runtime.logger, None
    start, layers = time.monotonic(), fitting.all_layers(model)
    settings = settings_for(model.worker, layers)
    if cause := fitting.obstacle(layers):
        runtime.warn(fits_nothing(cause))
        return False
    if settings.recipe == "absmax":
        logger.info("kvq fits scales alone for this model, because MLA's latent cannot be shaped.")
    stored = model.ranks.on_first(lambda: StoredProfile(profile_store(), _key(model, settings)))
    if profile := model.ranks.on_first(stored.find):
        logger.info(
            "kvq reuses the profile %s, found in %.1f s.", stored.path, time.monotonic() - start
        )
    else:
        fitted = _fit(model, settings, stored.path, logger)
        profile = model.ranks.on_first(lambda: stored.keep(fitted))
    runtime.use_profile(profile, stored.path)
    return fitted is not None


def fits_nothing(cause: str) -> str:
    return f"KVQ_PROFILE=auto fits nothing: {cause}."


def settings_for(worker: WorkerFacts, layers: list[LayerFacts]) -> Settings:
    if cause := format_refusal(worker, layers):
        raise InputError(cause)
    for layer in layers:
        if layer.format and layer.format.needs_profile:
            return Settings(cache=layer.format.name)
    if all(layer.is_mla for layer in layers):
        return Settings(recipe="absmax")
    rounds_query = any(attention_fallback_reason(worker, one) for one in layers if one.format)
    return Settings(recipe="precise", attention="stock" if rounds_query else "kvq")


def _key(model: LiveModel, settings: Settings) -> str:
    """Parallelism is left out, because a profile serves at any."""
    return fingerprint(
        {
            **model.checkpoint.facts(),
            "config": model.config,
            "context": model.context,
            "engine": model.worker.engine,
            "revision": REVISION,
            "settings": settings.model_dump(),
            "text": text.digest(text.CALIBRATION_TEXT),
            "sequence": min(model.longest_run or SEQUENCE_TOKENS, SEQUENCE_TOKENS),
        }
    )


def _fit(model: LiveModel, settings: Settings, path: Path, logger: Logger) -> Profile:
    logger.info("kvq fits the %s recipe, once, and stores it in %s.", settings.recipe, path)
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
