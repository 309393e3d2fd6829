"""All of a layer's cache launches in a decode step, with the caches cold as they are in a model.

kvq shapes, writes, fills the window and attends. vLLM writes and attends. Its rounding of Q is left
out, since torch.compile fuses that into the kernel before it.
"""

from collections.abc import Iterator
from functools import partial

import torch

from kvq_plugin.bench.attention import PAGE_SIZE, ROWS, AttentionCase, available
from kvq_plugin.bench.peers import Peers
from kvq_plugin.bench.results import KVQ, VLLM, Measurement
from kvq_plugin.bench.shape import random_shaping, rest_of_a_layer
from kvq_plugin.bench.timing import Call, time_calls
from kvq_plugin.ops.attention.efficient import efficient_attention
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS, RecentWindow, WindowShape
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.shaping.tables import ShapingTables

SUITE = "launches"
HEAD_SIZE = 128
LONGEST = 32768  # A graph is captured for the model's whole context.
MODELS = {"Llama-8B": (8, 4), "a rank of Llama-70B, 3 drafts": (1, 32)}  # KV heads, query rows
BATCHES = ((1, 128), (1, 2048), (1, 16384), (32, 2048), (256, 128))  # requests, context


def measure(peers: Peers) -> Iterator[Measurement]:
    between = rest_of_a_layer()
    for model, (heads, rows) in MODELS.items():
        for requests, context in BATCHES:
            step = _Step(AttentionCase([context] * requests, HEAD_SIZE, heads, LONGEST), rows)
            stock = available({VLLM: partial(step.stock, peers)}, peers.missing)
            calls = {KVQ: step.kvq(), **stock}
            timings = time_calls(calls, sets=1, rows=1, between=between)
            name = f"{requests} x {context:,}"
            yield Measurement(
                SUITE, model, requests * context, step.case.bytes_moved, timings, name
            )


class _Step:
    def __init__(self, case: AttentionCase, rows: int) -> None:
        case.ask(*ROWS[rows])
        self.context = int(case.lengths[0])
        self.case, self.heads = case, case.caches[0].shape[2]
        self.key, self.value = case.query.new_empty(
            2, len(case.query), self.heads, HEAD_SIZE
        ).normal_()
        new = torch.arange(self.context - case.tokens, self.context, device="cuda")
        self.slots = (case.tables[0][:, new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE).flatten()

    def kvq(self) -> Call:
        case, requests = self.case, len(self.case.lengths)
        shape = WindowShape(case.cache.format, self.heads, HEAD_SIZE)
        layer = LayerAttention(
            name=SUITE,
            format=shape.format,
            workspace=torch.empty(0),
            workspace_tokens=0,
            on_fallback=print,
            stats=WriteStats(self.heads, "cuda"),
            tables=ShapingTables.of(random_shaping(self.heads, HEAD_SIZE), "cuda"),
            has_feedback=case.lengths.new_ones(self.heads),
            window=RecentWindow.random(1, case.lengths, DEFAULT_TOKENS, shape)[0],
            leases=case.lengths.new_tensor([(row, 1) for row in range(requests)]),
        )
        batch = Batch(
            block_table=case.tables[0],
            seq_lens=case.lengths,
            query_starts=case.starts,
            slots=self.slots,
            query_tokens=case.tokens,
            decodes=range(requests),
            decode_tokens=case.tokens,
        )
        rows = (case.query, self.key, self.value, torch.empty_like(case.query))
        softmax = Softmax(HEAD_SIZE**-0.5, None, None, None)
        kernels = EngineKernels(efficient_attention)
        return lambda _: layer.forward(*rows, case.cache, softmax, batch, kernels)

    def stock(self, peers: Peers) -> Call:
        case, write, attend = self.case, peers.writers[VLLM], self.case.fa4()

        def call(_: int) -> None:
            write(self.key, self.value, *case.caches, self.slots, case.scale, case.scale)
            attend(0)

        return call
