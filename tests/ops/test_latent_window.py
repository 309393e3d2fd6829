"""An MLA layer's recent window, against attention in which exactly its tokens are unrounded."""

import pytest
import torch

from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from support.attention import exact_attention
from support.tensors import E4M3, E5M2

PAGE, PAGES = 16, 12


class Layer:
    """Of three requests, of which the last has no window."""

    def __init__(self, device, latent, rope, *, heads=16, window=32, fp8=E4M3):
        self.heads, self.latent, self.width = heads, latent, latent + rope
        self.codes = torch.full((3 * PAGES, PAGE, self.width), 0x7F, dtype=torch.uint8)
        self.codes, self.scale = self.codes.to(device).view(fp8), torch.tensor([0.25]).to(device)
        self.cache = PagedCache.of_latent(self.codes, latent, self.scale)
        self.table = torch.randperm(3 * PAGES).view(3, PAGES).int().to(device)
        shape = WindowShape(self.cache.format, 1, self.width, is_latent=True)
        recent = RecentWindow.stack(1, 2, window, shape, device)[0]
        assert recent.ring.fill_(0xFF).nbytes == 2 * window * shape.bytes_per_token
        leases = self.table.new_tensor([[1, 1], [0, 2], [-1, 0]])
        self.attention = LayerAttention(
            name="", format=shape.format, workspace=torch.empty(0), workspace_tokens=0,
            on_fallback=print, window=recent, leases=leases,
        )  # fmt: skip
        self.rows = [torch.empty(0, 1, self.width, dtype=torch.float16, device=device)] * 3

    def step(self, counts, *, decodes):
        """The query and its output, for each request."""
        new = [self.rows[0].new_empty(count, 1, self.width).normal_() for count in counts]
        self.rows = [torch.cat(pair) for pair in zip(self.rows, new, strict=True)]
        slots = torch.cat([self.slots(index)[-count:] for index, count in enumerate(counts)])
        rows = torch.cat(new)
        batch = Batch(
            block_table=self.table,
            seq_lens=self.table.new_tensor([len(one) for one in self.rows]),
            query_starts=self.table.new_tensor([0, *counts]).cumsum(0).int(),
            slots=slots,
            query_tokens=max(counts),
            decodes=range(3 * decodes),
            decode_tokens=max(counts),
        )
        query = rows.new_empty(len(rows), self.heads, self.width).normal_()
        output = query.new_empty(len(rows), self.heads, self.latent)
        self.attention.forward(
            query, rows, rows[..., : self.latent], output, self.cache,
            Softmax(0.1, None, None, None), batch, EngineKernels(),
        )  # fmt: skip
        return zip(query.split(counts), output.split(counts), strict=True)

    def slots(self, index):
        positions = torch.arange(len(self.rows[index]), device=self.table.device)
        return self.table[index, positions // PAGE].long() * PAGE + positions % PAGE

    def errors(self, counts, unrounded):
        errors = []
        for index, (query, output) in enumerate(self.step(counts, decodes=True)):
            rows = self.cache.read(0, self.slots(index))
            first = max(len(rows) - unrounded[index], 0)
            rows[first:] = self.rows[index][first:]
            exact = exact_attention(query, rows, rows[..., : self.latent], 0.1)
            errors.append(float((output - exact).norm() / exact.norm()))
        return errors


@pytest.mark.sanitizer
@pytest.mark.parametrize(("heads", "tokens", "window"), [(5, 1, 32), (16, 2, 7), (40, 3, 75)])
@pytest.mark.parametrize(
    ("latent", "rope", "fp8"), [(512, 64, E4M3), (256, 32, E5M2), (256, 24, E4M3)], ids=str
)
def test_the_last_rows_are_read_unrounded(device, latent, rope, fp8, heads, tokens, window):
    layer = Layer(device, latent, rope, heads=heads, window=window, fp8=fp8)
    layer.step([150, 20, 40], decodes=False)
    for _ in range(2):
        assert max(layer.errors([tokens] * 3, [window, window, 0])) < 0.002


def test_a_new_tenant_reads_none_of_the_last_ones_rows(device):
    layer = Layer(device, 512, 64)
    layer.step([40, 40, 40], decodes=False)
    layer.attention.leases[:2] = layer.table.new_tensor([[0, 3], [1, 4]])
    assert max(layer.errors([1] * 3, [1, 1, 0])) < 0.002
    assert min(layer.errors([1] * 3, [32] * 3)) > 0.005  # The check can fail.
