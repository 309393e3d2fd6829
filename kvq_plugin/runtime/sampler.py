"""Measures each layer's error on live traffic, within a small share of the worker's time.

Samples come from the steps in which an engine calls attention from Python, as it does for prompts.
Nothing is added to a CUDA graph. A sample leaves two numbers in a running mean, and nothing else.
"""

import random
import time
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from kvq_plugin.formats.cache_format import CacheFormat
from kvq_plugin.runtime.counters import Tally
from kvq_plugin.runtime.worker_report import SampledError
from kvq_plugin.shaping.cache_error import TOKENS, one_page, squared_error
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.round_trip import Storage
from kvq_plugin.shaping.tables import ShapingTables

DEFAULT_PERCENT = 0.25
_KEPT = 1 - 1 / 32  # so the mean is mostly of a layer's last 32 samples


class Sampler(Tally):
    """For each layer: the squared errors of K and V, their weight, and the count of samples."""

    def __init__(self, layers: int, percent: float, device: torch.device) -> None:
        super().__init__(torch.zeros(layers, 4, dtype=torch.float64, device=device))
        self._kept = self.totals.new_tensor([_KEPT, _KEPT, _KEPT, 1])
        one_page(self.totals.device)  # Now, outside any pool that an engine gives away in sleep.
        self._share = percent / 100
        self._random = random.Random()  # An engine seeds the global one, and draws from it.
        self._turns: deque[int] = deque()  # A layer joins with its first sample, which is free.
        self._joined: set[int] = set()
        self._next_at = 0.0

    def reset(self) -> None:
        super().reset()
        self._turns.clear()
        self._joined.clear()
        self._next_at = 0.0

    def errors(self) -> list[SampledError]:
        return [
            SampledError(
                samples=samples, squares=(key / weight, value / weight) if weight else None
            )
            for key, value, weight, samples in self.read().tolist()
        ]

    def rows_due(self, layer: int, tokens: int) -> slice | None:
        if layer in self._joined and (self._turns[0] != layer or time.monotonic() < self._next_at):
            return None
        if tokens < TOKENS or (self.totals.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        first = self._random.randrange(tokens - TOKENS + 1)
        return slice(first, first + TOKENS)

    def add(self, layer: int, squares: Tensor, is_real: Tensor, *, began: float) -> None:
        counts = is_real & squares.isfinite().all()
        totals, sample = self.totals[layer], torch.nn.functional.pad(squares, (0, 2), value=1)
        torch.where(counts, sample.addcmul_(totals, self._kept), totals, out=totals)
        if layer in self._joined:
            self._turns.popleft()
        self._joined.add(layer)
        self._turns.append(layer)
        # The kernels are so small that the host takes longer to launch them than they run.
        self._next_at = began + (time.monotonic() - began) / self._share


@dataclass(frozen=True)
class LayerSampler:
    sampler: Sampler
    position: int
    format: CacheFormat
    tables: ShapingTables | None
    latent: LatentShaping | None = None

    def rows_due(self, tokens: int) -> slice | None:
        """The rows to `take` from a step with this many tokens, if it is this layer's turn."""
        return (
            None if torch.compiler.is_compiling() else self.sampler.rows_due(self.position, tokens)
        )

    def take(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        slots: Tensor,
        scales: tuple[Tensor, Tensor],
        softmax_scale: float,
    ) -> None:
        """Of those rows, as the model made them. In both engines, padding has no slot above 0."""
        began, storage = time.monotonic(), Storage(self.format, *scales, self.tables, self.latent)
        squares = squared_error(query, key, value, storage, softmax_scale)
        self.sampler.add(self.position, squares, slots.amin() > 0, began=began)
