"""Fits the shapings that a layer's heads can choose from."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kvq_plugin.fit import solver
from kvq_plugin.fit.moments import Moments
from kvq_plugin.shaping.transform import Shaping

# Both keep the fit from trusting a direction just because the text left it empty.
SHRINKAGE, DAMPING = 0.02, 0.003
# A query may attend to other keys than it did in this text, and some heads showed only one.
UNSEEN_SPREAD = 0.03


def candidates(moments: Moments, *, may_offset: bool, rounds_query: bool = True) -> list[Shaping]:
    """The full shaping first, then fewer steps. The last rounds as scales alone do.

    Their ranges are not set yet. A head whose fit fails has no matrices in any of them.
    """
    mean = moments.key_mean * may_offset
    key = moments.key - mean[:, :, None] * mean[:, None]
    fitted = _fitted(moments.query, key, moments.key_spread, mean, rounds_query)
    unmixed = _unmixed(moments.query, key, mean)
    full = by_head([fitted, unmixed], (~fitted.is_invertible()).long())
    if not may_offset:
        return [full, unmixed]
    zero = torch.zeros_like(full.offset)
    plain = _unmixed(moments.query, moments.key, zero)
    return [full, dataclasses.replace(full, offset=zero), unmixed, plain]


def uniform_candidates(moments: Moments, *, may_offset: bool) -> list[Shaping]:
    """For even levels, which plain keys do not suit: a fitted matrix, then a fixed rotation."""
    mean = moments.key_mean * may_offset
    key = moments.key - mean[:, :, None] * mean[:, None]
    unmixed = _unmixed(moments.query, key, mean)
    found = (
        _fitted(moments.query, key, moments.key_spread, mean, False, iterations, is_even=True)
        for iterations in (solver.ITERATIONS, 0)
    )
    return [by_head([one, unmixed], (~one.is_invertible()).long()) for one in found]


def by_head(shapings: Sequence[Shaping], choices: Tensor) -> Shaping:
    """Head h takes its tables from `shapings[choices[h]]`."""
    heads = torch.arange(len(choices)).to(choices)
    tables = {
        name: torch.stack([getattr(one, name) for one in shapings])[choices, heads]
        for name in ("offset", "gain", "mixing", "feedback")
    }
    return dataclasses.replace(shapings[0], **tables)


def _fitted(
    query: Tensor,
    key: Tensor,
    key_spread: Tensor,
    offset: Tensor,
    rounds_query: bool,
    iterations: int = solver.ITERATIONS,
    *,
    is_even: bool = False,
) -> Shaping:
    """`is_even` gives all of K's channels one size, for a format whose levels are evenly spaced."""
    gain = (_floored(_diagonal(query)) / _floored(_diagonal(key))) ** 0.25
    factors = gain[:, :, None] * gain[:, None]
    smoothed = (query / factors, key * factors, (key_spread + UNSEEN_SPREAD * key) * factors)
    query, key, key_spread = map(_regularised, smoothed)
    problem = solver.Problem(query, key, key_spread if rounds_query else None)

    start = solver.starting_matrix(key.shape[-1]).to(key).expand_as(key)
    mixing = solver.minimise(problem, start, iterations)
    query_size, key_size = map(_diagonal, problem.mixed(mixing)[:2])
    if is_even:
        query_size = (query_size * key_size).mean(-1, keepdim=True) / key_size
    # Rounded before it is inverted, so that only one side's rounding parts the two.
    mixing = (mixing * (query_size / key_size)[..., None] ** 0.25).half().double()
    # Q gets its feedback either way, for an engine that keeps its own attention.
    costs = [mixing @ key_spread @ mixing.mT, problem.mixed(mixing).query]
    return Shaping(
        offset=offset.float(),
        gain=torch.stack([1 / gain, gain], dim=1).float(),
        mixing=torch.stack([torch.linalg.inv_ex(mixing).inverse.mT, mixing], dim=1).half(),
        feedback=solver.feedback(torch.stack(costs, dim=1)).half(),
        key_scale=torch.ones(1, device=key.device),
    )


def _unmixed(query: Tensor, key: Tensor, offset: Tensor) -> Shaping:
    """One power of two a head evens out Q and K, and leaves their rounding as it was."""
    heads, size = offset.shape
    query_size, key_size = (_floored(_diagonal(one)).mean(-1) for one in (query, key))
    gain = ((query_size / key_size).log2() / 4).round().exp2().float()
    identity = torch.eye(size, dtype=torch.float16, device=key.device).repeat(heads, 2, 1, 1)
    return Shaping(
        offset=offset.float(),
        gain=torch.stack([1 / gain, gain], dim=1)[..., None].repeat(1, 1, size),
        mixing=identity,
        feedback=torch.zeros_like(identity),
        key_scale=torch.ones(1, device=key.device),
    )


def _regularised(matrices: Tensor) -> Tensor:
    sizes = _floored(_diagonal(matrices))
    added = SHRINKAGE * sizes + DAMPING * sizes.mean(-1, keepdim=True)
    return (1 - SHRINKAGE) * matrices + torch.diag_embed(added)


def _floored(sizes: Tensor) -> Tensor:
    """A channel, or a whole head, may have been zero throughout."""
    return sizes.maximum(sizes.mean(-1, keepdim=True) * 1e-4).clamp_min(1e-12)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
