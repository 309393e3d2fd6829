"""Asks start-up's own plan about the forecast facts."""

from collections.abc import Iterator, Sequence

import torch
from pydantic import BaseModel

from kvq_plugin.engines import transfer
from kvq_plugin.engines.forecast.capacity import Capacity, capacity
from kvq_plugin.engines.forecast.setup import Setup
from kvq_plugin.engines.live import auto, fitting
from kvq_plugin.engines.settings import is_disabled
from kvq_plugin.engines.startup import cannot_fit_auto
from kvq_plugin.errors import InputError
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.announcement import UNUSED_PROFILE
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.plan import LayerPlan, Refusal, plan
from kvq_plugin.shaping.transform import MAX_HEAD_SIZE, Shaping


class LayerOutcome(BaseModel):
    """The fields mean what they do in the status."""

    index: int | None
    backend: str
    written_by_kvq: bool
    reason: str | None
    attended_by_kvq: bool
    attention_reason: str | None
    has_profile_scales: bool
    is_shaped: bool
    notes: list[str]


class Outcome(BaseModel):
    format_version: int = 1
    engine: str
    cache: str
    max_model_len: int
    refusal: str | None = None
    layers: list[LayerOutcome] = []
    capacity: Capacity | None = None
    warnings: list[str] = []
    unread_flags: list[str] = []


def forecast(setup: Setup, profile: Profile | None, *, is_auto: bool) -> Outcome:
    outcome = Outcome(engine=setup.engine, cache=setup.cache, max_model_len=setup.max_model_len)
    worker = setup.worker_facts(profile_is_auto=is_auto)
    if is_disabled():
        outcome.warnings.append("KVQ_DISABLE is set. This is what start-up would do without it.")
    try:
        layers = [setup.facts_of(shape) for shape in setup.model.layers]
        if profile:
            profile.model.require_same_as(setup.model.identity)
        elif is_auto and worker.has_quantized_cache:
            profile = _as_auto_would_fit(setup, worker, layers, outcome.warnings)
        plans = plan(worker, layers, profile)
        if isinstance(plans, Refusal):
            raise InputError(plans.cause)
        outcome.warnings += _warnings(setup, worker, profile, is_auto=is_auto)
    except InputError as error:
        outcome.refusal = str(error)
        return outcome
    outcome.layers = [_outcome_of(layer, plans[layer.name]) for layer in layers]
    outcome.capacity = room = capacity(setup, worker, layers, plans)
    if room and room.tokens < worker.max_model_len:
        outcome.warnings.append(
            f"The cache would not hold one request of {worker.max_model_len:,} tokens, "
            "so the engine may not start."
        )
    if setup.model.has_state:
        outcome.warnings.append("The other layers' recurrent state will take some of the memory.")
    return outcome


def _warnings(
    setup: Setup, worker: WorkerFacts, profile: Profile | None, *, is_auto: bool
) -> Iterator[str]:
    if not worker.has_quantized_cache and (profile or is_auto):
        yield UNUSED_PROFILE
    used = profile if worker.has_quantized_cache else None
    if setup.has_peers and is_auto and used:
        yield "Peers need KVQ_PEERS_PROFILE, whose value only the fit will give."
    elif setup.has_peers:
        sha256, is_shaped = (digest(used), bool(used.shaping)) if used else (None, False)
        yield from filter(None, [transfer.check_peers(sha256, is_shaped=is_shaped)])


def _as_auto_would_fit(
    setup: Setup, worker: WorkerFacts, layers: list[LayerFacts], warnings: list[str]
) -> Profile | None:
    """One with the structure of the fit's result. No decision depends on its numbers."""
    if setup.fit_unsupported_reason:
        raise cannot_fit_auto(setup.fit_unsupported_reason)
    settings = auto.settings_for(worker, layers)
    if cause := fitting.obstacle(layers):
        warnings.append(auto.fits_nothing(cause))
        return None
    recipe = Recipe(
        name=settings.recipe,
        max_model_len=worker.max_model_len,
        rope=describe_rope(worker.config, worker.max_model_len),
        cache="kvq4" if settings.format.needs_profile else None,
    )
    by_index = {layer.index or 0: layer for layer in layers}
    shaping = {at: _halving(one) for at, one in by_index.items() if _would_be_shaped(one, layers)}
    if recipe.cache and (unshaped := by_index.keys() - shaping.keys()):
        cause = "its keys cannot be shaped"
        raise InputError(
            obstacles.cannot_have_format(by_index[min(unshaped)].name, recipe.format, cause)
        )
    return Profile(
        dict.fromkeys(by_index, LayerScales(torch.ones(1), torch.ones(1))),
        recipe,
        shaping=shaping,
        latent_layers=frozenset(at for at, one in by_index.items() if one.is_mla),
    )


def _would_be_shaped(layer: LayerFacts, layers: Sequence[LayerFacts]) -> bool:
    is_shared = layer.shares_with or any(one.shares_with == layer.name for one in layers)
    return obstacles.may_ever_shape(layer) and not is_shared and layer.head_size <= MAX_HEAD_SIZE


def _halving(layer: LayerFacts) -> Shaping:
    """It moves a factor of 2 from one channel of Q to K's."""
    heads, size = layer.heads.total, layer.head_size
    gain, identity = torch.ones(heads, 2, size), torch.eye(size).half().expand(heads, 2, -1, -1)
    gain[..., 0] = torch.tensor([0.5, 2])
    zeros = identity.new_zeros(()).expand_as(identity)
    return Shaping(torch.zeros(heads, size), gain, identity, zeros, torch.ones(1))


def _outcome_of(layer: LayerFacts, planned: LayerPlan) -> LayerOutcome:
    return LayerOutcome(
        index=layer.index,
        backend=layer.backend.name,
        written_by_kvq=planned.left_to_engine is None,
        reason=planned.left_to_engine,
        attended_by_kvq=planned.attention_fallback_reason is None,
        attention_reason=planned.attention_fallback_reason,
        has_profile_scales=planned.scales is not None,
        is_shaped=planned.shaping is not None,
        notes=list(planned.notes),
    )
