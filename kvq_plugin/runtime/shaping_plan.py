"""Which of a worker's layers are shaped, and the refusals that hold in every engine."""

from collections.abc import Sequence

from kvq_plugin.errors import InputError
from kvq_plugin.formats import E4M3, dtype_name
from kvq_plugin.profile.profile import Profile
from kvq_plugin.runtime.engine_layer import EngineLayer
from kvq_plugin.shaping import Shaping

SCALES_ONLY = "a profile made with --recipe absmax has no such limit"


def plan_shaping(profile: Profile, layers: Sequence[EngineLayer]) -> dict[str, Shaping]:
    """This rank's heads of each shaped layer, by the layer's name."""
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
            raise InputError(f"cannot shape {state.name}: {cause}; {SCALES_ONLY}")
        planned[state.name] = shaping.of_heads(state.heads.first, state.heads.count)
    return planned


def _obstacle(layer: EngineLayer, shaping: Shaping, *, is_shared: bool) -> str | None:
    if is_shared or layer.state.shares_with:
        return "several layers attend to its cache"
    if layer.state.reason:
        return f"kvq does not write its cache ({layer.state.reason})"
    if layer.state.fp8_dtype != dtype_name(E4M3.dtype):
        return f"its cache is {layer.state.fp8_dtype}; use --kv-cache-dtype fp8_e4m3"
    if layer.level_of_logits_matters() and shaping.offset.any():
        return "an offset changes attention with sinks or capped logits; calibrate on this model"
    return layer.shaping_obstacle()
