"""Decode attention by an engine's FP8 kernel on the older tokens, joined with the recent window.

The engine's kernel is given sequences that are a window shorter. Its causal mask then stops each
query a window before its own position, which leaves a sliding window to kvq's kernel. That reads
the cache wherever the recent window has no entry, so the split never depends on a request's lease.
"""

from typing import Protocol

from torch import Tensor

from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops.attention.decode import Sequences, decode
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow
from kvq_plugin.ops.cache.view import PagedCache


class PagedKernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        output: Tensor,
        cache: PagedCache,
        sequences: Sequences,
        softmax: Softmax,
    ) -> Tensor:
        """Fill `output` from Q in FP8, and return the log-sum-exps, [heads, tokens]."""


def obstacle(cache: PagedCache, softmax: Softmax, window: RecentWindow | None) -> str | None:
    if cache.format != E4M3:
        return f"the engine's kernel does not read {cache.format.name}"
    if window is None:
        return "there is no recent window to join"
    if softmax.local_chunk:
        return "the engine's kernel has no local chunks"
    if softmax.sliding_window and softmax.sliding_window <= window.tokens:
        return "the recent window holds all that the layer sees"
    return None


def decode_joined(
    query: Tensor,
    query_codes: Tensor,
    output: Tensor,
    cache: PagedCache,
    sequences: Sequences,
    softmax: Softmax,
    window: RecentWindow,
    spans: Tensor,
    older_lens: Tensor,
    kernel: PagedKernel,
) -> None:
    """`spans` and `older_lens` come from the op `write_recent`."""
    # The kernel sizes its partial results by Q's length, which would count a prefill's tokens too.
    rows = slice(len(older_lens) * sequences.query_tokens)
    query, query_codes, output = query[rows], query_codes[rows], output[rows]
    older_window = softmax.sliding_window and softmax.sliding_window - window.tokens
    older = softmax._replace(sliding_window=older_window, sinks=None)
    lse = kernel(query_codes, output, cache, sequences._replace(seq_lens=older_lens), older)
    recent = softmax._replace(sliding_window=window.tokens)
    decode(query, output, cache, sequences, recent, window, spans, lse)
