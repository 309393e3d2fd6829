"""Version 3: version 2, plus a checksum, latent scales, a probe and more facts about the fit."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.profile.probe import Probe
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v1, v2
from kvq_plugin.shaping.cache_error import CacheError
from kvq_plugin.text_formats import validated

CHECKSUM_KEY = "kvq_sha256"
DAMAGED = "copy it again, or run `kvq calibrate`"

_Error = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StoredRecipe(v1.StoredRecipe):
    rope_pairs: Literal["halves", "adjacent"] | None = None
    dtype: str | None = None
    attention: Literal["kvq"] | None = None
    engine: str | None = None
    cache: Literal["kvq4"] | None = None


class StoredProbe(BaseModel):
    tokens: list[int]
    keys: list[int]  # layers
    values: list[int]


class Header(v2.Header):
    recipe: StoredRecipe
    latent_layers: list[int] | None = None
    probe: StoredProbe | None = None
    expected_error: dict[int, tuple[_Error, _Error]] | None = None  # by layer: of K, and of V


def read(fields: Any, tensors: Any, others: Iterable[str] = ()) -> Profile:
    """`others` names the tensors that a later version adds."""
    header = validated(Header, fields)
    stored = header.probe or StoredProbe(tokens=[], keys=[], values=[])
    sides = {"keys": stored.keys, "values": stored.values}
    names = [probe_name(index, side) for side, layers in sides.items() for index in layers]
    profile = v2.read_shaped(header, tensors, [*names, *others])
    if CHECKSUM_KEY not in tensors.metadata():
        raise InputError(f"is damaged: it has no checksum; {DAMAGED}")
    keys, values = (
        {index: v2.read_table(tensors, probe_name(index, side)) for index in layers}
        for side, layers in sides.items()
    )
    return replace(
        profile,
        latent_layers=frozenset(header.latent_layers or ()),
        probe=Probe(tuple(stored.tokens), keys, values) if header.probe else None,
        expected_error={
            index: CacheError(*pair) for index, pair in (header.expected_error or {}).items()
        },
    )


def probe_name(index: int, side: str) -> str:
    return f"layers.{index}.probe.{side}"


def checksum(header: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Of the header's text, and of each tensor's name, type, shape and bytes, in order of name."""
    found = hashlib.sha256(header.encode())
    for name, tensor in tensors:
        found.update(json.dumps([name, dtype_name(tensor.dtype), list(tensor.shape)]).encode())
        found.update(tensor.flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()
