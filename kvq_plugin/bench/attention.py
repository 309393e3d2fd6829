"""Decode attention with the recent window on, beside FlashAttention-3 and FlashInfer's XQA."""

import math
from collections.abc import Iterator, Sequence

import torch

from kvq_plugin.bench.results import FA3, KVQ, KVQ4, XQA, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.formats import kvq4
from kvq_plugin.formats.fp8 import DEFAULT_FORMAT
from kvq_plugin.ops.attention.decode import Sequences, decode
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS, RecentWindow, WindowShape
from kvq_plugin.ops.cache.view import PagedCache

SUITE = "attention"
CHANNELS, GROUP, PAGE_SIZE = 1024, 4, 64  # K's channels a token; query heads a KV head
LONG_BATCH = "32 x 16,384"
BATCHES = {
    "1 x 1,024": [1024],
    "1 x 32,768": [32768],
    "8 x 8,192": [8192] * 8,
    "32 x 1,024": [1024] * 32,
    LONG_BATCH: [16384] * 32,
    "256 x 1,024": [1024] * 256,
    "32 of 200 to 60,000": [round(200 * 300 ** (index * 13 % 32 / 31)) for index in range(32)],
}
HEAD_SIZES = (128, 256)


class AttentionCase:
    """vLLM's packed cache, with its pages at random places, in enough sets to rotate past L2."""

    def __init__(self, lengths: Sequence[int], head_size: int) -> None:
        batch, heads = len(lengths), CHANNELS // head_size
        self.longest = max(lengths)
        self.bytes_moved = 2 * heads * sum(lengths) * DEFAULT_FORMAT.bytes_per_head(head_size)
        self.sets = input_sets(self.bytes_moved // 2)  # kvq4's
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        self.starts = torch.arange(batch + 1, device="cuda").int()
        self.query = torch.randn(batch, heads * GROUP, head_size, device="cuda").bfloat16()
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

    def kvq(self) -> Call:
        return self._ours(
            PagedCache(DEFAULT_FORMAT, self.caches[0], self.caches[1], self.scale, self.scale)
        )

    def kvq4(self) -> Call:
        (pages, heads, page_size, _), head_size = self.pages.shape, self.query.shape[-1]
        shape = (pages, heads, 2 * page_size * kvq4.KVQ4.bytes_per_head(head_size))
        memory = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        key, value, pairs = kvq4.split_pages(memory, head_size)
        pairs.uniform_(0.2, 0.25)
        return self._ours(PagedCache(kvq4.KVQ4, key, value, self.scale, self.scale, pairs))

    def _ours(self, cache: PagedCache) -> Call:
        batch, (heads, head_size) = len(self.lengths), self.caches[0].shape[2:]
        shape = WindowShape(cache.format, heads, head_size)
        stack = RecentWindow.stack(self.sets, batch, DEFAULT_TOKENS, shape, "cuda")
        stack.ring.random_(0x30, 0x40)  # As either byte of fp16, these give values near 1.
        if stack.vector_scales is not None:
            stack.vector_scales.fill_(0.01)
        spans = torch.stack([self.starts[:-1], self.lengths - DEFAULT_TOKENS], dim=1)
        output, softmax = torch.empty_like(self.query), Softmax(head_size**-0.5, None, None, None)
        steps = [Sequences(table, self.lengths, self.starts, 1) for table in self.tables]
        return lambda at: decode(self.query, output, cache, steps[at], softmax, stack[at], spans)

    def fa3(self) -> Call:
        """As vLLM calls it in a CUDA graph. Rounding Q and planning the launch are not timed."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        batch, (page_size, heads, head_size) = len(self.lengths), self.caches[0].shape[1:]
        query, scales = self.query.to(self.pages.dtype), self.scale.expand(batch, heads)
        shared = {
            "max_seqlen_q": 1,
            "max_seqlen_k": self.longest,
            "cu_seqlens_q": self.starts,
            "causal": True,
            "num_splits": 32,
        }
        schedule = get_scheduler_metadata(
            batch_size=batch, num_heads_q=query.shape[1], num_heads_kv=heads, headdim=head_size,
            cache_seqlens=self.lengths, qkv_dtype=query.dtype, page_size=page_size, **shared,
        )  # fmt: skip
        return lambda index: flash_attn_varlen_func(
            query, *self.caches, seqused_k=self.lengths, block_table=self.tables[index],
            q_descale=scales, k_descale=scales, v_descale=scales, scheduler_metadata=schedule,
            fa_version=3, **shared,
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
            case = AttentionCase(lengths, head_size)
            calls = {KVQ: case.kvq(), KVQ4: case.kvq4()}
            for peer, prepare in ((FA3, case.fa3), (XQA, case.xqa)):
                try:
                    if peer not in missing:
                        (call := prepare())(0)
                        calls[peer] = call
                except Exception as error:  # A peer's import or compilation can fail in any way.
                    missing[peer] = f"{type(error).__name__}: {error}"
            timings = time_calls(calls, sets=case.sets, rows=sum(lengths))
            yield Measurement(
                SUITE, f"heads of {head_size}", sum(lengths), case.bytes_moved, timings, name
            )
