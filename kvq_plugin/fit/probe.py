"""Runs a probe's tokens, to record them in a profile or to compare a model with one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvq_plugin.fit import join
from kvq_plugin.profile.probe import Probe
from kvq_plugin.profile.profile import Profile
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend, Source

TOKENS = 16
_LAYERS_WITH_VALUES = 4


def with_probe(model: Source, profile: Profile) -> Profile:
    """Keys show the order of channels, so each shaped layer has them. A few layers have values."""
    # Never the user's text, which must not be kept in a profile.
    tokens = next(text.sequences(text.VERIFICATION_TEXT, model.tokenizer, TOKENS))
    tokens = tokens[: min(filter(None, (model.longest_run, model.context, 2 * TOKENS))) - 1]
    seen = run_probe(model, tokens, profile)
    layers = list(profile.layers)
    spread = layers[:: -max(len(layers) // (_LAYERS_WITH_VALUES - 1), 1)][:_LAYERS_WITH_VALUES]

    def all_heads(own: dict[int, Tensor], wanted: Iterable[int]) -> dict[int, Tensor]:
        kept = {index: own[index].bfloat16() for index in wanted if index in own}
        shards = join.shards(model.ranks, kept)
        return {index: torch.cat(parts, dim=1) for index, parts in shards.items()}

    keys, values = all_heads(seen.keys, profile.shaping), all_heads(seen.values, spread)
    return replace(profile, probe=Probe(seen.tokens, keys, values))


@torch.no_grad()
def run_probe(model: Source, tokens: Sequence[int], profile: Profile) -> Probe:
    """This rank's layers and heads."""
    seen = Probe(tuple(tokens), {}, {})

    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        sides = (k, k if attend.is_latent else v)
        seen.keys[layer], seen.values[layer] = (
            x[0, :, -len(tokens) - 1 : -1].transpose(0, 1).float().cpu() for x in sides
        )
        return attend(q, k, v)

    # LongRoPE picks its scale by the last position; an engine, by max_model_len.
    last = min(filter(None, (profile.recipe.max_model_len, model.context)), default=1) - 1
    model.run(tap, [*tokens, tokens[-1]], torch.tensor([0] * len(tokens) + [last]))
    return seen
