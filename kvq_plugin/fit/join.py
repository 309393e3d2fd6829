"""Puts together what each rank has found for its own layers and heads."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from kvq_plugin.shaping.transform import Shaping
from kvq_plugin.sources.protocol import Ranks

T = TypeVar("T")


def shards(ranks: Ranks, own: Mapping[int, T]) -> dict[int, list[T]]:
    """For each of the model's layers, the ranks' values in the order of their heads.

    Of the copies of a head, the first rank's is kept.
    """
    found: dict[int, dict[int, T]] = {}
    for part in ranks.gather([(layer, ranks.first_head(layer), own[layer]) for layer in own]):
        for layer, head, value in part:
            found.setdefault(layer, {}).setdefault(head, value)
    return {layer: [heads[one] for one in sorted(heads)] for layer, heads in sorted(found.items())}


def whole_shaping(parts: list[Shaping]) -> Shaping:
    offset, gain, mixing, feedback, key_scales = (
        torch.cat(tables) for tables in zip(*(vars(part).values() for part in parts), strict=True)
    )
    return Shaping(offset, gain, mixing, feedback, key_scales.amax(0, keepdim=True))
