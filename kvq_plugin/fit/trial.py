"""Tries a layer's candidate shapings on held-out text, and chooses one for each head."""

import dataclasses
from enum import IntEnum

import torch
from torch import Tensor

from kvq_plugin.fit.candidates import by_head
from kvq_plugin.fit.join import whole_shaping
from kvq_plugin.fit.moments import Copies, no_copies
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.profile.profile import scale_for
from kvq_plugin.shaping.op import shape_qk
from kvq_plugin.shaping.round_trip import Storage, round_trip
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.shaping.transform import KEY, QUERY, Shaping
from kvq_plugin.sources.protocol import Attend

# Mixing spreads an unseen outlier over all channels, and spare range costs a float nothing.
EXTRA_HEADROOM = 4


class Placement(IntEnum):
    """Where in the context a sequence lies."""

    START = 0
    END = 1
    SPREAD = 2


class Trial:
    """The last candidate is the plainest, which the others must beat.

    Each is scored as it will be served: with Q rounded, or else with kvq's recent window.
    They are shaped together, as the heads of one layer, since a GPU's launches outlast its sums.
    """

    def __init__(
        self, candidates: list[Shaping], headroom: float, format: CacheFormat, *, rounds_query: bool
    ) -> None:
        self._format, self._rounds_query = format, rounds_query
        self._recent_tokens = 0 if rounds_query else DEFAULT_TOKENS
        self._stack, self._headroom = whole_shaping(candidates), headroom * EXTRA_HEADROOM
        heads, device = candidates[0].heads, candidates[0].offset.device
        self._peaks = torch.zeros(len(candidates), heads, 2, device=device)
        self._errors = torch.zeros(len(candidates), heads, len(Placement), device=device)

    def add(self, q: Tensor, k: Tensor, v: Tensor, attend: Attend, placement: Placement) -> None:
        # V is not rounded, so that only Q and K differ.
        exact = attend(q, k, v).float()
        count, heads, _ = self._peaks.shape
        q, k = (x.repeat(1, count, 1, 1) for x in (q, k))
        self._peaks = self._peaks.maximum(_peaks(self._stack, q, k).view_as(self._peaks))
        rounded = self._rounded(self._in_range(self._stack, self._peaks), q, k)
        outputs = []
        for query, key, recent_key in zip(*(x.chunk(count, dim=1) for x in rounded), strict=True):
            if self._recent_tokens:
                assert attend.with_recent
                outputs.append(
                    attend.with_recent(query, key, v, recent_key, v, self._recent_tokens)
                )
            else:
                outputs.append(attend(query, key, v))
        errors = (torch.cat(outputs) - exact).square_().sum((1, 3))
        self._errors[..., placement] += errors.view(count, heads, -1).sum(-1)

    def best(self, copies: Copies = no_copies) -> Shaping:
        """Each head takes its least error among those that beat the plainest in every placement."""
        errors = copies(self._errors).sum(0)
        errors, plain = errors.nan_to_num(torch.inf), errors[-1]
        is_better = (errors <= plain).all(-1) & (errors < plain).any(-1)
        scores = (errors / plain.clamp_min(1e-30)).sum(-1).where(is_better, torch.inf)
        choices = scores.argmin(0).where(is_better.any(0), len(errors) - 1)
        peaks = copies(self._peaks).amax(0)[choices, torch.arange(len(choices)).to(choices)]
        heads = len(choices)
        each = [self._stack.of_heads(at, heads) for at in range(0, self._stack.heads, heads)]
        return self._in_range(by_head(each, choices), peaks)

    def _rounded(self, shaping: Shaping, q: Tensor, k: Tensor) -> list[Tensor]:
        """Q, cached K, and K as the recent window holds it."""
        tables = ShapingTables.of(shaping, k.device)
        scale = shaping.key_scale.repeat_interleave(self._peaks.shape[1])
        query, key = (x[0].transpose(0, 1) for x in (q, k))
        if self._rounds_query:  # Then there is no window, and one launch does it.
            query, key = shape_qk(query.to(k.dtype), key, scale, tables)
            recent_key = key
        else:
            storage = Storage(self._format, scale, scale, tables)
            query, key, _, recent_key, _ = round_trip(query, key, key, storage)
        return [x.transpose(0, 1)[None].to(q.dtype) for x in (query, key, recent_key)]

    def _in_range(self, shaping: Shaping, peaks: Tensor) -> Shaping:
        """Q must fit at scale 1, because some engines cast it as it is. K takes up the excess.

        `peaks` is [heads, side], or that for each candidate, which then gets a scale of its own.
        """
        excess = scale_for(peaks[..., QUERY], self._headroom).clamp_min(1)
        return dataclasses.replace(
            shaping,
            gain=shaping.gain * torch.stack([1 / excess, excess], dim=-1).view(-1, 2, 1),
            key_scale=scale_for((peaks[..., KEY] * excess).amax(-1).view(-1), self._headroom),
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
