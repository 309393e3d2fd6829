"""Finds the matrix that makes the predicted error of the logits least, for each head.

FP8's error in a channel is proportional to that channel's size. What the error costs is the part of
it that feedback cannot cancel in later channels, which a Cholesky factor gives. The predicted error
is the sum of size times cost over the channels of K, and of Q if that is rounded too.

It is minimised by L-BFGS. A step multiplies the matrix by `I + A`, and the Hessian's diagonal
scales the gradient, so there is no learning rate, and neither the head size nor the units of Q and
K matter. A head takes a step only if that lowers its own error.
"""

import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.shaping.transform import PANEL

ITERATIONS = 40
_HISTORY = 6  # pairs of steps and gradient changes that L-BFGS keeps


class Problem(NamedTuple):
    """Positive definite moments, each [heads, head_size, head_size]."""

    query: Tensor  # Q's size, and the cost of an error in K
    key: Tensor  # K's size
    key_spread: Tensor | None  # the cost of an error in Q; None where Q is not rounded

    def mixed(self, mixing: Tensor) -> "Problem":
        """Once K is multiplied by `mixing`, and Q by its inverse transpose."""
        inverse = torch.linalg.inv_ex(mixing).inverse
        spread = None if self.key_spread is None else mixing @ self.key_spread @ mixing.mT
        return Problem(inverse.mT @ self.query @ inverse, mixing @ self.key @ mixing.mT, spread)


class _Point(NamedTuple):
    error: Tensor  # [heads, 1, 1]; NaN where a factorisation failed
    gradient: Tensor  # of log(error), with respect to A
    curvature: Tensor  # the diagonal of its Gauss-Newton Hessian


def starting_matrix(size: int) -> Tensor:
    """A Hartley rotation, which spreads every channel over all others and exists at any size."""
    index = torch.arange(size, dtype=torch.float64)
    angles = index[:, None] * index * (2 * math.pi / size)
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (angles.cos() + angles.sin()) * signs / math.sqrt(size)


def minimise(problem: Problem, start: Tensor, iterations: int = ITERATIONS) -> Tensor:
    """No head's result has a larger predicted error than its `start`."""
    # The start evens out the moments, so fp32 is enough from there on.
    query, key, spread = problem.mixed(start)
    problem = Problem(query.float(), key.float(), None if spread is None else spread.float())
    mixing = torch.eye(start.shape[-1]).to(problem.key).expand_as(start)
    point = _evaluate(problem)
    length = torch.ones_like(point.error)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    for _ in range(iterations):
        step = -length * _newton_direction(point, history)
        moved = mixing + step @ mixing
        reached = _evaluate(problem.mixed(moved))
        is_lower = reached.error < point.error

        # A pair of zeros has no effect, so a head without a usable pair keeps its place in line.
        change = reached.gradient - point.gradient
        product = _dot(step, change)
        is_usable = is_lower & (product > 0)
        step, change, weight = (one.where(is_usable, 0) for one in (step, change, 1 / product))
        history.append((step, change, weight))

        mixing = moved.where(is_lower, mixing)
        point = _Point(*(new.where(is_lower, old) for new, old in zip(reached, point, strict=True)))
        length = torch.where(is_lower, (2 * length).clamp_max(1), length / 4)
    return mixing.to(start) @ start


def feedback(cost: Tensor) -> Tensor:
    """The corrections of later channels that leave the least of a rounding error under `cost`."""
    factor = _upper_factor(cost)
    panel = torch.arange(cost.shape[-1], device=cost.device) // PANEL
    return -_error_paths(factor, _block_diagonal(factor)).mT * (panel[:, None] > panel)


def _evaluate(problem: Problem) -> _Point:
    key = _side(size=problem.key, cost=problem.query)
    if problem.key_spread is None:
        return _Point(key.error, key.gradient / key.error, key.curvature / key.error)
    query = _side(size=problem.query, cost=problem.key_spread)
    # Where K moves by A, Q moves by -Aᵀ.
    error = key.error + query.error
    gradient, curvature = key.gradient - query.gradient.mT, key.curvature + query.curvature.mT
    return _Point(error, gradient / error, curvature / error)


def _side(*, size: Tensor, cost: Tensor) -> _Point:
    """The error from rounding one side, and its derivatives."""
    factor = _upper_factor(cost)
    panels = _block_diagonal(factor)
    sizes, costs = _diagonal(size), panels.square().sum(-1, keepdim=True)
    paths = _error_paths(factor, panels)
    noise = paths.mT @ (sizes * paths)  # the covariance of the error after feedback
    return _Point(
        error=_dot(sizes, costs),
        gradient=2 * (costs * size - cost @ noise),
        curvature=2 * (costs * sizes.mT + _diagonal(cost) * _diagonal(noise).mT),
    )


def _newton_direction(point: _Point, history: deque[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """L-BFGS's two loops, for each head on its own."""
    direction, shares = point.gradient, []
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, direction))
        direction = direction - shares[-1] * change
    direction = direction / point.curvature
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        direction = direction + (share - weight * _dot(change, direction)) * step
    return direction


def _error_paths(factor: Tensor, panels: Tensor) -> Tensor:
    """Row i is what feedback makes of a unit error in channel i."""
    paths: Tensor = torch.linalg.solve_triangular(factor, panels, upper=True, left=False)
    return paths


def _upper_factor(matrix: Tensor) -> Tensor:
    """The upper triangular U with U Uᵀ = matrix, or NaN for a head that has none."""
    lower, failures = torch.linalg.cholesky_ex(matrix.flip(-1, -2))
    factor: Tensor = lower.flip(-1, -2).where(failures[..., None, None] == 0, math.nan)
    return factor


def _block_diagonal(matrix: Tensor) -> Tensor:
    """The entries between channels that are rounded together."""
    panel = torch.arange(matrix.shape[-1], device=matrix.device) // PANEL
    return matrix * (panel[:, None] == panel)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)[..., None]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-1, -2), keepdim=True)
