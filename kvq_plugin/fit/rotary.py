"""Measures what a model's RoPE does, so that text run near the start can stand for any position.

The first token of a sequence attends only to itself, so moving it changes nothing but the rotation
of its Q and K. That shows the rotation in every layer without knowing how the model spells it.
In most models, every token of a sequence that repeats one token is like the first. A few sequences
then show all positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.shaping.channel_order import Pairs
from kvq_plugin.sources.protocol import Attend, Source, require_attention

# Every sequence passes the early positions, so most shifts are spread evenly in log(position).
LOGARITHMIC_SHIFTS, UNIFORM_SHIFTS = 128, 64
_FIRST_SHIFT = 64
_PROBES_AT_ONCE = 64
_MAX_MISFIT = 1e-3  # of a unit vector, squared; bf16 alone gives about 1e-5
_MAX_CHANGE = 1e-5


@dataclass(frozen=True)
class Rotations:
    """Moving a token on by shift s rotates its Q or K to `x * cos[s] + x[partner] * sin[s]`."""

    partner: Tensor  # [head_size]; a channel that does not rotate is its own partner
    cos: Tensor  # fp64 [shifts, head_size], by rising shift
    sin: Tensor

    @property
    def head_size(self) -> int:
        return len(self.partner)

    @property
    def pairs(self) -> Pairs | None:
        channels = torch.arange(self.head_size).to(self.partner)
        distances = set((self.partner - channels).abs().tolist()) - {0}
        if len(distances) != 1:
            return None
        return "adjacent" if distances == {1} else "halves"

    def to_the_end(self, x: Tensor) -> Tensor:
        """`x` rotated by the largest shift, to the end of the context."""
        return (x * self.cos[-1].float() + x[..., self.partner] * self.sin[-1].float()).to(x.dtype)

    def mean_vector(self, mean: Tensor) -> Tensor:
        """E[R x] over the shifts, from E[x]."""
        return mean * self.cos.mean(0) + mean[..., self.partner] * self.sin.mean(0)

    def mean_moment(self, moment: Tensor) -> Tensor:
        """E[R x xᵀ Rᵀ] over the shifts, from E[x xᵀ]."""
        cos, sin, partner = self.cos, self.sin, self.partner
        cross = moment[..., partner] * (cos.T @ sin)
        straight = moment * (cos.T @ cos) + moment[..., partner, :][..., partner] * (sin.T @ sin)
        return (straight + cross + cross.mT) / len(cos)


def measure_rotations(
    model: Source, token: int, *, last_shift: int, max_model_len: int
) -> dict[int, Rotations]:
    """For each attention layer. They are the identity in a model without RoPE, such as GPT-2."""
    shifts, last = _shifts(last_shift), max_model_len - 1
    length = min(_PROBES_AT_ONCE, max_model_len, model.longest_run or max_model_len)
    seen, are_alike = _probe(model, token, shifts.split(max(length - 1, 1)), last)
    # A recurrent layer, a sink or a learnt position sets the tokens apart.
    if not all(model.ranks.gather(are_alike)):
        seen, _ = _probe(model, token, shifts[:, None].split(_PROBES_AT_ONCE), last)
    require_attention(model, seen)
    return {layer: rotations_of(vectors) for layer, vectors in seen.items()}


def _probe(
    model: Source, token: int, runs: Sequence[Tensor], last_position: int
) -> tuple[dict[int, Tensor], bool]:
    """Each layer's Q and K at each shift, and whether V, which RoPE leaves alone, never changed."""
    rotated: dict[int, list[Tensor]] = {}
    values: dict[int, list[Tensor]] = {}

    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        for found, x in ((rotated, torch.cat([q, k], dim=1)), (values, v)):
            found.setdefault(layer, []).append(x[:, :, :-1].transpose(1, 2).flatten(0, 1).clone())
        return attend(q, k, v)

    for shifts in runs:
        # LongRoPE picks its frequencies by the last position; an engine, by max_model_len.
        positions = torch.nn.functional.pad(shifts, (0, 1), value=last_position)
        model.run(tap, [token] * positions.shape[-1], positions)
    are_alike = all(_are_alike(torch.cat(parts).float()) for parts in values.values())
    return {layer: torch.cat(parts) for layer, parts in rotated.items()}, are_alike


def _are_alike(vectors: Tensor) -> bool:
    return bool((vectors - vectors[0]).square().sum() <= _MAX_CHANGE * vectors.square().sum())


def rotations_of(vectors: Tensor) -> Rotations:
    """From the same vectors at each shift, [shifts, vectors, head_size]. The first shift is 0."""
    moved = torch.nn.functional.normalize(vectors.double(), dim=-1)
    start, partner = moved[0], _partners(moved)
    cos = (moved * start + moved[..., partner] * start[:, partner]).sum(1)
    sin = (moved * start[:, partner] - moved[..., partner] * start).sum(1)
    angles = torch.atan2(sin, cos)
    predicted = start * angles.cos()[:, None] + start[:, partner] * angles.sin()[:, None]
    if not (predicted - moved).square().sum(-1).mean() < _MAX_MISFIT:
        partner, angles = torch.arange(len(partner)).to(partner), torch.zeros_like(angles)
    return Rotations(partner, angles.cos(), angles.sin())


def _partners(moved: Tensor) -> Tensor:
    """A rotation keeps the sum of its two channels' squares: what one gains, the other loses."""
    gains = (moved.square() - moved[0].square()).flatten(0, 1)
    products = gains.T @ gains
    sizes = products.diagonal()
    opposition, partner = (-2 * products / (sizes + sizes[:, None] + 1e-30)).max(dim=1)
    channels = torch.arange(len(sizes)).to(partner)
    return partner.where((opposition > 0.9) & (partner[partner] == channels), channels)


def _shifts(last: int) -> Tensor:
    """From 0 to `last`. They are jittered, since an even spacing would alias with a frequency."""
    generator = torch.Generator().manual_seed(0)
    logarithmic, uniform = (
        (torch.arange(count) + torch.rand(count, generator=generator, dtype=torch.float64)) / count
        for count in (LOGARITHMIC_SHIFTS, UNIFORM_SHIFTS)
    )
    logarithmic = _FIRST_SHIFT * (1 + last / _FIRST_SHIFT) ** logarithmic - _FIRST_SHIFT
    shifts = torch.cat([logarithmic, uniform * last]).long().sort().values
    shifts[0], shifts[-1] = 0, last
    return shifts
