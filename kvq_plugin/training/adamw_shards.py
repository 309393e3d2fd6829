"""Parameters that FSDP2 has sharded. Each rank steps its own shard, with groups of its own.

A checkpointer assumes that a plain tensor is the same on every rank, and keeps one copy. So
state is saved as DTensors.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.training.adamw_moments import group_count


def is_sharded(tensor: Tensor) -> bool:
    # Not isinstance: importing DTensor is slow, and fails on a torch without torch.distributed.
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def saved_scales_shape(param: Any) -> tuple[int, ...]:
    """A row for each shard, as long as the largest shard needs.

    The mesh shows in this shape, so that a checkpointer refuses to load it on to another.
    """
    shards, largest = [], list(param.shape)
    for size, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        shards.append(1 if placement.is_replicate() else size)
        if not placement.is_replicate():
            largest[placement.dim] = -(-largest[placement.dim] // size)
    return (*shards, group_count(math.prod(largest)))


def wrap_codes(codes: Tensor, param: Any) -> Tensor:
    return _as_dtensor(codes, param, param.placements, param.shape)


def wrap_scales(scales: Tensor, param: Any) -> Tensor:
    from torch.distributed.tensor import Shard

    shape = saved_scales_shape(param)
    row = torch.nn.functional.pad(scales, (0, shape[-1] - len(scales)))
    placements = [
        placement if placement.is_replicate() else Shard(dim)
        for dim, placement in enumerate(param.placements)
    ]
    return _as_dtensor(row.view(*[1] * len(placements), shape[-1]), param, placements, shape)


def _as_dtensor(shard: Tensor, param: Any, placements: Any, shape: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(
        shard, param.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )
