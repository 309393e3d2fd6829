"""How one layer's Q and K are shaped before they are rounded. See docs/internals/method.md."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.errors import InputError

QUERY, KEY = range(2)
PANEL = 8  # a panel is the channels that are rounded together
MAX_HEAD_SIZE = 256
# fp16 alone stays far below this. A damaged or mismatched table does not.
_MAX_PRODUCT_ERROR = 0.05


@dataclass(frozen=True)
class Shaping:
    """A vector x of a side becomes `mixing @ ((x - offset) * gain)`. Q has no offset.

    The two sides are each other's inverse, so a logit changes only by the offset's share, which is
    the same for every key. Shaped Q has scale 1.
    """

    offset: Tensor  # fp32 [heads, head_size]
    gain: Tensor  # fp32 [heads, side, head_size]
    mixing: Tensor  # fp16 [heads, side, head_size, head_size]
    feedback: Tensor  # as mixing: [i, j] is the share of channel j's error that channel i takes
    key_scale: Tensor  # fp32 [1], of shaped K

    @property
    def heads(self) -> int:
        return len(self.offset)

    @property
    def head_size(self) -> int:
        return self.offset.shape[-1]

    @property
    def transforms(self) -> list[str]:
        identity = torch.eye(self.head_size, device=self.mixing.device)
        changes = {
            "offset": self.offset,
            "smoothing": self.gain != self.gain[..., :1],
            "rotation": self.mixing != identity,
            "feedback": self.feedback,
        }
        return [name for name, change in changes.items() if change.any()]

    def of_heads(self, first: int, count: int) -> "Shaping":
        by_head = (self.offset, self.gain, self.mixing, self.feedback)
        offset, gain, mixing, feedback = (table[first : first + count] for table in by_head)
        return Shaping(offset, gain, mixing, feedback, self.key_scale)

    def for_channels(self, order: Tensor) -> "Shaping":
        """For an engine whose channel i is the fitted channel `order[i]`."""
        offset, gain, mixing = (
            table[..., order] for table in (self.offset, self.gain, self.mixing)
        )
        return Shaping(offset, gain, mixing, self.feedback, self.key_scale)

    def to_cpu(self) -> "Shaping":
        return Shaping(*(table.cpu().contiguous() for table in vars(self).values()))

    def is_invertible(self) -> Tensor:
        """By head: whether its tables are finite, and Q's transform undoes K's."""
        product = self.mixing[:, QUERY].float().mT @ self.mixing[:, KEY].float()
        product -= torch.eye(self.head_size, device=product.device)
        errors = torch.cat([product.flatten(1), self.gain.prod(1) - 1], dim=1)
        is_finite = self.feedback.flatten(1).isfinite().all(1)
        return is_finite & (errors.abs() <= _MAX_PRODUCT_ERROR).all(1)

    def check(self) -> None:
        if self.offset.dim() != 2 or not self.heads or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise InputError(f"offset must be [heads, at most {MAX_HEAD_SIZE}]")
        vectors = (self.heads, 2, self.head_size)
        layouts = {
            "offset": (torch.float32, tuple(self.offset.shape)),
            "gain": (torch.float32, vectors),
            "mixing": (torch.float16, (*vectors, self.head_size)),
            "feedback": (torch.float16, (*vectors, self.head_size)),
            "key_scale": (torch.float32, (1,)),
        }
        for name, (dtype, shape) in layouts.items():
            table = getattr(self, name)
            if (table.dtype, table.shape) != (dtype, shape):
                raise InputError(f"{name} must be {dtype} {list(shape)}")
            if not table.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
        if not self.key_scale > 0:
            raise InputError("key_scale must be positive")
        if not self.transforms:
            raise InputError("its shaping has no step")
        if not self.is_invertible().all():
            raise InputError("Q's transform does not undo K's")
