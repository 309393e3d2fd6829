"""The recipes by name. Each is a module whose `calibrate` is a `Calibrate`."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources.protocol import Source

if TYPE_CHECKING:
    from kvq_plugin.fit.settings import Settings

# Named by path, because each imports the settings, which check a name against these.
RECIPES = {"absmax": "kvq_plugin.fit.absmax", "precise": "kvq_plugin.fit.precise"}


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


def recipe_named(name: str) -> Calibrate:
    calibrate: Calibrate = resolve_name(f"{RECIPES[name]}:calibrate")
    return calibrate
