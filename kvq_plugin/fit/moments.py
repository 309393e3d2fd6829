"""The second moments of a layer's Q and K, weighted by what their errors would cost.

An error in the logit of query t and key j moves t's output by `p[t, j] * (v[j] - output[t])`. Half
of the weight goes by the square of that. It rests on few tokens, so the other half is spread out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.fit.rotary import Rotations
from kvq_plugin.sources.protocol import Attend

GAPPED_SHARE = 0.2
_TINY = 1e-30
_HEADS_AT_ONCE = 8

# Stacks a tensor with those of the other ranks that hold the same KV heads.
Copies = Callable[[Tensor], Tensor]


def no_copies(tensor: Tensor) -> Tensor:
    return tensor[None]


@dataclass(frozen=True)
class Moments:
    """By KV head, in fp64. Vectors are [heads, head_size], and the rest are square."""

    query: Tensor  # E[q qᵀ]: Q's size, and the cost of an error in K
    key_mean: Tensor
    key: Tensor  # E[k kᵀ]: K's size
    key_spread: Tensor  # of the keys that one query attends to: the cost of an error in Q


class ContextMoments:
    """A layer's moments over the whole context.

    RoPE turns Q and K as the position grows, so a fit holds only where it has looked. Sequences
    near the start are therefore turned to every position. Sequences with gaps add what that cannot
    show: attention to far keys, and positions that act in another way than RoPE.
    """

    def __init__(self, rotations: Rotations) -> None:
        self._rotations = rotations
        self._near, self._gapped = MomentSums(), MomentSums()

    def add(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend, *, has_gaps: bool) -> None:
        (self._gapped if has_gaps else self._near).add(q, k, v, attend)

    def means(self, copies: Copies = no_copies) -> Moments:
        near, turn = self._near.means(copies), self._rotations
        turned = Moments(
            query=turn.mean_moment(near.query),
            key_mean=turn.mean_vector(near.key_mean),
            key=turn.mean_moment(near.key),
            key_spread=turn.mean_moment(near.key_spread),
        )
        if self._gapped.is_empty:
            return turned
        pairs = zip(vars(turned).values(), vars(self._gapped.means(copies)).values(), strict=True)
        return Moments(*(torch.lerp(one, gapped, GAPPED_SHARE) for one, gapped in pairs))


class MomentSums:
    """Nothing here grows with the text."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []  # each [weighting, heads, ...]

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def add(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> None:
        # A GPU is bound by launches, and a CPU by its cache.
        heads = _HEADS_AT_ONCE if k.is_cuda else 1
        parts = (x.split(heads) for x in (q[0].unflatten(0, (k.shape[1], -1)), k[0], v[0]))
        sums = zip(
            *(_head_sums(q, k, v, attend) for q, k, v in zip(*parts, strict=True)), strict=True
        )
        found = [torch.cat(one, dim=1) for one in sums]
        self._sums = list(map(torch.add, self._sums, found)) if self._sums else found

    def means(self, copies: Copies = no_copies) -> Moments:
        weight, *sums = (copies(one).sum(0) for one in self._sums)
        query, key_mean, key, key_spread = ((one / weight).mean(0) for one in sums)
        return Moments(query, key_mean[:, 0], key, key_spread)


def _head_sums(q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> list[Tensor]:
    """Q is [heads, group, tokens, head_size]. K's offset can be huge, so fp32 never sees it."""
    centred, v = k.float() - k.float().mean(1, keepdim=True), v.float()
    position = torch.arange(k.shape[1], device=k.device)
    distance = position[:, None] - position
    is_hidden = (distance < 0) | (distance >= (attend.window or k.shape[1]))
    logits = q.float() @ centred.mT[:, None] * (attend.scaling or k.shape[-1] ** -0.5)
    p = logits.masked_fill_(is_hidden, -torch.inf).softmax(-1).flatten(1, 2)
    # Denormal numbers are very slow on a CPU.
    p.masked_fill_(p < 1e-9, 0)
    cost = (p * torch.cdist(p @ v, v)).square_()

    # [weighting, heads, queries or keys, 1]
    by_query = torch.stack([cost.sum(-1), p.sum(-1)])[..., None].double() + _TINY
    by_key = torch.stack([cost.sum(-2), p.sum(-2)])[..., None].double() + _TINY
    attended = p @ centred
    cross = torch.stack([cost @ centred, attended]).double().mT @ attended.double()
    spread = _outer(centred, by_key) + _outer(attended, by_query) - cross - cross.mT
    by_key[1] = q.shape[1]  # Any key may matter in other text.
    key_sum = (k.double() * by_key).sum(-2, keepdim=True)
    weight = by_query.sum(-2, keepdim=True)
    return [weight, _outer(q.flatten(1, 2), by_query), key_sum, _outer(k, by_key), spread]


def _outer(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.double() * weights).mT @ rows.double()
