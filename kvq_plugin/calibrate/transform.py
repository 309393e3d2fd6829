"""Fits a layer's shaping to its moments.

FP8's error in a channel is proportional to that channel's size. What the error costs is the part of
it that later channels cannot take up, which a Cholesky factor gives. The sum of size times cost,
over Q and K, is a smooth function of the mixing, so the mixing is found by descending it.
"""

import dataclasses
import math

import torch
from torch import Tensor

from kvq_plugin.calibrate.moments import Moments
from kvq_plugin.shaping import STEP, Shaping

# Both keep the fit from trusting a direction just because the text left it empty.
SHRINKAGE, DAMPING = 0.1, 0.003
DESCENT_STEPS = 60
DESCENT_RATE = 0.16  # over the root of the head size


def candidates(moments: Moments, *, may_offset: bool) -> list[Shaping]:
    """The full shaping first, then ones with fewer steps. Their ranges are not set yet."""
    mean = moments.key_mean * may_offset
    key = moments.key - mean[:, :, None] * mean[:, None]
    gain = (_floored(_diagonal(moments.query)) / _floored(_diagonal(key))) ** 0.25
    factors = gain[:, :, None] * gain[:, None]
    # A head whose queries each pick one key shows no spread, though its Q still matters.
    key_spread = moments.key_spread + DAMPING * key
    smoothed = torch.stack([moments.query / factors, key * factors, key_spread * factors])
    smoothed = _regularised(smoothed)

    mixing = _descend(smoothed)
    query_size, key_size, _ = _diagonal(_mixed(smoothed, mixing))
    # Rounded before it is inverted, so that only one side's rounding parts the two.
    mixing = (mixing * (query_size / key_size)[..., None] ** 0.25).half().double()
    query, _, key_spread = _mixed(smoothed, mixing)
    full = Shaping(
        offset=mean.float(),
        gain=torch.stack([1 / gain, gain], dim=1).float(),
        mixing=torch.stack([mixing.inverse().mT, mixing], dim=1).half(),
        feedback=_feedback(torch.stack([key_spread, query], dim=1)).half(),
        key_scale=torch.ones(1, device=mean.device),
    )

    identity = torch.eye(full.head_size).to(full.mixing).expand_as(full.mixing)
    rotated = dataclasses.replace(full, feedback=torch.zeros_like(full.feedback))
    found = [full, rotated, dataclasses.replace(rotated, mixing=identity)]
    if may_offset:
        found.append(dataclasses.replace(found[-1], gain=torch.ones_like(full.gain)))
        found.append(dataclasses.replace(full, offset=torch.zeros_like(full.offset)))
    return found


def _descend(moments: Tensor) -> Tensor:
    """From a rotation that spreads every channel evenly, and exists at any size."""
    _, heads, size, _ = moments.shape
    index = torch.arange(size).to(moments)
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    angles = index[:, None] * index * (2 * math.pi / size)
    start = (angles.cos() + angles.sin()) * signs.to(moments) / math.sqrt(size)

    with torch.enable_grad():
        change = torch.eye(size).to(moments).repeat(heads, 1, 1).requires_grad_()
        optimizer = torch.optim.Adam([change])
        for step in range(DESCENT_STEPS):
            decay = min(1, 2 * (1 - step / DESCENT_STEPS))
            optimizer.param_groups[0]["lr"] = DESCENT_RATE / math.sqrt(size) * decay
            optimizer.zero_grad()
            _predicted_error(_mixed(moments, change @ start)).log().sum().backward()
            optimizer.step()
    return change.detach() @ start


def _mixed(moments: Tensor, mixing: Tensor) -> Tensor:
    """Q's moment and K's two, once K is mixed and Q is mixed the other way."""
    matrices = torch.stack([mixing.inverse().mT, mixing, mixing])
    return matrices @ moments @ matrices.mT


def _predicted_error(moments: Tensor) -> Tensor:
    query, key, key_spread = moments
    costs = _within_steps(_upper_factor(torch.stack([query, key_spread]))).square().sum(-1)
    return (costs[0] * _diagonal(key) + costs[1] * _diagonal(query)).sum(-1)


def _feedback(cost: Tensor) -> Tensor:
    """The correction of later steps that makes the least of a step's error, under `cost`."""
    factor = _upper_factor(cost)
    step = torch.arange(cost.shape[-1], device=cost.device) // STEP
    return -(_within_steps(factor) @ factor.inverse()).mT * (step[:, None] > step)


def _upper_factor(matrix: Tensor) -> Tensor:
    """The upper triangular U with U Uᵀ = matrix."""
    lower: Tensor = torch.linalg.cholesky(matrix.flip(-1, -2))
    return lower.flip(-1, -2)


def _within_steps(matrix: Tensor) -> Tensor:
    step = torch.arange(matrix.shape[-1], device=matrix.device) // STEP
    return matrix * (step[:, None] == step)


def _regularised(matrices: Tensor) -> Tensor:
    sizes = _floored(_diagonal(matrices))
    added = SHRINKAGE * sizes + DAMPING * sizes.mean(-1, keepdim=True)
    return (1 - SHRINKAGE) * matrices + torch.diag_embed(added)


def _floored(sizes: Tensor) -> Tensor:
    """A channel, or a whole head, may have been zero throughout."""
    return sizes.maximum(sizes.mean(-1, keepdim=True) * 1e-4).clamp_min(1e-12)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
