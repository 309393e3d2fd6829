"""The precise recipe: absmax's scales, and for each head the shaping that serves it best."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.fit import absmax, join
from kvq_plugin.fit.candidates import candidates, uniform_candidates
from kvq_plugin.fit.moments import ContextMoments, Moments
from kvq_plugin.fit.rotary import Rotations, measure_rotations
from kvq_plugin.fit.samples import SEQUENCE_TOKENS, Corpus, Sample, context_of, first_tokens
from kvq_plugin.fit.settings import Settings
from kvq_plugin.fit.trial import Placement, Trial
from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.profile.profile import Profile
from kvq_plugin.shaping.transform import MAX_HEAD_SIZE, Shaping
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend, Source

_GPU_BATCH_ENTRIES = 2**21  # of one matrix for each head; the solver holds about 50 of those


class _Fit:
    """What the passes over the text gather: first moments, and then trials."""

    def __init__(self, model: Source, rotations: dict[int, Rotations], format: CacheFormat) -> None:
        self._model, self._rotations, self._format = model, rotations, format
        self._may_offset: dict[int, bool] = {}
        self._heads: dict[int, int] = {}
        self._batch_entries = 0
        self.maxima = absmax.Maxima()
        self.moments = {
            layer: ContextMoments(one)
            for layer, one in rotations.items()
            if one.head_size <= MAX_HEAD_SIZE and not format.head_size_problem(one.head_size)
        }
        self.trials: dict[int, Trial] = {}

    def survey(self, sample: Sample) -> None:
        def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
            # Layers that share their keys would have to share a shaping.
            if attend.shares_with is not None:
                self.moments.pop(attend.shares_with, None)
            is_own = attend.shares_with is None and k.shape[2] == q.shape[2]
            has_format = self._format.is_native or k.shape[-1] == v.shape[-1]
            if not (is_own and has_format and attend.may_be_shaped):
                self.moments.pop(layer, None)
            if layer in self.moments:
                self.moments[layer].add(q, k, v, attend, has_gaps=sample.has_gaps)
            self._heads[layer], self._batch_entries = k.shape[1], _GPU_BATCH_ENTRIES * k.is_cuda
            self._may_offset[layer] = attend.ignores_a_common_shift
            return self.maxima(layer, q, k, v, attend)

        self._model.run(tap, sample.tokens, sample.positions)
        self.maxima.require_finite()

    def groups(self) -> Iterator[list[int]]:
        """Layers that are solved as one batch of heads, since a GPU's launches outlast its sums."""

        def kind(layer: int) -> tuple[int, bool]:
            return self._rotations[layer].head_size, self._may_offset[layer]

        for (head_size, _), alike in groupby(
            sorted(self.moments, key=lambda one: (kind(one), one)), kind
        ):
            layers = list(alike)
            count = max(self._batch_entries // (self._heads[layers[0]] * head_size**2), 1)
            yield from (layers[first : first + count] for first in range(0, len(layers), count))

    def solve(self, layers: list[int], settings: Settings) -> None:
        copies = self._model.ranks.copies
        parts = [self.moments.pop(layer).means(partial(copies, layer)) for layer in layers]
        moments = Moments(*map(torch.cat, zip(*(vars(one).values() for one in parts), strict=True)))
        may_offset, rounds_query = self._may_offset[layers[0]], settings.attention == "stock"
        if settings.format.is_uniform:
            found = uniform_candidates(moments, may_offset=may_offset)
        else:
            found = candidates(moments, may_offset=may_offset, rounds_query=rounds_query)
        first = 0
        for layer in layers:
            own = [shaping.of_heads(first, self._heads[layer]) for shaping in found]
            first += self._heads[layer]
            self.trials[layer] = Trial(
                own, settings.headroom, settings.format, rounds_query=rounds_query
            )

    def unsupported_reason(self) -> str | None:
        """Why no layer can have the format, once a sample has been surveyed."""
        if self.moments or not self._rotations:
            return None
        layer, rotations = next(iter(self._rotations.items()))
        if cause := self._format.head_size_problem(rotations.head_size):
            return f"layer {layer}: {cause}"
        return f"layer {layer}'s keys cannot be shaped for it, as with a shared cache"

    def try_on(self, sample: Sample) -> None:
        def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
            if (trial := self.trials.get(layer)) and sample.has_gaps:
                trial.add(q, k, v, attend, Placement.SPREAD)
            elif trial:
                moved = self._rotations[layer].to_the_end
                trial.add(q, k, v, attend, Placement.START)
                trial.add(moved(q), moved(k), v, attend, Placement.END)
            return self.maxima(layer, q, k, v, attend)

        self._model.run(tap, sample.tokens, sample.positions)

    def best(self) -> dict[int, Shaping]:
        """Of the whole model, for the layers in which some head gains."""
        ranks = self._model.ranks
        own = {
            layer: trial.best(partial(ranks.copies, layer)).to_cpu()
            for layer, trial in self.trials.items()
        }
        whole = {layer: join.whole_shaping(one) for layer, one in join.shards(ranks, own).items()}
        return {layer: shaping for layer, shaping in whole.items() if shaping.transforms}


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
    length, rope = context_of(model, max_model_len)
    rotations = measure_rotations(
        model,
        first_tokens(path, model.tokenizer)[-1],
        last_shift=max(length - SEQUENCE_TOKENS // 2, 0),
        max_model_len=length,
    )
    fit = _Fit(model, rotations, settings.format)
    head_size = max((rotations[layer].head_size for layer in fit.moments), default=0)
    head_size = max(model.ranks.gather(head_size))
    corpus = Corpus(path, model.tokenizer, length, head_size, model.longest_run)
    if corpus.warning:
        on_warning(corpus.warning)

    def stage(index: int) -> Callable[[float], None]:
        return lambda share: on_progress((index + share) / 3)

    for sample in corpus.samples(held_out=False, on_progress=stage(0)):
        fit.survey(sample)
    if settings.format.needs_profile and not any(model.ranks.gather(bool(fit.moments))):
        for cause in filter(None, model.ranks.gather(fit.unsupported_reason())):
            raise InputError(f"this model cannot have a {settings.cache} cache: {cause}; use FP8")
    for done, group in enumerate(groups := list(fit.groups()), start=1):
        fit.solve(group, settings)
        stage(1)(done / len(groups))
    for sample in corpus.samples(held_out=True, on_progress=stage(2)):
        fit.try_on(sample)

    own_pairs = {one.pairs for one in rotations.values()}
    pairs = set().union(*model.ranks.gather(own_pairs)) - {None}
    recipe = absmax.recipe_of(model, settings, path, corpus.tokens, length).model_copy(
        update={
            "attention": None if settings.attention == "stock" else "kvq",
            "cache": None if settings.format.is_native else settings.cache,
            "rope": rope,
            "rope_pairs": pairs.pop() if len(pairs) == 1 else None,
        }
    )
    return fit.maxima.profile(model, settings, recipe, fit.best())
