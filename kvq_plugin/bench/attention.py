"""Decode attention with the recent window on, beside FlashAttention-4 and FlashInfer's XQA."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from kvq_plugin.bench.results import FA4, KVQ, KVQ4, XQA, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import DEFAULT_FORMAT
from kvq_plugin.ops.attention.decode import Sequences, decode
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS, RecentWindow, WindowShape
from kvq_plugin.ops.cache.view import PagedCache

SUITE = "attention"
CHANNELS, PAGE_SIZE = 1024, 64  # K's channels a token
LONG_BATCH = "32 x 8,192"
BATCHES = {
    "1 x 1,024": [1024],
    "1 x 65,536": [65536],
    "8 x 8,192": [8192] * 8,
    LONG_BATCH: [8192] * 32,
    "256 x 1,024": [1024] * 256,
    "32 of 200 to 60,000": [round(200 * 300 ** (index * 13 % 32 / 31)) for index in range(32)],
}
HEAD_SIZES = (128, 64, 256)
# Query rows: the query heads for each KV head, times a sequence's tokens.
ROWS = {4: (4, 1), 8: (8, 1), 16: (4, 4), 32: (8, 4), 64: (8, 8)}


class AttentionCase:
    """vLLM's packed cache, with its pages at random places, in enough sets to rotate past L2."""

    def __init__(
        self, lengths: Sequence[int], head_size: int, heads: int, longest: int = 0
    ) -> None:
        batch = len(lengths)
        self.longest = max(longest, *lengths)
        self.bytes_moved = 2 * heads * sum(lengths) * DEFAULT_FORMAT.bytes_per_head(head_size)
        self.sets = input_sets(self.bytes_moved // 2)  # kvq4's
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        self.scale = torch.ones(1, device="cuda")

        width = math.ceil(self.longest / PAGE_SIZE)
        is_used = torch.arange(width, device="cuda") * PAGE_SIZE < self.lengths[:, None]
        order = torch.randperm(self.sets * int(is_used.sum()), device="cuda").int()
        self.tables = order.new_zeros(self.sets, batch, width).masked_scatter_(is_used, order)
        shape = (len(order), heads, PAGE_SIZE, 2 * head_size)
        self.pages = torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(
            DEFAULT_FORMAT.dtype
        )
        self.caches = self.pages.transpose(1, 2).split(head_size, -1)
        self.cache = PagedCache(
            DEFAULT_FORMAT, self.caches[0], self.caches[1], self.scale, self.scale
        )
        self.ask(*ROWS[4])

    def ask(self, group: int, tokens: int) -> None:
        """Draws the queries of the calls that are prepared next."""
        batch, (heads, head_size) = len(self.lengths), self.caches[0].shape[2:]
        self.tokens, self.starts = tokens, torch.arange(batch + 1, device="cuda").int() * tokens
        self.query = torch.randn(batch * tokens, heads * group, head_size, device="cuda").bfloat16()

    def kvq(self) -> Call:
        return self._ours(self.cache)

    def kvq4(self) -> Call:
        (pages, heads, page_size, _), head_size = self.pages.shape, self.query.shape[-1]
        shape = (pages, heads, 2 * page_size * kvq4.KVQ4.bytes_per_head(head_size))
        memory = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        key, value, pairs = kvq4.split_pages(memory, head_size)
        pairs.uniform_(0.2, 0.25)
        return self._ours(PagedCache(kvq4.KVQ4, key, value, self.scale, self.scale, pairs))

    def _ours(self, cache: PagedCache) -> Call:
        heads, head_size = self.caches[0].shape[2:]
        shape = WindowShape(cache.format, heads, head_size)
        stack = RecentWindow.random(self.sets, self.lengths, DEFAULT_TOKENS, shape)
        spans = torch.stack([self.starts[:-1] // self.tokens, self.lengths - DEFAULT_TOKENS], dim=1)
        output, softmax = torch.empty_like(self.query), Softmax(head_size**-0.5, None, None, None)
        steps = [Sequences(table, self.lengths, self.starts, self.tokens) for table in self.tables]
        return lambda at: decode(self.query, output, cache, steps[at], softmax, stack[at], spans)

    def fa4(self) -> Call:
        """As vLLM calls it. Rounding Q is not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        query, output = self.query.to(self.pages.dtype), torch.empty_like(self.query)
        scales = self.scale.expand(len(self.lengths), self.caches[0].shape[2])
        return lambda index: flash_attn_varlen_func(
            query, *self.caches, out=output, cu_seqlens_q=self.starts, seqused_k=self.lengths,
            max_seqlen_q=self.tokens, max_seqlen_k=self.longest, block_table=self.tables[index],
            causal=True, q_descale=scales, k_descale=scales, v_descale=scales, fa_version=4,
        )  # fmt: skip

    def xqa(self) -> Call:
        from flashinfer.decode import xqa_batch_decode_with_kv_cache

        head_size = self.query.shape[-1]
        caches = tuple(one.contiguous() for one in self.pages.split(head_size, -1))
        workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
        return lambda index: xqa_batch_decode_with_kv_cache(
            self.query, caches, workspace, self.tables[index], self.lengths, self.longest,
            bmm1_scale=head_size**-0.5, bmm2_scale=1.0, kv_layout="HND",
        )  # fmt: skip


def measure(missing: dict[str, str]) -> Iterator[Measurement]:
    """Adds the peers that cannot run here to `missing`."""
    for head_size in HEAD_SIZES:
        for name, lengths in BATCHES.items():
            case, tokens = AttentionCase(lengths, head_size, CHANNELS // head_size), sum(lengths)
            for rows, query in ROWS.items():
                case.ask(*query)
                # XQA compiles for minutes for each shape, so it takes only the commonest.
                peers = {FA4: case.fa4} | ({XQA: case.xqa} if rows == min(ROWS) else {})
                calls = {KVQ: case.kvq(), KVQ4: case.kvq4(), **available(peers, missing)}
                timings = time_calls(calls, sets=case.sets, rows=tokens)
                shape = f"heads of {head_size}, {rows} rows"
                yield Measurement(SUITE, shape, tokens, case.bytes_moved, timings, name)


def rows_and_window_share(measurement: Measurement) -> tuple[int, float]:
    """The query rows, and what the window adds to an FP8 cache's bytes."""
    rows = int(measurement.shape.split()[-2])
    return rows, DEFAULT_TOKENS * len(BATCHES[measurement.case]) / measurement.rows


def available(peers: Mapping[str, Callable[[], Call]], missing: dict[str, str]) -> dict[str, Call]:
    calls = {}
    for peer, prepare in peers.items():
        try:
            if peer not in missing:
                (call := prepare())(0)
                calls[peer] = call
        except Exception as error:  # A peer's import or compilation can fail in any way.
            missing[peer] = f"{type(error).__name__}: {error}"
    return calls
