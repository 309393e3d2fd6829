"""Divides a step's prefill into launches of an engine's kernel, which knows only plain masks.

Sequences share a workspace as far as they fit, and a longer prefix passes through it in pieces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvq_plugin.ops.attention.softmax import Softmax

_COSTLY_QUERIES = 256  # Fewer take about as long, since their prefix must still be dequantised.
_WEIGHTS_IN_KEYS = 2**15  # An 8B model's weights take a token as long as this many keys do.


class Chunk(NamedTuple):
    """A sequence's new tokens."""

    sequence: int  # its row of the block table
    context: int  # the tokens before them
    first_token: int  # in the batch
    tokens: int
    images: Sequence[range] = ()  # positions that all see each other

    def new_part(self, positions: range) -> range:
        end = self.context + self.tokens
        return range(max(positions.start, self.context), min(positions.stop, end))


class Piece(NamedTuple):
    """Keys for one chunk's queries: cached positions from `first` on, and then perhaps its own."""

    chunk: Chunk
    first: int
    cached: int
    is_causal: bool

    @property
    def keys(self) -> int:
        return self.cached + self.chunk.tokens * self.is_causal


class Varlen(NamedTuple):
    """How the queries and keys of one launch divide into sequences."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    is_causal: bool


class Lookahead(NamedTuple):
    """What an image's tokens see after themselves. In reverse order, that is a causal mask."""

    query_rows: Tensor
    key_rows: Tensor
    varlen: Varlen


class LongPrefix(NamedTuple):
    """After so many cached tokens, a query reads only its nearest keys in 16 bits."""

    cached: int = 16384  # With fewer, joining two results takes what the FP8 kernel saves.
    nearest: int = 1024
    # Of a query and a cached key, in a step. With fewer, the GPU waits for the host's launches.
    pairs: int = 3 * 2**25

    def pays_for(self, chunks: Sequence[Chunk]) -> bool:
        long = [one for one in chunks if one.context >= self.cached]
        attention = sum(one.context * max(one.tokens, _COSTLY_QUERIES) for one in long)
        weights = sum(one.tokens for one in chunks) * _WEIGHTS_IN_KEYS
        return bool(long) and attention + weights >= self.pairs


class Older(NamedTuple):
    """The keys before each query's nearest, as in joined.py."""

    sequences: slice
    seq_lens: Tensor
    nearest: int


@dataclass(frozen=True)
class Call:
    """One that is not causal adds to the call before it."""

    queries: slice
    keys: int
    varlen: Varlen
    pieces: Tensor | None  # None where no sequence has a cached prefix
    lookahead: Lookahead | None
    older: Older | None = None


def plan_calls(
    chunks: Sequence[Chunk], capacity: int, softmax: Softmax, device: torch.device
) -> list[Call]:
    """`chunks` follow each other in the batch, and the workspace holds `capacity` tokens.

    With a sliding window, that must be enough for any chunk and its window.
    """
    if size := softmax.local_chunk:
        chunks = [part for chunk in chunks for part in _cut(chunk, size)]
    return [_call(pieces, device) for pieces in _grouped(chunks, capacity, softmax)]


def plan_joined_calls(
    chunks: Sequence[Chunk], capacity: int, softmax: Softmax, device: torch.device, long: LongPrefix
) -> list[Call]:
    """Leaves most of each long prefix in the cache. `softmax` must see the whole context."""
    calls, near = [], softmax._replace(sliding_window=long.nearest)
    # Chunks share a call only if their rows of the block table follow each other.
    runs = groupby(
        enumerate(chunks), lambda one: (one[1].context >= long.cached, one[1].sequence - one[0])
    )
    for (is_long, _), numbered in runs:
        run = [chunk for _, chunk in numbered]
        if not is_long:
            calls += plan_calls(run, capacity, softmax, device)
            continue
        room = max(capacity, *(chunk.tokens + long.nearest for chunk in run))
        for pieces in _grouped(run, room, near):
            own = [piece.chunk for piece in pieces]
            (lengths,) = on_device(device, [x.context + x.tokens - long.nearest for x in own])
            older = Older(slice(own[0].sequence, own[-1].sequence + 1), lengths, long.nearest)
            calls.append(replace(_call(pieces, device), older=older))
    return calls


def _cut(chunk: Chunk, size: int) -> Iterator[Chunk]:
    """At the multiples of `size`."""
    start, end = chunk.context, chunk.context + chunk.tokens
    for first, stop in pairwise([start, *range(start - start % size + size, end, size), end]):
        first_token = chunk.first_token + first - start
        yield chunk._replace(context=first, first_token=first_token, tokens=stop - first)


def _grouped(chunks: Sequence[Chunk], capacity: int, softmax: Softmax) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    used = 0
    for chunk in chunks:
        earliest = softmax.first_seen(chunk.context)
        seen = chunk.context - earliest
        if group and used + seen + chunk.tokens > capacity:
            yield group
            group, used = [], 0
        cached = max(min(seen, capacity - chunk.tokens), 0)
        first = chunk.context - cached
        group.append(Piece(chunk, first, cached, is_causal=True))
        used += group[-1].keys
        if cached < seen:
            if softmax.sliding_window:
                raise ValueError(
                    f"a workspace of {capacity} tokens cannot hold {seen + chunk.tokens}"
                )
            yield group
            group, used = [], 0
            for start in range(earliest, first, capacity):
                yield [Piece(chunk, start, min(capacity, first - start), is_causal=False)]
    if group:
        yield group


def _call(pieces: list[Piece], device: torch.device) -> Call:
    queries, keys = [one.chunk.tokens for one in pieces], [one.keys for one in pieces]
    table = [
        n
        for one in pieces
        for n in (one.chunk.sequence, one.first, one.cached, one.chunk.first_token)
    ]
    listed, query_starts, key_starts = on_device(device, table, _starts(queries), _starts(keys))
    first_token, is_causal = pieces[0].chunk.first_token, pieces[0].is_causal
    return Call(
        queries=slice(first_token, first_token + sum(queries)),
        keys=sum(keys),
        varlen=Varlen(query_starts, key_starts, max(queries), max(keys), is_causal),
        pieces=listed.view(-1, 4) if any(one.chunk.context for one in pieces) else None,
        lookahead=_lookahead(pieces, device) if is_causal else None,
    )


def _lookahead(pieces: list[Piece], device: torch.device) -> Lookahead | None:
    query_rows: list[int] = []
    key_rows: list[int] = []
    counts, first_key = [], 0
    for piece in pieces:
        chunk = piece.chunk
        to_query = chunk.first_token - pieces[0].chunk.first_token - chunk.context
        to_key = first_key - piece.first
        for image in map(chunk.new_part, chunk.images):
            if len(image) > 1:
                query_rows += reversed(range(image.start + to_query, image.stop - 1 + to_query))
                key_rows += reversed(range(image.start + 1 + to_key, image.stop + to_key))
                counts.append(len(image) - 1)
        first_key += piece.keys
    if not counts:
        return None
    queries, keys, starts = on_device(device, query_rows, key_rows, _starts(counts))
    return Lookahead(queries, keys, Varlen(starts, starts, max(counts), max(counts), True))


def _starts(counts: list[int]) -> list[int]:
    return list(accumulate(counts, initial=0))


def on_device(device: torch.device, *lists: list[int]) -> tuple[Tensor, ...]:
    """One copy, from pinned memory, so that the host does not wait for the step in flight."""
    numbers = [number for one in lists for number in one]
    host = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return tuple(host.to(device, non_blocking=True).split_with_sizes([len(one) for one in lists]))
