"""kvq's part of a dry run: its real start-up, without the steps that run the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kvq_plugin.engines.dry_run.outcome import Capacity, LayerOutcome, Outcome
from kvq_plugin.engines.dry_run.stubs import override, stub
from kvq_plugin.engines.live import auto, fitting
from kvq_plugin.engines.settings import AUTO, PEERS_VARIABLE, peers_profile
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.worker import WorkerRuntime
from kvq_plugin.shaping.transform import MAX_HEAD_SIZE, Shaping


def follow_startup() -> list[WorkerRuntime]:
    """The list gets this process's runtime, once that has its layers."""
    runtimes, attach = [], WorkerRuntime.attach

    def attach_unfitted(
        runtime: WorkerRuntime, worker: WorkerFacts, layers: Any, *args: Any, **options: Any
    ) -> None:
        runtimes.append(runtime)
        if worker.profile_is_auto and worker.has_quantized_cache:
            _skip_fit(runtime, worker, [layer.facts for layer in layers])
        attach(runtime, worker, layers, *args, **options)

    stub("kvq_plugin.ops.kernels", "load")
    override("kvq_plugin.runtime.worker:WorkerRuntime", attach=attach_unfitted)
    override("kvq_plugin.engines.startup:Startup", run=lambda self, world, live, attach: attach())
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
    by_index = {layer.index: layer for layer in layers if layer.index is not None}
    settings = auto.settings_for(worker, list(by_index.values()))
    if cause := fitting.obstacle(list(by_index.values())):
        runtime.warn(auto.fits_nothing(cause))
        return
    recipe = Recipe(
        name=settings.recipe,
        max_model_len=worker.max_model_len,
        rope=describe_rope(worker.config, worker.max_model_len),
        engine=worker.engine,
    ).model_copy(update={"cache": None if settings.format.is_native else settings.cache})
    profile = Profile(
        dict.fromkeys(by_index, LayerScales(torch.ones(1), torch.ones(1))),
        recipe,
        shaping={at: _shaping(one) for at, one in by_index.items() if _is_shaped(one, layers)},
        latent_layers=frozenset(at for at, one in by_index.items() if one.is_mla),
    )
    runtime.use_profile(profile, Path(AUTO))
    assert runtime.state.profile
    runtime.state.profile.sha256 = peers_profile() or "DIGEST"
    if peers_profile():
        runtime.warn(f"Only the fit will show whether {PEERS_VARIABLE} names its profile.")


def _is_shaped(layer: LayerFacts, layers: Sequence[LayerFacts]) -> bool:
    is_shared = layer.shares_with or any(one.shares_with == layer.name for one in layers)
    return obstacles.may_ever_shape(layer) and not is_shared and layer.head_size <= MAX_HEAD_SIZE


def _shaping(layer: LayerFacts) -> Shaping:
    """It moves a factor of 2 from one channel of Q to K's."""
    heads, size = layer.heads.total, layer.head_size
    gain, identity = torch.ones(heads, 2, size), torch.eye(size).half().expand(heads, 2, -1, -1)
    gain[..., 0] = torch.tensor([0.5, 2])
    return Shaping(torch.zeros(heads, size), gain, identity, identity * 0, torch.ones(1))
