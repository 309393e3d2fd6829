"""How a layer turns its logits into weights."""

from typing import NamedTuple

from torch import Tensor


class Softmax(NamedTuple):
    scale: float
    sliding_window: int | None  # the keys that a query sees, its own included
    cap: float | None
    sinks: Tensor | None  # a logit for each query head

    @property
    def window_size(self) -> tuple[int, int]:
        """As FlashAttention takes it: the keys before a query, and after it."""
        return (self.sliding_window - 1, 0) if self.sliding_window else (-1, -1)
