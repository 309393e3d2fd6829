"""The JSON of SGLang's --quantization-param-path and of early vLLM: one number for K and V."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict

from kvq_plugin.errors import InputError
from kvq_plugin.formats.fp8 import E4M3, E4M3FNUZ, format_of
from kvq_plugin.profile.identity import MAX_LAYERS, ModelIdentity
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe, require_layers
from kvq_plugin.text_formats import read_json, validated

_DTYPES = {"float8_e4m3fn": E4M3.dtype, "float8_e4m3fnuz": E4M3FNUZ.dtype}


class _Cache(BaseModel):
    dtype: str
    scaling_factor: dict[str, dict[str, Any]]


class _Document(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_type: str | None = None
    kv_cache: _Cache


def read(path: Path) -> Profile:
    """A layer takes the largest of its ranks' scales, which clips nothing that they did not."""
    document = validated(_Document, read_json(path))
    dtype = _DTYPES.get(document.kv_cache.dtype.strip().lower())
    if dtype is None:
        raise InputError(f"its scales are for {document.kv_cache.dtype!r}, not float8_e4m3fn")

    ranks = [_parse_rank(layers) for layers in document.kv_cache.scaling_factor.values()]
    count = max((max(rank, default=-1) for rank in ranks), default=-1) + 1
    for rank in ranks:
        require_layers(set(rank), set(range(count)))
    layers = {}
    for index in range(count):
        scale = torch.tensor([max(rank[index] for rank in ranks) / format_of(dtype).scale_factor])
        layers[index] = LayerScales(scale.float(), scale.float().clone())
    model_type = (document.model_type or "").strip().lower() or None
    model = ModelIdentity(model_type=model_type, layers=count or None)
    return Profile(layers, Recipe(name="sglang-json"), model)


def _parse_rank(layers: dict[str, Any]) -> dict[int, float]:
    scales: dict[int, float] = {}
    for key, value in layers.items():
        if not re.fullmatch(r"[0-9]{1,9}", key) or int(key) >= MAX_LAYERS:
            raise InputError(f"{key!r} is not a layer number below {MAX_LAYERS}")
        if int(key) in scales:
            raise InputError(f"lists layer {int(key)} twice")
        try:
            scale = float("nan" if isinstance(value, bool) else value)
        except (TypeError, ValueError, OverflowError):
            scale = float("nan")
        if not 0 < scale < float("inf"):
            raise InputError(f"layer {key}: {value!r} is not a positive, finite scale")
        scales[int(key)] = scale
    return scales


def to_bytes(profile: Profile, ranks: int) -> bytes:
    """SGLang wants every rank and every layer, also those without attention, which get 1."""
    profile.require_scales_only("SGLang's JSON")
    if profile.model.model_type is None:
        raise InputError("SGLang checks the model type, and this profile does not give one")
    scales = dict.fromkeys(range(profile.model.layers or max(profile.layers) + 1), 1.0)
    for index, layer in profile.layers.items():
        scales[index] = float(max(layer.k_scale.max(), layer.v_scale.max()))
    document = {
        "model_type": profile.model.model_type,
        "kv_cache": {
            "dtype": "float8_e4m3fn",
            "scaling_factor": dict.fromkeys(range(ranks), scales),
        },
    }
    return (json.dumps(document, indent=2) + "\n").encode()
