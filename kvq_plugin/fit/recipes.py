"""The recipes by name. Each is a module whose `calibrate` is a `Calibrate`."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from kvq_plugin.fit.expected_error import with_expected_error
from kvq_plugin.fit.probe import with_probe
from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources.protocol import Source

if TYPE_CHECKING:
    from kvq_plugin.fit.settings import Settings

# Named by path, because each imports the settings, which check a name against these.
RECIPES = {"absmax": "kvq_plugin.fit.absmax", "precise": "kvq_plugin.fit.precise"}
# Part of the key of a stored `auto` profile. Raise it where old fits should be made again.
REVISION = 2


class Calibrate(Protocol):
    def __call__(
        self,
        model: Source,
        settings: "Settings",
        path: Path,
        *,
        max_model_len: int | None,
        on_progress: Callable[[float], None],
        on_warning: Callable[[str], None],
    ) -> Profile: ...


def fit_profile(
    model: Source,
    settings: "Settings",
    path: Path,
    *,
    max_model_len: int | None = None,
    on_progress: Callable[[float], None],
    on_warning: Callable[[str], None],
) -> Profile:
    calibrate: Calibrate = resolve_name(f"{RECIPES[settings.recipe]}:calibrate")
    profile = calibrate(
        model,
        settings,
        path,
        max_model_len=max_model_len,
        on_progress=on_progress,
        on_warning=on_warning,
    )
    return with_probe(model, with_expected_error(model, profile, path))
