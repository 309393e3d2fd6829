"""Tries a layer's candidate shapings on held-out text, and measures their ranges on all of it."""

import dataclasses

import torch
from torch import Tensor

from kvq_plugin.calibrate.fp8_attention import Fp8Layer
from kvq_plugin.calibrate.model import Attend
from kvq_plugin.calibrate.samples import Sample
from kvq_plugin.profile.profile import LayerScales, scale_for
from kvq_plugin.shaping import KEY, QUERY, Shaping

# Mixing spreads an unseen outlier over all channels, and spare range costs a float nothing.
EXTRA_HEADROOM = 4


class Trial:
    def __init__(self, candidates: list[Shaping], scales: LayerScales, headroom: float) -> None:
        self._candidates, self._scales = candidates, scales
        self._headroom = headroom * EXTRA_HEADROOM
        device = candidates[0].offset.device
        self._peaks = torch.zeros(len(candidates), candidates[0].heads, 2, device=device)
        self._errors = torch.zeros(1 + len(candidates), 2)  # [none or candidate, near or far]

    def add(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend, sample: Sample) -> None:
        peaks = torch.stack([_peaks(shaping, q, k) for shaping in self._candidates])
        self._peaks = self._peaks.maximum(peaks)
        if not sample.is_held_out:
            return
        # All get the same V, so that only Q and K differ.
        exact = attend(q, k, v).float()
        for index, shaping in enumerate([None, *map(self._in_range, range(len(peaks)))]):
            rounded_q, rounded_k, _ = Fp8Layer(self._scales, shaping, k).rounded(q, k, v)
            error = (attend(rounded_q, rounded_k, v) - exact).square().sum()
            self._errors[index, int(sample.is_far)] += float(error)

    def best(self) -> Shaping | None:
        """The candidate with the least error, if it beats scales alone both near and far."""
        plain, errors = self._errors[0], self._errors[1:].nan_to_num(torch.inf)
        is_better = (errors <= plain).all(1) & (errors < plain).any(1)
        if not is_better.any():
            return None
        scores = (errors / plain.clamp_min(1e-30)).sum(1)
        return self._in_range(int(scores.where(is_better, torch.inf).argmin()))

    def _in_range(self, index: int) -> Shaping:
        """Q must fit at scale 1, because some engines cast it as it is. K takes up the excess."""
        shaping, (query_peak, key_peak) = self._candidates[index], self._peaks[index].T
        excess = scale_for(query_peak, self._headroom).clamp_min(1)
        return dataclasses.replace(
            shaping,
            gain=shaping.gain * torch.stack([1 / excess, excess], dim=1)[..., None],
            key_scale=scale_for((key_peak * excess).amax(0, keepdim=True), self._headroom),
        )


def _peaks(shaping: Shaping, q: Tensor, k: Tensor) -> Tensor:
    """[heads, side]."""
    rows = {
        QUERY: q[0].float().reshape(shaping.heads, -1, shaping.head_size),
        KEY: k[0].float() - shaping.offset[:, None],
    }
    shaped = (
        (x * shaping.gain[:, side, None]) @ shaping.mixing[:, side].float().mT
        for side, x in rows.items()
    )
    return torch.stack([x.abs().amax(dim=(1, 2)) for x in shaped], dim=1)
