"""A model's rotary embedding as one line of text, the same however its configuration spells it."""

import hashlib
from collections.abc import Mapping
from typing import Any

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
# Multimodal positions turn text as plain ones do.
_SAME_TYPES = {"mrope": "default", "su": "longrope"}


def describe_rope(config: Mapping[str, Any], max_model_len: int) -> str:
    config = text_config(config)
    parameters = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_layer_type = {kind: one for kind, one in parameters.items() if isinstance(one, Mapping)}
    if by_layer_type:
        kinds = sorted(by_layer_type.items())
        return "; ".join(f"{kind}: {_describe(one, config, max_model_len)}" for kind, one in kinds)
    loose = {name: config[key] for key, name in _LOOSE_KEYS.items() if config.get(key)}
    return _describe({**loose, **parameters}, config, max_model_len)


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
