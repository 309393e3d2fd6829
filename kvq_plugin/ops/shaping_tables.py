"""A Shaping on a device, padded and in the order in which the tensor cores read it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.shaping import MAX_HEAD_SIZE, STEP, Shaping

_WIDTHS = (64, 128, MAX_HEAD_SIZE)
_CHUNK = 32  # input channels that a lane fetches its weights for at once


class ShapingTables(NamedTuple):
    offset: Tensor  # [heads, width]
    gain: Tensor  # [heads, side, width]
    mixing: Tensor  # [heads, side, (chunk, step, row, lane of 4, eighth of the chunk, pair)]
    feedback: Tensor  # [heads, side, (step, later step, row, column)]

    @classmethod
    def of(cls, shaping: Shaping, device: torch.device | str) -> "ShapingTables":
        width = width_for(shaping.head_size)
        margin, steps = (0, width - shaping.head_size), width // STEP
        mixing, feedback = (pad(one, margin * 2) for one in (shaping.mixing, shaping.feedback))
        mixing = mixing.reshape(-1, steps, STEP, width // _CHUNK, 4, 4, 2)
        step, later = torch.triu_indices(steps, steps, offset=1)
        feedback = feedback.reshape(-1, steps, STEP, steps, STEP).transpose(2, 3)[:, later, step]
        tables = (
            pad(shaping.offset, margin),
            pad(shaping.gain, margin),
            mixing.permute(0, 3, 1, 2, 5, 4, 6).reshape(shaping.heads, 2, -1),
            feedback.reshape(shaping.heads, 2, -1),
        )
        return cls(*(table.contiguous().to(device, copy=True) for table in tables))

    def mixing_matrix(self, side: int) -> Tensor:
        """[heads, width, width]."""
        heads, width = self.offset.shape
        tiles = self.mixing[:, side].view(heads, width // _CHUNK, width // STEP, STEP, 4, 4, 2)
        return tiles.permute(0, 2, 3, 1, 5, 4, 6).reshape(heads, width, width)

    def feedback_by_step(self, side: int) -> list[Tensor]:
        """For each step, [heads, later channels, STEP]."""
        heads, width = self.offset.shape
        later_channels = list(range(width - STEP, -1, -STEP))
        return list(self.feedback[:, side].view(heads, -1, STEP).split(later_channels, dim=1))

    def check(self, heads: int, head_size: int) -> None:
        width = width_for(head_size)
        layouts = (
            (torch.float32, (heads, width)),
            (torch.float32, (heads, 2, width)),
            (torch.float16, (heads, 2, width * width)),
            (torch.float16, (heads, 2, width * (width - STEP) // 2)),
        )
        for name, table, layout in zip(self._fields, self, layouts, strict=True):
            if (table.dtype, table.shape) != layout or not table.is_contiguous():
                raise ValueError(f"{name} must come from ShapingTables for the heads of key")


def width_for(head_size: int) -> int:
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"key's head size must be at most {MAX_HEAD_SIZE}, not {head_size}")
    return next(width for width in _WIDTHS if width >= head_size)
