"""The error that a server should see under a profile, measured on the text of its fit."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.fit import join
from kvq_plugin.fit.samples import placed
from kvq_plugin.profile.profile import Profile
from kvq_plugin.shaping.cache_error import TOKENS, CacheError, squared_error
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.round_trip import Storage
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.sources import text
from kvq_plugin.sources.protocol import Attend, Source

_SEQUENCES, _SEQUENCE_TOKENS = 8, 5 * TOKENS


@torch.no_grad()
def with_expected_error(model: Source, profile: Profile, path: Path) -> Profile:
    squares: dict[int, list[Tensor]] = defaultdict(list)
    storages: dict[int, Storage] = {}

    def tap(layer: int, q: Tensor, k: Tensor, v: Tensor, attend: Attend) -> Tensor:
        if attend.shares_with is None and k.shape[2] == q.shape[2] >= TOKENS:
            if layer not in storages:
                storages[layer] = storage_of(profile, layer, model.ranks.first_head(layer), k)
            # A server's are 16-bit too.
            rows = [x[0].transpose(0, 1).bfloat16() for x in (q, k, v)]
            scale = attend.scaling or k.shape[-1] ** -0.5
            for end in range(k.shape[2], TOKENS - 1, -3 * TOKENS):
                query, key, value = (x[end - TOKENS : end] for x in rows)
                squares[layer].append(squared_error(query, key, value, storages[layer], scale))
        return attend(q, k, v)

    context = min(filter(None, (profile.recipe.max_model_len, model.context)), default=None)
    length = min(filter(None, (_SEQUENCE_TOKENS, context, model.longest_run)))
    sequences = (one for one in text.sequences(path, model.tokenizer, length) if len(one) >= TOKENS)
    generator = torch.Generator().manual_seed(0)
    # Every third, for more variety than a file's first few sequences have.
    for index, tokens in enumerate(islice(sequences, 0, 3 * _SEQUENCES, 3)):
        sample = placed(tokens, context or length, generator, has_gaps=index % 2 == 1)
        model.run(tap, sample.tokens, sample.positions)

    own = {
        layer: model.ranks.copies(layer, torch.stack(found).mean(0)).mean(0).cpu()
        for layer, found in sorted(squares.items())
    }
    errors = {
        layer: torch.stack(parts).mean(0).sqrt()
        for layer, parts in join.shards(model.ranks, own).items()
    }
    return replace(
        profile,
        expected_error={
            layer: CacheError(*error.tolist())
            for layer, error in errors.items()
            if error.isfinite().all()
        },
    )


def storage_of(profile: Profile, layer: int, first_head: int, k: Tensor) -> Storage:
    """For this rank's heads."""
    heads, scales, shaping = k.shape[1], profile.scales_in_force(layer), profile.shaping.get(layer)
    k_scale, v_scale = (
        (scale if len(scale) == 1 else scale[first_head:][:heads]).to(k.device)
        for scale in (scales.k_scale, scales.v_scale)
    )
    if isinstance(shaping, LatentShaping):
        return Storage(profile.format_of(layer), k_scale, v_scale, None, shaping.to(k.device))
    tables = ShapingTables.of(shaping.of_heads(first_head, heads), k.device) if shaping else None
    return Storage(profile.format_of(layer), k_scale, v_scale, tables)
