"""The precise recipe: absmax's scales, and for each layer the shaping that serves it best."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.calibrate import absmax, text
from kvq_plugin.calibrate.model import Attend, LoadedModel
from kvq_plugin.calibrate.moments import MomentSums
from kvq_plugin.calibrate.samples import Sample, samples
from kvq_plugin.calibrate.settings import Settings
from kvq_plugin.calibrate.transform import candidates
from kvq_plugin.calibrate.trial import Trial
from kvq_plugin.errors import InputError
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import NO_ROPE, describe_rope
from kvq_plugin.shaping import MAX_HEAD_SIZE

MIN_TOKENS = 64  # to fit on, and as many to hold out


class _Survey:
    """The first pass: every layer's maxima and moments, and what its attention allows."""

    def __init__(self) -> None:
        self.maxima = absmax.Maxima()
        self.sums: dict[int, MomentSums] = defaultdict(MomentSums)
        self.may_offset: dict[int, bool] = {}
        self.left_alone: set[int] = set()

    def run(self, model: LoadedModel, sample: Sample) -> None:
        writers: dict[Tensor, int] = {}

        def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
            # Layers that share their keys would have to share a shaping.
            if (writer := writers.setdefault(k, layer)) != layer:
                self.left_alone |= {writer, layer}
            if k.shape[-1] > MAX_HEAD_SIZE or k.shape[2] != q.shape[2]:
                self.left_alone.add(layer)
            elif not sample.is_held_out:
                self.sums[layer].add(q, k, v, attend)
            self.may_offset[layer] = attend.ignores_a_common_shift
            return self.maxima(layer, q, k, v, attend)

        model.run(tap, sample.tokens, sample.positions)
        model.require_attention(self.maxima.layers)


@torch.no_grad()
def calibrate(
    model: LoadedModel,
    settings: Settings,
    path: Path = text.CALIBRATION_TEXT,
    *,
    max_model_len: int | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Profile:
    length, rope = _context(model, max_model_len)

    def stage(index: int) -> Callable[[float], None]:
        return lambda share: on_progress((index + share) / 3)

    tokens = _count_tokens(samples(model, path, length, lambda _: None), path)
    survey = _Survey()
    for sample in samples(model, path, length, stage(0)):
        survey.run(model, sample)
    scales = survey.maxima.scales(settings)

    trials = {}
    for done, layer in enumerate(layers := sorted(survey.sums.keys() - survey.left_alone), start=1):
        found = candidates(survey.sums.pop(layer).means(), may_offset=survey.may_offset[layer])
        trials[layer] = Trial(found, scales[layer], settings.headroom)
        stage(1)(done / len(layers))

    for sample in samples(model, path, length, stage(2)):
        _try(model, trials, sample)
    best = {layer: trial.best() for layer, trial in trials.items()}
    shaping = {layer: one.to_cpu() for layer, one in best.items() if one and one.steps}
    recipe = absmax.recipe_of(settings, path, tokens, length).model_copy(update={"rope": rope})
    return Profile(scales, recipe, model.identity, shaping)


def _try(model: LoadedModel, trials: dict[int, Trial], sample: Sample) -> None:
    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        if layer in trials:
            trials[layer].add(q, k, v, attend, sample)
        return attend(q, k, v)

    model.run(tap, sample.tokens, sample.positions)


def _context(model: LoadedModel, max_model_len: int | None) -> tuple[int, str]:
    length = max_model_len or model.context
    if length is None:
        raise InputError(f"{model.identity.name} states no context length; give --max-model-len")
    rope = describe_rope(model.network.config.to_dict(), length)
    if rope == NO_ROPE and length > (model.context or length):
        raise InputError(f"--max-model-len is {length}, but the model holds {model.context} tokens")
    return length, rope


def _count_tokens(found: Iterable[Sample], path: Path) -> int:
    counts = [0, 0]
    for sample in found:
        counts[sample.is_held_out] += len(sample.tokens)
    fitted, held_out = (count // 2 for count in counts)  # Each sequence comes twice.
    if min(fitted, held_out) < MIN_TOKENS:
        raise InputError(
            f"{path}: too little text: precise needs {MIN_TOKENS} tokens to fit on and "
            f"{MIN_TOKENS} to hold out, and got {fitted} and {held_out}"
        )
    return fitted + held_out
