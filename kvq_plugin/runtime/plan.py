"""Decides how each layer is served. This is a pure function of the facts and the profile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import text_config
from kvq_plugin.profile.profile import LayerScales, Profile
from kvq_plugin.profile.rope import NO_ROPE
from kvq_plugin.runtime import obstacles
from kvq_plugin.runtime.facts import LayerFacts, WorkerFacts
from kvq_plugin.runtime.sharding import collapse_notes, scales_for_rank
from kvq_plugin.shaping.cache_error import CacheError
from kvq_plugin.shaping.channel_order import channel_order
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import Shaping

STOCK_MODE = "KVQ_ATTENTION is stock"
_ROOM = 16  # It leaves a layer's largest value nine octaves above FP8's subnormals.
_DRAFT = "it is a draft model's, whose errors the served model corrects"
FITTED_FOR_KVQ = (
    "the profile was fitted for kvq's attention, and gains less under the engine's; "
    "calibrate without --attention kvq"
)


@dataclass(frozen=True)
class LayerPlan:
    left_to_engine: str | None  # why kvq does not write the cache
    scales: LayerScales | None = None  # this rank's; None keeps the engine's own
    shaping: Shaping | LatentShaping | None = None  # this rank's, in the engine's channel order
    transforms: tuple[str, ...] = ()  # of the whole layer's shaping
    notes: tuple[str, ...] = ()
    attention_fallback_reason: str | None = None  # why the engine keeps its own attention kernel
    is_sampled: bool = False  # for the live error
    expected_error: CacheError | None = None
    has_fixed_scales: bool = False  # A refit must keep them: graphs may hold them as constants.


@dataclass(frozen=True)
class Refusal:
    cause: str  # with the remedy
    is_about_profile: bool = True


class _CannotShape(Exception):
    """Its message is the cause."""


def plan(
    worker: WorkerFacts, layers: Sequence[LayerFacts], profile: Profile | None
) -> dict[str, LayerPlan] | Refusal:
    """A plan for each layer's name, or why the engine must not start."""
    if cause := format_refusal(worker, layers):
        return Refusal(cause, is_about_profile=False)
    try:
        _require_fitted_format(layers, profile)
        plans = {layer.name: _plan_layer(worker, layer, layers, profile) for layer in layers}
        if profile and worker.has_quantized_cache:
            _require_taken(worker, layers, profile)
        if profile and any(one.shaping for one in plans.values()):
            profile.require_fit_for(worker.config, worker.max_model_len)
    except InputError as error:
        return Refusal(str(error))
    for layer in layers:
        reason = attention_fallback_reason(worker, layer)
        if reason and (refusal := fallback_refusal(worker, layer, reason)):
            return Refusal(refusal, is_about_profile=False)
        own = plans[layer.name]
        is_misfit = reason and own.shaping and profile and profile.recipe.attention == "kvq"
        notes = (*own.notes, FITTED_FOR_KVQ) if is_misfit else own.notes
        is_sampled = bool(worker.sampling_percent) and obstacles.may_sample(
            layer, is_attended=not reason
        )
        plans[layer.name] = replace(
            own, attention_fallback_reason=reason, notes=notes, is_sampled=is_sampled
        )
    return plans


def plan_draft(
    draft: WorkerFacts, layers: Sequence[LayerFacts], profile: Profile
) -> dict[str, LayerPlan] | Refusal:
    """With a profile of its own, which numbers its layers from 0, wherever the engine starts."""
    numbered = [replace(layer, index=index) for index, layer in enumerate(layers)]
    if len(layers) == len(profile.layers):  # Only some of a hybrid's layers have a cache.
        numbered = [replace(one, index=at) for one, at in zip(layers, profile.layers, strict=True)]
    plans = plan(replace(draft, attention="stock", sampling_percent=0), numbered, profile)
    if isinstance(plans, Refusal):
        return Refusal(plans.cause.replace("KVQ_PROFILE", "KVQ_DRAFT_PROFILE"))
    return {name: replace(one, attention_fallback_reason=_DRAFT) for name, one in plans.items()}


