"""One step's requests, as attention needs them. The layers of a cache group share this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from kvq_plugin.ops.attention.prefill import Call, Chunk, plan_calls
from kvq_plugin.ops.cache.reference import NO_SKIP

# A chunk this short is read faster by the decode kernel than dequantised for prefill.
SHORT_CHUNK = 8


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The sequences that are decoded come before those that are prefilled, or after them."""

    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor
    slots: Tensor
    padding_slot: int = NO_SKIP  # beside the negative ones
    query_tokens: int  # the most that any sequence has
    decodes: range
    decode_tokens: int  # the most that a decoded sequence has
    chunks: Sequence[Chunk] = ()
    _calls: dict[int | None, list[Call]] = field(default_factory=dict)

    @cached_property
    def decoded(self) -> tuple[Tensor, Tensor, Tensor]:
        """The block table, lengths and query starts of the decoded sequences."""
        first, end = self.decodes.start, self.decodes.stop
        return (
            self.block_table[first:end],
            self.seq_lens[first:end],
            self.query_starts[first : end + 1],
        )

    def prefill_calls(self, capacity: int, sliding_window: int | None) -> list[Call]:
        if sliding_window not in self._calls:
            device = self.seq_lens.device
            self._calls[sliding_window] = plan_calls(self.chunks, capacity, sliding_window, device)
        return self._calls[sliding_window]


def chunks_beside(
    decodes: range, query_starts: Sequence[int], seq_lens: Sequence[int]
) -> list[Chunk]:
    """Of all other sequences, by the host's copy of the batch. Padding has no tokens."""
    return [
        Chunk(index, max(seq_lens[index] - tokens, 0), query_starts[index], tokens)
        for index in range(len(query_starts) - 1)
        if index not in decodes and (tokens := query_starts[index + 1] - query_starts[index])
    ]
