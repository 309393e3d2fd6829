"""Version 1: K, V and Q scales."""

import re
from collections.abc import Collection
from typing import Any, Literal

from pydantic import BaseModel
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe, layer_from, require_layers
from kvq_plugin.profile.tensor_file import read_scale
from kvq_plugin.text_formats import validated

_SCALE_NAME = re.compile(r"layers\.(0|[1-9]\d{0,8})\.([qkv]_scale)")


class StoredModel(BaseModel, protected_namespaces=()):
    name: str | None = None
    model_type: str | None = None
    layers: int | None = None
    attention_heads: int | None = None
    kv_heads: int | None = None
    hidden_size: int | None = None
    vocabulary: int | None = None


class StoredRecipe(BaseModel):
    name: str
    per: Literal["head", "tensor"] | None = None
    headroom: float | None = None
    max_model_len: int | None = None
    tokens: int | None = None
    text_sha256: str | None = None
    rope: str | None = None


class Header(BaseModel):
    model: StoredModel
    recipe: StoredRecipe
    layers: list[int]

    def origin(self) -> tuple[Recipe, ModelIdentity]:
        fields = self.model_dump()
        return validated(Recipe, fields["recipe"]), validated(ModelIdentity, fields["model"])


def read(fields: Any, tensors: Any) -> Profile:
    header = validated(Header, fields)
    return Profile(read_layers(header, tensors), *header.origin())


def read_layers(
    header: Header, tensors: Any, others: Collection[str] = ()
) -> dict[int, LayerScales]:
    """`others` names the tensors that a later version adds."""
    found: dict[int, dict[str, Tensor]] = {}
    for name in tensors.keys():  # noqa: SIM118  It is not a dict.
        if match := _SCALE_NAME.fullmatch(name):
            found.setdefault(int(match[1]), {})[match[2]] = read_scale(tensors, name)
        elif name not in others:
            raise InputError(f"holds {name}, which is not part of a profile")
    require_layers(set(found), set(header.layers))
    return {index: layer_from(index, scales) for index, scales in found.items()}