def format_refusal(worker: WorkerFacts, layers: Sequence[LayerFacts]) -> str | None:
    """Why these layers cannot use their format with any profile."""
    for layer in layers:
        if layer.format and (cause := obstacles.to_format(worker, layer, layers)):
            return obstacles.cannot_have_format(layer.name, layer.format, cause)
    return None


def attention_fallback_reason(worker: WorkerFacts, layer: LayerFacts) -> str | None:
    """Why the layer keeps the engine's attention kernel. No profile changes that."""
    if worker.attention == "stock":
        return STOCK_MODE
    if layer.index is None:
        return _DRAFT
    return obstacles.to_attending(layer)


def fallback_refusal(worker: WorkerFacts, layer: LayerFacts, reason: str) -> str | None:
    """Why the engine must not start with its own kernel in a layer, as `reason` would have it."""
    if layer.format and not layer.format.is_native:
        return obstacles.cannot_have_format(layer.name, layer.format, reason)
    cannot_attend = f"kvq cannot attend in {layer.name}: {reason}"
    if layer.stock_refusal:
        return f"{cannot_attend}. Nor can the engine: {layer.stock_refusal}"
    if worker.attention in ("kvq", "joined") and layer.format and layer.index is not None:
        return f"KVQ_ATTENTION={worker.attention}, but {cannot_attend}; set KVQ_ATTENTION=auto"
    return None


def _plan_layer(
    worker: WorkerFacts, layer: LayerFacts, layers: Sequence[LayerFacts], profile: Profile | None
) -> LayerPlan:
    is_attended = attention_fallback_reason(worker, layer) is None
    left_to_engine = obstacles.to_writing(layer, is_attended=is_attended)
    notes = _notes(layer, is_attended=is_attended)
    # A cache has its writer's K and V scales, in a form that all of its readers can use.
    writer = next((one for one in layers if one.name == layer.shares_with), layer)
    if profile is None or layer.format is None or writer.index is None:
        return LayerPlan(left_to_engine, notes=tuple(notes))
    users = [one for one in layers if writer.name in (one.name, one.shares_with)]
    for user in users if worker.profile_is_optional else [layer]:
        if cause := obstacles.to_scales(user, are_for_latent=writer.index in profile.latent_layers):
            if not worker.profile_is_optional or layer.format.needs_profile:
                raise InputError(f"cannot be used for {layer.name}: {cause}")
            notes.append(f"no profile, because {obstacles.without_remedy(cause)}")
            return LayerPlan(left_to_engine, notes=tuple(notes))

    stored = profile.layer(writer.index, writer.heads.total)
    shaping, transforms = None, []
    if layer.format.needs_profile and layer.index not in profile.shaping:
        cause = "the profile does not shape it"
        raise InputError(obstacles.cannot_have_format(layer.name, layer.format, cause))
    if layer.index is not None and layer.index in profile.shaping:
        try:
            shaping, note = _shaping(worker, layer, layer.index, profile, is_shared=len(users) > 1)
        except _CannotShape as error:
            if layer.format.needs_profile:
                cause = obstacles.cannot_have_format(layer.name, layer.format, str(error))
                raise InputError(cause) from None
            if not worker.has_own_profile:
                raise obstacles.cannot_shape(layer.name, str(error)) from None
            note = f"scales alone, because {error}"
        notes += [note] if note else []
    if shaping and layer.index is not None:
        wanted, transforms = profile.scales_in_force(layer.index), profile.steps(layer.index)
    else:
        own = None if layer.index is None else profile.layers.get(layer.index)
        wanted = LayerScales(stored.k_scale, stored.v_scale, own.q_scale if own else None)

    # SGLang folds a shared cache's scales into its readers' constants.
    is_fixed = worker.may_refit and (len(users) > 1 or not is_attended)
    if is_fixed:
        wanted = _with_room_to_grow(wanted, is_shaped=isinstance(shaping, Shaping))
    per_head = all(one.backend.reads_per_head_scales for one in users)
    notes += collapse_notes(wanted, layer.backend.name, per_head=per_head)
    scales = scales_for_rank(wanted, layer.heads, per_head=per_head, format=layer.format)
    fitted = (profile.format_of(writer.index), profile.steps(writer.index))
    is_as_fitted = (layer.format, transforms) == fitted
    expected = profile.expected_error.get(writer.index) if is_as_fitted else None
    return LayerPlan(
        left_to_engine,
        scales,
        shaping,
        tuple(transforms),
        tuple(notes),
        expected_error=expected,
        has_fixed_scales=is_fixed,
    )


