"""Checks, after each step of a real vLLM engine, every window entry that attention may read.

Without a shaping and at a scale of 1, an entry must round to the cache's own code for that request
and position. A stale entry does not.
"""

import torch

from kvq_plugin.engines.patch import wrapped
from kvq_plugin.engines.vllm import metadata
from support.attention import window_entries


class Audit:
    is_sabotaged = False  # to show that the check can fail

    def __init__(self, worker, layer):
        self.layer, self.batch, self.counts = layer, None, {"entries": 0, "stale": 0}
        describe = metadata._batch

        def keep(*args):
            self.batch = describe(*args)
            return self.batch

        metadata._batch = keep
        runner = worker.model_runner
        runner.execute_model = wrapped(runner.execute_model, self.execute)

    def execute(self, stock, *args, **options):
        output = stock(*args, **options)
        self.check()
        return output

    def check(self):
        batch, self.batch, cache = self.batch, None, self.layer.kv_cache.view(torch.uint8)
        cache = cache[:, None] if self.layer.get_attn_backend().is_mla() else cache
        attention = self.layer.impl.kvq.attention
        if batch is None:
            return
        if self.is_sabotaged:
            attention.window.ring.copy_(attention.window.ring.roll(1, dims=2))
        rows = attention.leases[: len(batch.seq_lens), 0].long()
        starts, tokens = attention.window.contents[rows, 1:2], attention.window.ring.shape[2]
        positions = batch.seq_lens[:, None] - torch.arange(1, tokens + 1, device=rows.device)
        is_live = (rows >= 0) & (batch.query_starts.diff() > 0)
        sequence, back = ((positions >= starts) & is_live[:, None]).nonzero().T
        position, page_size = positions[sequence, back], cache.shape[2]
        pages = batch.block_table[sequence, position // page_size].long()
        cached = cache[pages, :, position % page_size]
        values = window_entries(attention.window.ring, rows[sequence], position).flatten(2)
        codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        self.counts["entries"] += len(position)
        self.counts["stale"] += int((codes != cached).flatten(1).any(1).sum())

    def take(self):
        counts, self.counts = self.counts, dict.fromkeys(self.counts, 0)
        return counts
