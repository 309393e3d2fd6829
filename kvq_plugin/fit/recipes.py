"""The recipes by name. Settings checks a name against the same ones."""

from collections.abc import Callable
from pathlib import Path

from kvq_plugin.fit import absmax, latent, precise
from kvq_plugin.fit.expected_error import with_expected_error
from kvq_plugin.fit.probe import with_probe
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.identity import uses_mla
from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources.protocol import Source

RECIPES = {"absmax": absmax.calibrate, "precise": precise.calibrate}
# Part of the key of a stored `auto` profile. Raise it where old fits should be made again.
REVISION = 2


def fit_profile(
    model: Source,
    settings: Settings,
    path: Path,
    *,
    max_model_len: int | None = None,
    on_progress: Callable[[float], None],
    on_warning: Callable[[str], None],
) -> Profile:
    is_latent = settings.recipe == "precise" and uses_mla(model.config)
    calibrate = latent.calibrate if is_latent else RECIPES[settings.recipe]
    profile = calibrate(
        model,
        settings,
        path,
        max_model_len=max_model_len,
        on_progress=on_progress,
        on_warning=on_warning,
    )
    return with_probe(model, with_expected_error(model, profile, path))
