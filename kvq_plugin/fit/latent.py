"""The precise recipe for MLA: a scale each for the latent and the rotary part, and an offset."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.fit import absmax, join
from kvq_plugin.fit.samples import Corpus, Sample, context_of, first_tokens
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.profile import Profile, scale_for
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend, Source, require_attention

_MOST_GAIN = 2.0**8  # Either way. Shaped values must still fit in fp16.
_LEAST_SAVING = 2  # An offset must divide a channel's mean square by this.


class _Ranges:
    """Of one layer."""

    def __init__(self) -> None:
        self._sizes: list[Tensor] = []  # the largest of the latent, and of both parts of Q
        self._ends: list[Tensor] = []  # the least and the largest of each rotary channel
        self._moments: dict[bool, list[Tensor]] = {}  # of those, by whether a sample has gaps

    def add(self, q: Tensor, k: Tensor, latent_size: int, *, has_gaps: bool) -> None:
        parts = (k[..., :latent_size], q[..., :latent_size], q[..., latent_size:])
        self._sizes.append(torch.stack([part.abs().amax() for part in parts]).float())
        rotary = k[..., latent_size:].flatten(0, 2).double()
        self._ends += rotary.aminmax(dim=0)
        moments = torch.stack([rotary.mean(0), rotary.square().mean(0)])
        self._moments.setdefault(has_gaps, []).append(moments)

    def shaping(self, headroom: float, copies: Callable[[Tensor], Tensor]) -> LatentShaping:
        """Every rank has the same rows, and its own query heads."""
        latent, query, rotary_query = copies(torch.stack(self._sizes).amax(0)).amax(0)
        offset = self._offset()
        rotary = (torch.stack(self._ends) - offset).abs().amax().float()
        # A power of two changes no rounding, and puts both parts at the top of FP8's range.
        gain = (latent / rotary).log2().floor().exp2().nan_to_num(1)
        gain = gain.clamp(1 / _MOST_GAIN, _MOST_GAIN)
        sizes = (latent.maximum(rotary * gain), query.maximum(rotary_query / gain))
        tables = (-offset.float() * gain, gain, *(scale_for(one, headroom) for one in sizes))
        return LatentShaping(*(table.reshape(-1).cpu() for table in tables))

    def _offset(self) -> Tensor:
        """Only a channel that RoPE hardly turns keeps its mean all over the context."""
        means, squares = torch.stack(
            [torch.stack(found).mean(0) for found in self._moments.values()], dim=1
        )
        offset: Tensor = means.mean(0)
        left = squares - 2 * offset * means + offset.square()
        return offset.where((left * _LEAST_SAVING < squares).all(0), 0)


@torch.no_grad()
def calibrate(
    model: Source,
    settings: Settings,
    path: Path = text.CALIBRATION_TEXT,
    *,
    max_model_len: int | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
    on_warning: Callable[[str], None] = lambda _: None,
) -> Profile:
    if settings.format.needs_profile:
        raise InputError(f"this model cannot have a {settings.cache} cache: it uses MLA; use FP8")
    length, rope = context_of(model, max_model_len)
    first_tokens(path, model.tokenizer)
    corpus = Corpus(path, model.tokenizer, length, 0, model.longest_run)
    if corpus.warning:
        on_warning(corpus.warning)
    maxima, ranges = absmax.Maxima(), dict[int, _Ranges]()

    def survey(sample: Sample) -> None:
        def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
            if attend.is_latent and attend.may_be_shaped and k.shape[-1] > v.shape[-1]:
                own = ranges.setdefault(layer, _Ranges())
                own.add(q, k, v.shape[-1], has_gaps=sample.has_gaps)
            return maxima(layer, q, k, v, attend)

        model.run(tap, sample.tokens, sample.positions)

    for sample in corpus.samples(held_out=False, on_progress=on_progress):
        survey(sample)
    require_attention(model, maxima.layers)
    own = {
        layer: one.shaping(settings.headroom, partial(model.ranks.copies, layer))
        for layer, one in sorted(ranges.items())
    }
    shaping = {layer: first for layer, (first,) in join.shards(model.ranks, own).items()}
    recipe = absmax.recipe_of(model, settings, path, corpus.tokens, length)
    return maxima.profile(model, settings, recipe.model_copy(update={"rope": rope}), shaping)
