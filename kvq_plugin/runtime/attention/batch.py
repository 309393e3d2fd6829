"""One step's requests, as attention needs them. The layers of a cache group share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.prefill_plan import (
    Call,
    Chunk,
    LongPrefix,
    plan_calls,
    plan_joined_calls,
)
from kvq_plugin.ops.attention.softmax import Softmax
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
    ancestors: Tensor | None = None  # of each token, where the drafts form a tree
    _calls: dict[object, list[Call]] = field(default_factory=dict)
    _pays: dict[LongPrefix, bool] = field(default_factory=dict)

    @cached_property
    def decoded(self) -> Sequences:
        first, end = self.decodes.start, self.decodes.stop
        return Sequences(
            self.block_table[first:end],
            self.seq_lens[first:end],
            self.query_starts[first : end + 1],
            self.decode_tokens,
            self.ancestors,
        )

    def pays_to_join(self, long: LongPrefix) -> bool:
        if long not in self._pays:
            self._pays[long] = long.pays_for(self.chunks)
        return self._pays[long]

    def prefill_calls(
        self, capacity: int, softmax: Softmax, long: LongPrefix | None, *, sees_images: bool
    ) -> list[Call]:
        kind = (capacity, softmax.sliding_window, softmax.local_chunk, long, sees_images)
        if kind not in self._calls:
            chunks = [one if sees_images else one._replace(images=()) for one in self.chunks]
            step = (chunks, capacity, softmax, self.seq_lens.device)
            self._calls[kind] = plan_joined_calls(*step, long) if long else plan_calls(*step)
        return self._calls[kind]


def chunks_of(
    query_starts: Sequence[int], seq_lens: Sequence[int], images: Mapping[int, Sequence[range]]
) -> list[Chunk]:
    """Of every sequence, by the host's copy of the batch."""
    return [
        Chunk(index, max(length - (end - start), 0), start, end - start, images.get(index, ()))
        for index, (length, (start, end)) in enumerate(
            zip(seq_lens, pairwise(query_starts), strict=False)
        )
    ]


def is_decodable(chunk: Chunk, most_tokens: int) -> bool:
    """The decode kernel's queries see no later token, as an image's must."""
    return chunk.tokens <= most_tokens and all(len(chunk.new_part(one)) < 2 for one in chunk.images)
