"""A profile that suits any weights, for a server that has none to fit yet or cannot fit them.

FP8 is rounded under it just as without a profile. It holds the places that a fit later fills.
"""

from dataclasses import replace

import torch

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.formats.kvq4 import rotate
from kvq_plugin.profile.profile import LayerScales, Profile
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import Shaping

RECIPE = "neutral"


def scales(heads: int) -> LayerScales:
    return LayerScales(torch.ones(heads), torch.ones(heads))


def shaping(format: CacheFormat, heads: int, head_size: int) -> Shaping:
    """Even levels need outliers spread by a rotation. A float's channels are only reversed."""
    identity = torch.eye(head_size)
    matrix = rotate(identity) if format.is_uniform else identity.flip(0)
    mixing = matrix.half().repeat(heads, 2, 1, 1)
    offset, gain = torch.zeros(heads, head_size), torch.ones(heads, 2, head_size)
    return Shaping(offset, gain, mixing, torch.zeros_like(mixing), torch.ones(1))


def latent_shaping(rotary_size: int) -> LatentShaping:
    return LatentShaping(torch.zeros(rotary_size), *torch.ones(3, 1))


def like(profile: Profile) -> Profile:
    """With the same layers, shaped and not."""
    format = profile.recipe.format
    return Profile(
        {index: scales(len(layer.v_scale)) for index, layer in profile.layers.items()},
        profile.recipe.model_copy(update={"name": RECIPE}),
        profile.model,
        {
            index: latent_shaping(len(one.bias))
            if isinstance(one, LatentShaping)
            else shaping(format, one.heads, one.head_size)
            for index, one in profile.shaping.items()
        },
        latent_layers=profile.latent_layers,
    )


def shaped_as(profile: Profile, earlier: Profile) -> Profile:
    """The profile, shaping just the layers that `earlier` does, since only those have tables."""
    found = {at: profile.shaping.get(at, one) for at, one in like(earlier).shaping.items()}
    changed = found.keys() ^ profile.shaping.keys()
    errors = {at: one for at, one in profile.expected_error.items() if at not in changed}
    return replace(profile, shaping=found, expected_error=errors)