def _with_room_to_grow(scales: LayerScales, *, is_shaped: bool) -> LayerScales:
    """Towards stock's scale of 1. Shaped K has the size of shaped Q, which is at 1 already."""
    roomy = {name: one.maximum((one * _ROOM).clamp_max(1)) for name, one in scales.items()}
    if is_shaped:
        roomy["k_scale"] = scales.k_scale.clamp_min(1)
    return LayerScales(**roomy)


def _notes(layer: LayerFacts, *, is_attended: bool) -> list[str]:
    if layer.index is None:
        return ["a draft model's layer, which no profile covers"]
    is_partly_written = not is_attended and len(layer.backend.own_writers) < len(
        layer.backend.names
    )
    notes = [obstacles.own_write(name) for name in layer.backend.own_writers if is_partly_written]
    return notes + [f"FP8, because {layer.fp8_reason}"] * bool(layer.fp8_reason)


def _shaping(
    worker: WorkerFacts, layer: LayerFacts, index: int, profile: Profile, *, is_shared: bool
) -> tuple[Shaping | LatentShaping, str | None]:
    shaping = profile.shaping_of(index, layer.heads.total, *layer.head_sizes)
    has_offset = "offset" in shaping.transforms
    if cause := obstacles.to_shaping(layer, has_offset=has_offset, is_shared=is_shared):
        raise _CannotShape(cause)
    if isinstance(shaping, LatentShaping):  # Both engines keep the checkpoint's order of channels.
        return shaping, None
    try:
        channels = channel_order(
            layer.channels,
            layer.head_size,
            fitted_pairs=profile.recipe.rope_pairs,
            has_rope=profile.recipe.rope != NO_ROPE,
            model_type=profile.model.model_type or text_config(worker.config).get("model_type"),
            is_own_fit=profile.recipe.engine == worker.engine,
        )
    except InputError as error:
        raise _CannotShape(error) from None
    shaping = shaping.of_heads(layer.heads.first, layer.heads.count)
    if channels.order is not None:
        shaping = shaping.for_channels(channels.order)
    return shaping, channels.note


def _require_fitted_format(layers: Sequence[LayerFacts], profile: Profile | None) -> None:
    """A profile for fewer bits also serves the FP8 layers of a model that has both formats."""
    formats = {one.format for one in layers if one.format and one.index is not None}
    fitted = profile.recipe.format if profile else None
    for format in formats:
        if format.needs_profile and format != fitted:
            raise InputError(obstacles.needs_profile(format))
    is_asked_for = fitted in formats or any(one.fp8_reason for one in layers)
    if fitted and fitted.needs_profile and formats and not is_asked_for:
        raise InputError(
            f"was fitted for a {fitted.name} cache, not FP8; use --kv-cache-dtype {fitted.name}, "
            "or calibrate without --cache"
        )


def _require_taken(worker: WorkerFacts, layers: Sequence[LayerFacts], profile: Profile) -> None:
    is_expected = worker.stage is None or any(index in worker.stage for index in profile.layers)
    if is_expected and not any(one.format and one.index is not None for one in layers):
        raise InputError(
            "no layer takes this profile, since kvq finds no attention layer with a plain "
            "FP8 cache in the model; use --kv-cache-dtype fp8_e4m3, or unset KVQ_PROFILE"
        )
