"""The calibrated model's K and V for a few tokens, and another model's distance from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.errors import InputError

MAX_TOKENS = 64
_BF16_ROUNDING = 2**-8
_FAR = 9.99  # stands for NaN and infinity too, which JSON lacks


@dataclass(frozen=True)
class Probe:
    """Tensors are [tokens, KV heads, head_size], by layer.

    All tokens lie at position 0, where RoPE is the identity. Keys in another order of channels are
    then the same numbers, whichever channels RoPE pairs.
    """

    tokens: tuple[int, ...]
    keys: dict[int, Tensor]
    values: dict[int, Tensor]

    def check(self, vocabulary: int | None) -> None:
        is_known = all(0 <= token < (vocabulary or 2**31) for token in self.tokens)
        if not (is_known and 0 < len(self.tokens) <= MAX_TOKENS):
            raise InputError(f"its probe must have 1 to {MAX_TOKENS} of the model's tokens")
        for rows in (*self.keys.values(), *self.values.values()):
            if rows.dim() != 3 or len(rows) != len(self.tokens) or not rows.is_floating_point():
                raise InputError("its probe must hold floats of shape [tokens, heads, head_size]")


def distance(live: Tensor, stored: Tensor) -> float:
    """The typical token's error beyond rounding, relative to how much tokens differ.

    The median, because rounding alone can send a token to another expert.
    """
    live, stored = live.flatten(1), stored.flatten(1)
    errors = (live - stored).norm(dim=1) - _BF16_ROUNDING * stored.norm(dim=1)
    spread = (stored - stored.mean(0)).norm(dim=1).clamp_min(1e-30)
    return float((errors.clamp_min(0) / spread).nan_to_num(_FAR).clamp_max(_FAR).median())


def is_reordered(live: Tensor, stored: Tensor) -> bool:
    """Whether the live channels match the stored ones far better in another order, or sign."""
    ours, theirs = (rows.permute(1, 2, 0).double() for rows in (live, stored))
    in_order = (ours - theirs).norm()
    matched = torch.cdist(ours, torch.cat([theirs, -theirs], dim=1)).amin(-1).norm()
    spread = (theirs - theirs.mean(-1, keepdim=True)).norm()
    return bool(in_order > spread / 10 and matched < in_order / 3)
