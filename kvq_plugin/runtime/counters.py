"""The write statistics of all of a worker's layers, in one allocation that one copy reads."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from kvq_plugin.ops.cache.stats import WriteCounts, WriteStats, buffer_size, parse_counts


class Counters:
    def __init__(self, heads_by_layer: Sequence[int], device: torch.device) -> None:
        sizes = [buffer_size(heads) for heads in heads_by_layer]
        self._pool = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._stream = torch.cuda.Stream(device) if self._pool.is_cuda else None
        self.layers = [WriteStats(heads, "meta") for heads in heads_by_layer]
        for stats, buffer in zip(self.layers, self._pool.split(sizes), strict=True):
            stats.buffer = buffer

    def reset(self) -> None:
        self._pool.zero_()
        if self._stream is not None:
            torch.cuda.synchronize(self._pool.device)

    def to_bytes(self) -> bytes:
        """Copies on a stream of its own, so it never waits for the model's step in flight."""
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return self._pool.cpu().numpy().tobytes()


def counts_from_bytes(data: bytes, heads_by_layer: Sequence[int]) -> list[WriteCounts]:
    if not heads_by_layer:
        return []
    pool = torch.frombuffer(bytearray(data), dtype=torch.int64)
    return [parse_counts(buffer) for buffer in pool.split(list(map(buffer_size, heads_by_layer)))]
