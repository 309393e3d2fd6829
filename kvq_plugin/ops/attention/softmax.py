"""How a layer turns its logits into weights."""

from typing import NamedTuple

from torch import Tensor


class Softmax(NamedTuple):
    scale: float
    sliding_window: int | None  # the keys that a query sees, its own included
    cap: float | None
    sinks: Tensor | None  # a logit for each query head
    local_chunk: int | None = None  # A query sees only its own chunk of this many positions.

    @property
    def window_size(self) -> tuple[int, int]:
        """As FlashAttention takes it: the keys before a query, and after it."""
        return (self.sliding_window - 1, 0) if self.sliding_window else (-1, -1)

    def first_seen(self, position: int) -> int:
        """The earliest key of a query at this position."""
        in_window = position + 1 - self.sliding_window if self.sliding_window else 0
        return max(in_window, position - position % self.local_chunk if self.local_chunk else 0, 0)

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Which of the keys' positions each of the queries' sees, [queries, keys]."""
        distance = queries[:, None] - keys
        is_seen = distance >= 0
        if self.sliding_window:
            is_seen &= distance < self.sliding_window
        if self.local_chunk:
            is_seen &= distance <= queries[:, None] % self.local_chunk
        return is_seen
