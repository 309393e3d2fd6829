"""Makes an engine's own profile follow its weights. Every rank must make the same calls."""

from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING

from kvq_plugin.engines.settings import is_probe_on
from kvq_plugin.runtime.announcement import warn_while
from kvq_plugin.runtime.worker import WorkerRuntime

if TYPE_CHECKING:
    from kvq_plugin.engines.live.model import LiveModel

_WAITING = (
    "A refit is waiting for an empty cache. The old profile serves until no request and no cached "
    "prefix remains."
)


class Need(IntEnum):
    NONE = 0
    WHEN_EMPTY = 1  # The profile in force does no harm.
    NOW = 2  # It does, or may. The adapter preempts the requests, and empties the cache.


class Refitter:
    def __init__(
        self,
        runtime: WorkerRuntime,
        live: Callable[[], "LiveModel"],
        unsupported_reason: str | None = None,
        is_busy: Callable[[], object] = bool,
    ) -> None:
        """The model can never be run for `unsupported_reason`, nor while the engine `is_busy`."""
        self._runtime, self._live = runtime, live
        self._unsupported_reason, self._is_busy = unsupported_reason, is_busy
        self.need = Need.NONE

    def probe(self) -> None:
        """After the weights have changed."""
        self._runtime.watch_clipping()
        self._report(None)
        self.need = self._find_need()
        self._runtime.state.refit_waiting = bool(self.need)
        if self.need:
            self._report(_WAITING)

    def refit(self) -> None:
        """Only while the cache holds nothing."""
        from kvq_plugin.fit import neutral

        # An idle engine may show that none is needed.
        runtime, need, old = self._runtime, self._find_need(), self._runtime.profile
        self.need, runtime.state.refit_waiting = Need.NONE, False
        self._report(None)
        if not (need and old):
            return
        harm, runtime.harm = runtime.harm, None
        failure = self._unsupported_reason or self._fit(harm)
        if failure is None:
            return
        if need is Need.NOW and (harm or not old.recipe.format.needs_profile):
            runtime.replace_profile(neutral.like(old))
            self._report(f"The new weights are served with neutral tables, because {failure}.")
        else:
            self._report(f"The old profile stays in force, because the refit failed: {failure}.")

    def _find_need(self) -> Need:
        from kvq_plugin.engines.live import probing
        from kvq_plugin.fit import neutral

        runtime, profile = self._runtime, self._runtime.profile
        assert profile
        runtime.harm = runtime.state.probe_distance = None
        is_neutral, is_needed = (
            profile.recipe.name == neutral.RECIPE,
            profile.recipe.format.needs_profile,
        )
        if not (is_neutral or is_probe_on()):
            return Need.NONE
        if self._unsupported_reason and (is_neutral or is_needed):
            self._report(f"The new weights were not probed, because {self._unsupported_reason}.")
            return Need.NONE
        if is_neutral:
            return Need.NOW if is_needed else Need.WHEN_EMPTY
        if self._unsupported_reason or self._is_busy():
            return Need.NOW
        try:
            finding = probing.probe(profile, self._live())
        except Exception:  # A model can fail in any way, and the update itself has worked.
            runtime.logger.exception("kvq's probe failed.")
            return Need.NOW
        runtime.harm, runtime.state.probe_distance = finding.harm, finding.distance
        if finding.distance is not None and finding.distance <= probing.MAX_DISTANCE:
            probing.record(finding, runtime)
            return Need.NONE
        return Need.NOW if finding.harm else Need.WHEN_EMPTY

    def _fit(self, harm: str | None) -> str | None:
        """Returns why it failed."""
        from kvq_plugin.engines.live import auto, fitting
        from kvq_plugin.fit import neutral

        runtime, model, outgrown, failure = self._runtime, self._live(), None, None
        assert runtime.profile
        runtime.logger.info("kvq fits a profile to the new weights.")
        try:
            settings = auto.settings_for(model.worker, fitting.all_layers(model))
            profile = neutral.shaped_as(auto.fit(model, settings, runtime.logger), runtime.profile)
            outgrown = runtime.outgrown_layer(profile)
        except Exception as error:  # A model can fail in any way.
            failure = auto.failure_of(error, runtime.logger)
        for layer, cause in model.ranks.gather((outgrown, failure)):
            if layer:
                cause = f"the new weights outgrow the fixed scales of {layer}; restart the engine"
                runtime.harm = harm and cause
            if cause:
                return cause
        runtime.replace_profile(profile)
        runtime.state.refits += 1
        runtime.state.probe_distance = None
        return None

    def _report(self, warning: str | None) -> None:
        warn_while(self._runtime.state, self._runtime.logger, "refit", warning)
