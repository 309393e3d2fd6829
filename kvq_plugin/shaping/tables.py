"""A Shaping on a device, padded and in the order in which the tensor cores read it."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvq_plugin.shaping.transform import KEY, MAX_HEAD_SIZE, PANEL, Shaping

_WIDTHS = (64, 128, MAX_HEAD_SIZE)
_CHUNK = 32  # input channels that a lane fetches its weights for at once


class ShapingTables(NamedTuple):
    offset: Tensor  # [heads, width]
    gain: Tensor  # [heads, side, width]
    mixing: Tensor  # [heads, side, weights]
    feedback: Tensor  # [heads, side, weights]

    @classmethod
    def of(cls, shaping: Shaping, device: torch.device | str) -> "ShapingTables":
        width = width_for(shaping.head_size)
        margin = (0, width - shaping.head_size)
        vectors = [pad(one.to(device), margin) for one in (shaping.offset, shaping.gain)]
        matrices = (shaping.mixing, shaping.feedback)
        weights = [
            pad(matrix.to(device), margin * 2).flatten(2)[..., order]
            for matrix, order in zip(matrices, _orders(width, device), strict=True)
        ]
        return cls(*(table.contiguous() for table in vectors + weights))

    def matrices(self, side: int) -> Iterator[Tensor]:
        """The mixing and the feedback, in fp32, [heads, width, width]."""
        heads, width = self.offset.shape
        orders = _orders(width, self.offset.device)
        for weights, order in zip((self.mixing, self.feedback), orders, strict=True):
            matrix = self.offset.new_zeros(heads, width * width)
            yield matrix.index_copy_(1, order, weights[:, side].float()).view(heads, width, width)

    def has_feedback(self) -> Tensor:
        """Whether each head's K is rounded with feedback, in int32."""
        return self.feedback[:, KEY].any(1).int()

    def check(self, heads: int, head_size: int) -> None:
        width = width_for(head_size)
        layouts = (
            (torch.float32, (heads, width)),
            (torch.float32, (heads, 2, width)),
            (torch.float16, (heads, 2, width * width)),
            (torch.float16, (heads, 2, width * (width - PANEL) // 2)),
        )
        for name, table, layout in zip(self._fields, self, layouts, strict=True):
            if (table.dtype, table.shape) != layout or not table.is_contiguous():
                raise ValueError(f"{name} must come from ShapingTables for the heads of key")


def width_for(head_size: int) -> int:
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"key's head size must be at most {MAX_HEAD_SIZE}, not {head_size}")
    return next(width for width in _WIDTHS if width >= head_size)


@functools.cache
def _orders(width: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Where each weight of the mixing and of the feedback lies in its matrix.

    Lane 4r + t of a warp takes inputs 2t and 2t + 1 of a panel, for output r of a panel, and finds
    all that it loads at once side by side.
    """
    panels = width // PANEL
    # [output panel, input panel, lane, pair]
    tiles = torch.arange(width * width, device=device).view(panels, PANEL, panels, PANEL)
    tiles = tiles.transpose(1, 2).reshape(panels, panels, -1, 2)
    mixing = tiles.unflatten(1, (-1, _CHUNK // PANEL)).permute(1, 0, 3, 2, 4)
    # Panels go in twos: the first corrects the second, and then both correct the rest.
    firsts = range(0, panels, 2)
    near = [tiles[panel + 1, panel] for panel in firsts]
    far = [tiles[panel + 2 :, panel : panel + 2].transpose(1, 2) for panel in firsts]
    return mixing.flatten(), torch.cat([part.flatten() for part in near + far])
