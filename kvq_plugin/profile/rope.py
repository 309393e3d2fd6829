"""A model's rotary embedding as one line of text, the same however its configuration spells it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import text_config

NO_ROPE = "none"

# Spellings outside `rope_parameters`, which older configurations and overrides use.
_LOOSE_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "rotary_dim": "rotary_dim",
}
_DEFAULTS = {"rope_type": "default", "partial_rotary_factor": 1}
# On text, M-RoPE rotates as plain RoPE does.
_SAME_TYPES = {"mrope": "default", "su": "longrope"}
# In these, one RoPE stated for the whole model is scaled only in the full-attention layers.
_UNSCALED_SLIDING_LAYERS = ("olmo3",)
_UNSCALED_FACTS = ("partial_rotary_factor=", "rope_theta=")


def describe_rope(config: Mapping[str, Any], max_model_len: int) -> str:
    config = text_config(config)
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_layer_type = {kind: one for kind, one in parameters.items() if isinstance(one, Mapping)}
    if by_layer_type:
        kinds = sorted(by_layer_type.items())
        return "; ".join(f"{kind}: {_describe(one, config, max_model_len)}" for kind, one in kinds)
    loose = {name: config[key] for key, name in _LOOSE_KEYS.items() if config.get(key)}
    return _describe({**loose, **parameters}, config, max_model_len)


def require_same_rope(
    fitted: str, fitted_length: int, config: Mapping[str, Any], length: int
) -> None:
    """`fitted` is what `describe_rope` gave at calibration, for `fitted_length` tokens."""
    model_type = text_config(config).get("model_type")
    served = describe_rope(config, length)
    wanted = _by_layer_type(fitted, model_type)
    if _by_layer_type(served, model_type) == wanted:
        return
    if _by_layer_type(describe_rope(config, fitted_length), model_type) == wanted:
        raise InputError(
            f"LongRoPE uses other factors at the profile's {fitted_length:,} tokens than at "
            f"{length:,}; serve with --max-model-len {fitted_length} (in SGLang, --context-length "
            f"{fitted_length}), or run `kvq calibrate --max-model-len {length}`"
        )
    raise InputError(
        f"the profile was fitted for another RoPE ({fitted}) than this ({served}); "
        "calibrate with --engine and the flags that you serve with, or use KVQ_PROFILE=auto"
    )


def _by_layer_type(description: str, model_type: str | None) -> dict[str, str]:
    """The key is empty where all layers have the same RoPE."""
    parts = (part.rpartition(": ") for part in description.split("; "))
    ropes = {layer_type: rope for layer_type, _, rope in parts}
    if "" in ropes and model_type in _UNSCALED_SLIDING_LAYERS:
        unscaled = (fact for fact in description.split(", ") if fact.startswith(_UNSCALED_FACTS))
        ropes = {"full_attention": description, "sliding_attention": ", ".join(unscaled)}
    distinct = set(ropes.values())
    return {"": distinct.pop()} if len(distinct) == 1 else ropes


def _describe(parameters: Mapping[str, Any], config: Mapping[str, Any], max_model_len: int) -> str:
    facts = {name: value for name, value in parameters.items() if not name.startswith("mrope")}
    kind = facts.pop("rope_type", None) or facts.get("type") or "default"
    facts.pop("type", None)
    facts["rope_type"] = kind = _SAME_TYPES.get(kind, kind)
    # Engines copy this one between the two places.
    name = "original_max_position_embeddings"
    original = facts.pop(name, None) or config.get(name) or config.get("max_position_embeddings")
    if kind not in ("default", "linear"):
        facts["original_length"] = original
    if kind == "longrope" and original:
        facts["in_use"] = "long" if max_model_len > original else "short"
    stated = sorted(one for one in facts.items() if one[1] not in (None, _DEFAULTS.get(one[0])))
    return ", ".join(f"{name}={_text(value)}" for name, value in stated) or NO_ROPE


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return hashlib.sha256(" ".join(map(_text, value)).encode()).hexdigest()[:8]
    return f"{value:.8g}" if isinstance(value, int | float) else str(value)
