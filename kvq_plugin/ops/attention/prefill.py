"""Prefill in 16 bits, through an engine's own kernel.

New tokens attend to each other unrounded. Cached ones are dequantised into a workspace of a fixed
size. Sequences share it as far as they fit, and a longer prefix passes through it in pieces, whose
results are joined by their log-sum-exps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.cache.view import READ_SCHEMA, PagedCache
from kvq_plugin.ops.registry import define_op

define_op(
    f"gather_context(Tensor key, Tensor value, {READ_SCHEMA}, Tensor block_table, Tensor pieces, "
    "Tensor starts, Tensor(a!) key_out, Tensor(b!) value_out, Tensor? has_feedback) -> ()",
    check=checks.check_gather,
    reference=reference.gather_context,
    unpack=lambda key, value, *rest: (key, value, PagedCache.from_arguments(*rest[:6]), *rest[6:]),
)


class Chunk(NamedTuple):
    """A sequence's new tokens."""

    sequence: int  # its row of the block table
    context: int  # the tokens before them
    first_token: int  # in the batch
    tokens: int


class Piece(NamedTuple):
    """Keys for one chunk's queries: cached positions from `first` on, and then perhaps its own."""

    chunk: Chunk
    first: int
    cached: int
    is_causal: bool

    @property
    def keys(self) -> int:
        return self.cached + self.chunk.tokens * self.is_causal


@dataclass(frozen=True)
class Call:
    """One launch of the engine's kernel. One that is not causal adds to the call before it."""

    queries: slice
    is_causal: bool
    keys: int
    most_queries: int
    most_keys: int
    query_starts: Tensor
    key_starts: Tensor
    pieces: Tensor | None  # None where no sequence has a cached prefix


class Kernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        call: Call,
        softmax: Softmax,
    ) -> Tensor:
        """Fill `output`, and return the log-sum-exps, [heads, tokens].

        A causal call takes the layer's sliding window and sinks, and no other does.
        """


def plan_calls(
    chunks: Sequence[Chunk], capacity: int, sliding_window: int | None, device: torch.device
) -> list[Call]:
    """`chunks` follow each other in the batch, and the workspace holds `capacity` tokens.

    With a sliding window, that must be enough for any chunk and its window.
    """
    return [_call(pieces, device) for pieces in _grouped(chunks, capacity, sliding_window)]


def prefill_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    cache: PagedCache,
    block_table: Tensor,
    calls: Sequence[Call],
    softmax: Softmax,
    kernel: Kernel,
    workspace: Tensor,
    has_feedback: Tensor | None,
) -> None:
    """`workspace` is bytes, [K or V, size]."""
    for call in calls:
        if call.pieces is None:
            keys, values = key[call.queries], value[call.queries]
        else:
            keys, values = (
                _rows_in(memory, call.keys, new)
                for memory, new in zip(workspace, (key, value), strict=True)
            )
            torch.ops.kvq.gather_context.default(
                key, value, *cache.arguments(), block_table, call.pieces, call.key_starts,
                keys, values, has_feedback,
            )  # fmt: skip
        result = output[call.queries]
        if call.is_causal:
            total = kernel(query[call.queries], keys, values, result, call, softmax)
            continue
        part = torch.empty_like(result)
        part_total = kernel(query[call.queries], keys, values, part, call, softmax)
        share = torch.sigmoid(part_total - total).T[..., None]
        result.mul_(1 - share).addcmul_(part, share)
        total = total.logaddexp(part_total)


def _rows_in(memory: Tensor, tokens: int, like: Tensor) -> Tensor:
    """A chunk that alone exceeds the workspace gets memory of its own."""
    shape, rows = (tokens, *like.shape[1:]), memory.view(like.dtype)
    size = math.prod(shape)
    return rows[:size].view(shape) if size <= len(rows) else like.new_empty(shape)


def _grouped(
    chunks: Sequence[Chunk], capacity: int, sliding_window: int | None
) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    used = 0
    for chunk in chunks:
        seen = min(chunk.context, sliding_window - 1) if sliding_window else chunk.context
        if group and used + seen + chunk.tokens > capacity:
            yield group
            group, used = [], 0
        cached = max(min(seen, capacity - chunk.tokens), 0)
        first = chunk.context - cached
        group.append(Piece(chunk, first, cached, is_causal=True))
        used += group[-1].keys
        if cached < seen:
            if sliding_window:
                raise ValueError(
                    f"a workspace of {capacity} tokens cannot hold {seen + chunk.tokens}"
                )
            yield group
            group, used = [], 0
            for start in range(0, first, capacity):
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
    numbers = [*table, *accumulate(queries, initial=0), *accumulate(keys, initial=0)]
    # One copy, from pinned memory, so that the host does not wait for the step in flight.
    host = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    sizes = [len(table), len(pieces) + 1, len(pieces) + 1]
    listed, query_starts, key_starts = host.to(device, non_blocking=True).split(sizes)
    first_token = pieces[0].chunk.first_token
    return Call(
        queries=slice(first_token, first_token + sum(queries)),
        is_causal=pieces[0].is_causal,
        keys=sum(keys),
        most_queries=max(queries),
        most_keys=max(keys),
        query_starts=query_starts,
        key_starts=key_starts,
        pieces=listed.view(-1, 4) if any(one.chunk.context for one in pieces) else None,
    )
