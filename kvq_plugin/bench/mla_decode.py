"""Decode over MLA's latent with the recent window on, beside FlashMLA's FP8 kernel, and joined."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kvq_plugin.bench.attention import PAGE_SIZE
from kvq_plugin.bench.mla import LATENT, ROPE
from kvq_plugin.bench.results import FLASHMLA, KVQ, KVQ_JOINED, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops.attention.decode import Sequences, decode
from kvq_plugin.ops.attention.joined import decode_joined
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS, RecentWindow, WindowShape
from kvq_plugin.ops.cache.view import PagedCache

SUITE = "MLA decode"
BATCHES = ((32, 16384), (128, 4096), (1, 16384))  # requests, context
# Query rows: a rank's heads, times a sequence's tokens.
ROWS = {8: (8, 1), 16: (16, 1), 32: (16, 2), 64: (64, 1), 128: (128, 1)}
_WIDTH = LATENT + ROPE


def measure() -> Iterator[Measurement]:
    for requests, context in BATCHES:
        cached = requests * context
        sets = input_sets(cached * _WIDTH)
        tables = torch.randperm(sets * cached // PAGE_SIZE, device="cuda").int()
        rows = torch.randn(len(tables), PAGE_SIZE, _WIDTH, dtype=torch.bfloat16, device="cuda")
        cache = PagedCache.of_latent(rows.to(E4M3.dtype), LATENT, torch.ones(1, device="cuda"))
        for count, query in ROWS.items():
            calls = _calls(cache, tables.view(sets, requests, -1), *query)
            timings = time_calls(calls, sets=sets, rows=cached)
            name = f"{requests} x {context:,}"
            yield Measurement(SUITE, f"{count} rows", cached, cached * _WIDTH, timings, name)


def _calls(cache: PagedCache, tables: torch.Tensor, heads: int, tokens: int) -> dict[str, Call]:
    """Rounding Q is not timed, nor is FlashMLA's schedule, which a step's layers share."""
    from kvq_plugin.engines.vllm import flashmla

    sets, requests, pages = tables.shape
    lengths, rows = tables.new_full((requests,), pages * PAGE_SIZE), torch.arange(requests)
    older = lengths - DEFAULT_TOKENS
    steps = [Sequences(table, lengths, None, tokens) for table in tables]
    query = torch.randn(requests * tokens, heads, _WIDTH, dtype=torch.bfloat16, device="cuda")
    codes, output = query.to(E4M3.dtype), query.new_empty(*query.shape[:2], LATENT)
    shape = WindowShape(E4M3, 1, _WIDTH, is_latent=True)
    windows = RecentWindow.random(sets, lengths, DEFAULT_TOKENS, shape)
    spans = torch.stack([rows.to(older), older], dim=1)
    softmax = Softmax(_WIDTH**-0.5, None, None, None)

    def schedule_for(lengths: torch.Tensor) -> Any:
        return flashmla.new_schedule(steps[0]._replace(seq_lens=lengths), heads)

    whole, before_window = schedule_for(lengths), schedule_for(older)
    kernel = partial(flashmla.paged_attention, cache.k_scale, lambda _: before_window)
    return {
        KVQ: lambda at: decode(query, output, cache, steps[at], softmax, windows[at], spans),
        KVQ_JOINED: lambda at: decode_joined(
            query, codes, output, cache, steps[at], softmax, windows[at], spans, older, kernel
        ),
        FLASHMLA: lambda at: flashmla.attend(
            codes, cache.k_scale, cache, steps[at], softmax, whole
        ),
    }
