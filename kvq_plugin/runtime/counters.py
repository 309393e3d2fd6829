"""The write statistics of all of a worker's layers, in one allocation that one copy reads."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from kvq_plugin.ops.cache.stats import WriteCounts, WriteStats, buffer_size, parse_counts


class Tally:
    """A tensor that the model's steps add to, and that a report reads between them."""

    def __init__(self, totals: Tensor) -> None:
        self.totals = totals
        self._stream = torch.cuda.Stream(totals.device) if totals.is_cuda else None

    def reset(self) -> None:
        self.totals.zero_()
        if self._stream is not None:
            torch.cuda.synchronize(self.totals.device)

    def read(self) -> Tensor:
        """Copies on a stream of its own, so it never waits for the model's step in flight."""
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return self.totals.cpu()


class Counters(Tally):
    def __init__(self, heads_by_layer: Sequence[int], device: torch.device) -> None:
        sizes = [buffer_size(heads) for heads in heads_by_layer]
        super().__init__(torch.zeros(sum(sizes), dtype=torch.int64, device=device))
        self.layers = [WriteStats(heads, "meta") for heads in heads_by_layer]
        for stats, buffer in zip(self.layers, self.totals.split(sizes), strict=True):
            stats.buffer = buffer

    def counts(self) -> list[WriteCounts]:
        sizes = [len(stats.buffer) for stats in self.layers]
        return list(map(parse_counts, self.read().split(sizes)))

    def to_bytes(self) -> bytes:
        return self.read().numpy().tobytes()


def counts_from_bytes(data: bytes, heads_by_layer: Sequence[int]) -> list[WriteCounts]:
    if not heads_by_layer:
        return []
    pool = torch.frombuffer(bytearray(data), dtype=torch.int64)
    return [parse_counts(buffer) for buffer in pool.split(list(map(buffer_size, heads_by_layer)))]
