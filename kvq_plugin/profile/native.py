"""kvq's own profile file: safetensors, with a JSON header in its metadata."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe, require_layers
from kvq_plugin.profile.tensor_file import read_scale
from kvq_plugin.text_formats import parse_json, validated

FORMAT_VERSION = 1
METADATA_KEY = "kvq_profile"
_TENSOR_NAME = re.compile(r"layers\.(0|[1-9]\d{0,8})\.([qkv]_scale)")


class _Header(BaseModel):
    format_version: int
    model: ModelIdentity
    recipe: Recipe
    layers: list[int]


def to_bytes(profile: Profile) -> bytes:
    header = _Header(
        format_version=FORMAT_VERSION,
        model=profile.model,
        recipe=profile.recipe,
        layers=list(profile.layers),
    )
    tensors = {
        f"layers.{index}.{name}": scale.cpu().clone()  # safetensors refuses shared memory
        for index, layer in profile.layers.items()
        for name, scale in layer.items()
    }
    return safetensors.torch.save(
        tensors, {METADATA_KEY: header.model_dump_json(exclude_none=True)}
    )


def save_profile(profile: Profile, path: Path) -> None:
    with about_file(path):
        write_atomically(path, to_bytes(profile))


def read(tensors: Any) -> Profile:
    fields = parse_json(tensors.metadata()[METADATA_KEY])
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version != FORMAT_VERSION:
        raise InputError(f"has format version {version}, which this kvq cannot read; upgrade kvq")
    header = validated(_Header, fields)

    found: dict[int, dict[str, Tensor]] = {}
    for name in tensors.keys():  # noqa: SIM118  It is not a dict.
        match = _TENSOR_NAME.fullmatch(name)
        if not match:
            raise InputError(f"holds {name}, which is not part of a profile")
        found.setdefault(int(match[1]), {})[match[2]] = read_scale(tensors, name)
    require_layers(set(found), set(header.layers))
    layers = {index: layer_from(index, scales) for index, scales in found.items()}
    return Profile(layers, header.recipe, header.model)


def layer_from(index: int, scales: dict[str, Tensor]) -> LayerScales:
    for name in ("k_scale", "v_scale"):
        if name not in scales:
            raise InputError(f"layer {index} has no {name}")
    return LayerScales(**scales)
