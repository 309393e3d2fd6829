"""Version 3: version 2, plus a checksum and three more facts about the fit."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v1, v2
from kvq_plugin.text_formats import validated

CHECKSUM_KEY = "kvq_sha256"
DAMAGED = "copy it again, or run `kvq calibrate`"


class StoredRecipe(v1.StoredRecipe):
    rope_pairs: Literal["halves", "adjacent"] | None = None
    dtype: str | None = None
    attention: Literal["kvq"] | None = None


class Header(v2.Header):
    recipe: StoredRecipe


def read(fields: Any, tensors: Any) -> Profile:
    profile = v2.read_shaped(validated(Header, fields), tensors)
    if CHECKSUM_KEY not in tensors.metadata():
        raise InputError(f"is damaged: it has no checksum; {DAMAGED}")
    return profile


def checksum(header: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Of the header's text, and of each tensor's name, type, shape and bytes, in order of name."""
    found = hashlib.sha256(header.encode())
    for name, tensor in tensors:
        found.update(json.dumps([name, dtype_name(tensor.dtype), list(tensor.shape)]).encode())
        found.update(tensor.flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()
