"""Which of a worker's layers are shaped, and the refusals that hold in every engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvq_plugin.errors import InputError
from kvq_plugin.formats import E4M3, dtype_name
from kvq_plugin.profile.channel_order import channel_order
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import NO_ROPE
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.shaping import Shaping

SCALES_ONLY = "a profile made with --recipe absmax has no such limit"


@dataclass(frozen=True)
class ShapingPlan:
    shaping: Shaping  # this rank's heads, in the engine's channel order
    steps: list[str]
    note: str | None


def plan_shaping(
    profile: Profile, layers: Sequence[EngineLayer], model_type: str | None
) -> dict[str, ShapingPlan]:
    """By the name of each layer that is shaped."""
    shared = {layer.state.shares_with for layer in layers}
    planned = {}
    for layer in layers:
        state = layer.state
        if state.index is None or state.fp8_dtype is None:
            continue
        shaping = profile.shaping_of(state.index, state.heads.total, layer.head_size)
        if shaping is None:
            continue
        if cause := layer.refusal or _obstacle(layer, shaping, is_shared=state.name in shared):
            raise cannot_shape(state.name, cause)
        try:
            channels = channel_order(
                layer.channels,
                layer.head_size,
                fitted_pairs=profile.recipe.rope_pairs,
                has_rope=profile.recipe.rope != NO_ROPE,
                model_type=profile.model.model_type or model_type,
            )
        except InputError as error:
            raise cannot_shape(state.name, str(error)) from None
        shaping = shaping.of_heads(state.heads.first, state.heads.count)
        if channels.order is not None:
            shaping = shaping.for_channels(channels.order)
        planned[state.name] = ShapingPlan(shaping, profile.steps(state.index), channels.note)
    return planned


def cannot_shape(layer_name: str, cause: str) -> InputError:
    return InputError(f"cannot shape {layer_name}: {cause}; {SCALES_ONLY}")


def _obstacle(layer: EngineLayer, shaping: Shaping, *, is_shared: bool) -> str | None:
    if is_shared or layer.state.shares_with:
        return "several layers attend to its cache"
    if layer.state.reason and not layer.keeps_shaped_keys:
        return f"kvq does not write its cache ({layer.state.reason})"
    if layer.state.fp8_dtype != dtype_name(E4M3.dtype):
        return f"its cache is {layer.state.fp8_dtype}; use --kv-cache-dtype fp8_e4m3"
    if layer.level_of_logits_matters() and shaping.offset.any():
        return "an offset changes attention with sinks or capped logits; calibrate on this model"
    return layer.shaping_obstacle()
