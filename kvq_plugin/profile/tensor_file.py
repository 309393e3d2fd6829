"""Opens a safetensors file for its names and a few small tensors, without reading the rest."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.profile import MAX_HEADS

MAX_HEADER_BYTES = 64 * 2**20


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with about_file(path):
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise InputError(
                "is not a safetensors file, or its header is larger than the limit of "
                f"{MAX_HEADER_BYTES // 2**20} MiB"
            )
        try:
            with safe_open(path, framework="pt") as tensors:
                yield tensors
        except SafetensorError as error:
            raise InputError(f"is damaged: {error}") from None


def read_scale(tensors: Any, name: str) -> Tensor:
    """A scale of any float type, shaped (), [1], [heads] or [heads, 1, 1], as an fp32 vector."""
    shape = tensors.get_slice(name).get_shape()
    if not 0 < math.prod(shape) == max(shape, default=1) <= MAX_HEADS:
        raise InputError(f"{name} has shape {shape}; only tensor and head scales are supported")
    scale: Tensor = tensors.get_tensor(name)
    if not scale.is_floating_point():
        raise InputError(f"{name} is {scale.dtype}, but a scale must be a float")
    # The copy lets go of the file's mapping.
    return scale.float().flatten().clone()
