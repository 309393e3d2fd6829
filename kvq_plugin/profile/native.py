"""kvq's own profile file: safetensors, with a JSON header in its metadata."""

import dataclasses
import math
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
from kvq_plugin.shaping import Shaping
from kvq_plugin.text_formats import parse_json, validated

# A file has the lowest version that holds it, so that earlier releases read what they can.
SCALES_VERSION, SHAPING_VERSION = 1, 2
METADATA_KEY = "kvq_profile"
_SHAPING_TABLES = tuple(table.name for table in dataclasses.fields(Shaping))
_TENSOR_NAME = re.compile(
    rf"layers\.(0|[1-9]\d{{0,8}})\.(?:([qkv]_scale)|shaping\.({'|'.join(_SHAPING_TABLES)}))"
)
_MAX_TABLE_VALUES = 2**26


class _Header(BaseModel):
    format_version: int
    model: ModelIdentity
    recipe: Recipe
    layers: list[int]
    shaped_layers: list[int] | None = None


def to_bytes(profile: Profile) -> bytes:
    header = _Header(
        format_version=SHAPING_VERSION if profile.shaping else SCALES_VERSION,
        model=profile.model,
        recipe=profile.recipe,
        layers=list(profile.layers),
        shaped_layers=sorted(profile.shaping) or None,
    )
    tensors = {
        f"layers.{index}.{name}": scale.cpu().clone()  # safetensors refuses shared memory
        for index, layer in profile.layers.items()
        for name, scale in layer.items()
    }
    tensors |= {
        f"layers.{index}.shaping.{name}": table.clone()
        for index, shaping in profile.shaping.items()
        for name, table in vars(shaping.to_cpu()).items()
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
    if isinstance(version, int) and version not in (SCALES_VERSION, SHAPING_VERSION):
        raise InputError(f"has format version {version}, which this kvq cannot read; upgrade kvq")
    header = validated(_Header, fields)

    found: dict[int, dict[str, Tensor]] = {}
    shaped = set(header.shaped_layers or ())
    for name in tensors.keys():  # noqa: SIM118  It is not a dict.
        match = _TENSOR_NAME.fullmatch(name)
        if not match or (match[3] and int(match[1]) not in shaped):
            raise InputError(f"holds {name}, which is not part of a profile")
        if match[2]:
            found.setdefault(int(match[1]), {})[match[2]] = read_scale(tensors, name)
    require_layers(set(found), set(header.layers))
    layers = {index: layer_from(index, scales) for index, scales in found.items()}
    require_layers(set(layers), shaped)
    shaping = {index: _read_shaping(tensors, index) for index in sorted(shaped)}
    return Profile(layers, header.recipe, header.model, shaping)


def _read_shaping(tensors: Any, index: int) -> Shaping:
    names, present = (
        [f"layers.{index}.shaping.{table}" for table in _SHAPING_TABLES],
        tensors.keys(),
    )
    for name in names:
        if name not in present:
            raise InputError(f"has no {name}")
        if math.prod(tensors.get_slice(name).get_shape()) > _MAX_TABLE_VALUES:
            raise InputError(f"{name} is larger than the limit of {_MAX_TABLE_VALUES:,} values")
    # The copies let go of the file's mapping.
    return Shaping(*(tensors.get_tensor(name).clone() for name in names))


def layer_from(index: int, scales: dict[str, Tensor]) -> LayerScales:
    for name in ("k_scale", "v_scale"):
        if name not in scales:
            raise InputError(f"layer {index} has no {name}")
    return LayerScales(**scales)
