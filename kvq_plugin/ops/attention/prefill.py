"""Prefill in 16 bits, through an engine's own kernel.

New tokens attend to each other unrounded, and cached ones are dequantised into a workspace. The
results of several launches for the same queries are joined by their log-sum-exps. Most of a long
prefix can instead stay in the cache, for the engine's FP8 kernel.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kvq_plugin.ops.attention import checks, reference
from kvq_plugin.ops.attention.decode import Sequences
from kvq_plugin.ops.attention.joined import PagedKernel
from kvq_plugin.ops.attention.prefill_plan import Call, Lookahead, Varlen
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


class Kernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        varlen: Varlen,
        softmax: Softmax,
    ) -> Tensor:
        """Fill `output`, and return the log-sum-exps, [heads, tokens]."""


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
    query_codes: Tensor | None = None,
    paged_kernel: PagedKernel | None = None,
) -> None:
    """`workspace` is bytes, [K or V, size]. The last two serve the calls with older keys."""
    unmasked = Softmax(softmax.scale, None, softmax.cap, None)  # A sink counts once.
    for call in calls:
        if call.pieces is None:
            keys, values = key[call.queries], value[call.queries]
        else:
            keys, values = (
                _rows_in(memory, call.keys, new)
                for memory, new in zip(workspace, (key, value), strict=True)
            )
            torch.ops.kvq.gather_context.default(
                key, value, *cache.arguments(), block_table, call.pieces, call.varlen.key_starts,
                keys, values, has_feedback,
            )  # fmt: skip
        queries, result = query[call.queries], output[call.queries]
        if older := call.older:
            assert query_codes is not None
            assert paged_kernel
            near = softmax._replace(sliding_window=older.nearest)
            lse = kernel(queries, keys, values, result, call.varlen, near)
            starts, most = call.varlen.query_starts, call.varlen.most_queries
            sequences = Sequences(block_table[older.sequences], older.seq_lens, starts, most)
            part = torch.empty_like(result)
            part_lse = paged_kernel(query_codes[call.queries], part, cache, sequences, unmasked)
            lse = _join(result, lse, part, part_lse)
        elif call.varlen.is_causal:
            lse = kernel(queries, keys, values, result, call.varlen, softmax)
        else:
            part = torch.empty_like(result)
            lse = _join(
                result, lse, part, kernel(queries, keys, values, part, call.varlen, unmasked)
            )
        if call.lookahead:
            _look_ahead(queries, keys, values, result, lse, call.lookahead, unmasked, kernel)


def add_sinks(output: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """After a kernel that has none. Returns the new log-sum-exps."""
    if sinks is None:
        return lse
    output.mul_(torch.sigmoid(lse - sinks[:, None]).T[..., None])
    return lse.logaddexp(sinks[:, None])


def _join(output: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> Tensor:
    output.lerp_(part, torch.sigmoid(part_lse - lse).T[..., None].to(output.dtype))
    return lse.logaddexp(part_lse)


def _look_ahead(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    lookahead: Lookahead,
    softmax: Softmax,
    kernel: Kernel,
) -> None:
    rows, later, varlen = lookahead
    result = output[rows]
    part = torch.empty_like(result)
    part_lse = kernel(query[rows], key[later], value[later], part, varlen, softmax)
    lse[:, rows] = _join(result, lse[:, rows], part, part_lse)
    output[rows] = result


def _rows_in(memory: Tensor, tokens: int, like: Tensor) -> Tensor:
    """A chunk that alone exceeds the workspace gets memory of its own."""
    shape, rows = (tokens, *like.shape[1:]), memory.view(like.dtype)
    size = math.prod(shape)
    return rows[:size].view(shape) if size <= len(rows) else like.new_empty(shape)
