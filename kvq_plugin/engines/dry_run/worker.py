"""kvq's part of a dry run: its real start-up, without the steps that run the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvq_plugin.engines.dry_run.outcome import Capacity, LayerOutcome, Outcome
from kvq_plugin.engines.dry_run.stubs import override, stub
from kvq_plugin.engines.live import auto
from kvq_plugin.engines.settings import AUTO, PEERS_VARIABLE, peers_profile
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.announcement import fits_nothing
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.worker import WorkerRuntime


def follow_startup() -> list[WorkerRuntime]:
    """The list gets this process's runtime, once that has its layers."""
    runtimes, fitting_runtimes, attach = [], [], WorkerRuntime.attach

    def run(startup: Any, _world: Any, _live: Any, attach: Callable[[], None]) -> None:
        fitting_runtimes.extend([startup._runtime] * startup.fits_own)
        attach()

    def attach_unfitted(
        runtime: WorkerRuntime, worker: WorkerFacts, layers: Any, *args: Any, **options: Any
    ) -> None:
        runtimes.append(runtime)
        if runtime in fitting_runtimes:
            _skip_fit(runtime, worker, [layer.facts for layer in layers])
        attach(runtime, worker, layers, *args, **options)

    stub("kvq_plugin.ops.kernels", "load", has_code_for=True)
    override("kvq_plugin.runtime.worker:WorkerRuntime", attach=attach_unfitted)
    override("kvq_plugin.engines.startup:Startup", run=run)
    return runtimes


def record(runtimes: list[WorkerRuntime], capacity: Capacity, outcome: Outcome) -> None:
    """Adds a pipeline stage. The one that holds the fewest tokens limits them all."""
    outcome.capacity = min(capacity, outcome.capacity or capacity, key=lambda one: one.tokens)
    if not runtimes:
        outcome.warnings = ["kvq would do nothing: it is disabled, or the engine does not load it."]
        return
    state = runtimes[0].state
    capacity.requests_with_window = state.recent_window.requests if state.recent_window else 0
    outcome.warnings = list(dict.fromkeys([*outcome.warnings, *state.warnings]))
    outcome.layers += [
        LayerOutcome(
            index=layer.index,
            backend=layer.backend or "",
            cache_format=layer.cache_format,
            written_by_kvq=layer.reason is None,
            reason=layer.reason,
            attended_by_kvq=layer.attention_fallback_reason is None,
            attention_reason=layer.attention_fallback_reason,
            has_profile_scales=layer.source == "profile",
            is_shaped=bool(layer.transforms),
            notes=layer.notes,
        )
        for layer in state.layers
    ]


def _skip_fit(runtime: WorkerRuntime, worker: WorkerFacts, layers: list[LayerFacts]) -> None:
    """Uses a profile with the structure of the fit's result. The plan ignores its numbers."""
    served = [layer for layer in layers if layer.index is not None]
    settings = auto.settings_for(worker, served)
    if cause := auto.unsupported_reason(worker, served):
        runtime.warn(fits_nothing(cause))
        return
    shapeable = [layer.index or 0 for layer in served if obstacles.may_ever_shape(layer)]
    runtime.use_profile(auto.neutral_profile(worker, layers, settings, shapeable), Path(AUTO))
    assert runtime.state.profile
    runtime.state.profile.sha256 = peers_profile() or "DIGEST"
    if peers_profile():
        runtime.warn(f"Only the fit will show whether {PEERS_VARIABLE} names its profile.")
