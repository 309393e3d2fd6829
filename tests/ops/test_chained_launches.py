"""A decode step's launches overlap on Hopper and later. That must change no byte."""

import copy

import pytest
import torch

from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.runtime.attention.batch import Batch
from kvq_plugin.runtime.attention.layer import EngineKernels, LayerAttention
from kvq_plugin.shaping.op import shape_and_write
from kvq_plugin.shaping.tables import ShapingTables
from support.attention import random_batch
from support.tensors import E4M3, KVQ4, assert_same_bytes

HEADS, SIZE, STEPS = 4, 128, 12


def one_after_another(layer, query, key, value, output, cache, softmax, batch, kernels):
    query, key = shape_and_write(query, key, value, cache, batch.slots, layer.tables)
    layer.attend(query, key, value, output, cache, softmax, batch, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [E4M3, KVQ4], ids=["fp8", "kvq4"])
@pytest.mark.parametrize("is_shaped", [True, False])
@pytest.mark.parametrize(("requests", "tokens"), [(1, 1), (3, 4), (70, 1)])
def test_a_graph_of_steps(fp8, is_shaped, requests, tokens):
    if fp8 == KVQ4 and not is_shaped:
        pytest.skip("kvq4 is always shaped")
    cached = random_batch([300] * requests, heads=HEADS, fp8=fp8, device="cuda")
    starts = torch.arange(requests + 1, device="cuda").int()
    shape = WindowShape(cached.cache.format, HEADS, SIZE)
    layer = LayerAttention(
        name="",
        format=shape.format,
        workspace=starts,
        workspace_tokens=0,
        on_fallback=print,
        tables=ShapingTables.of(random_shaping(HEADS, SIZE), "cuda") if is_shaped else None,
        window=RecentWindow.stack(1, requests, 32, shape, "cuda")[0],
        leases=torch.stack([starts[:-1], starts[1:]], dim=1),
    )
    steps = []
    for length in range(200, 200 + STEPS * tokens, tokens):
        new = torch.arange(length - tokens, length, device="cuda")
        steps.append(Batch(
            block_table=cached.table,
            seq_lens=torch.full_like(cached.lengths, length),
            query_starts=starts * tokens,
            slots=torch.cat([cached.slots(index, new) for index in range(requests)]),
            query_tokens=tokens,
            decodes=range(requests),
            decode_tokens=tokens,
        ))  # fmt: skip
    rows = torch.randn(STEPS, requests * tokens, 6 * HEADS, SIZE, device="cuda").bfloat16()
    softmax, kernels = Softmax(0.1, None, None, None), EngineKernels(None)

    def outputs_of(forward):
        own, cache, graph = copy.deepcopy(layer), cached.to("cuda").cache, torch.cuda.CUDAGraph()
        outputs = torch.full_like(rows[:, :, : 4 * HEADS], torch.nan)
        with torch.cuda.graph(graph):
            for step, given, output in zip(steps, rows, outputs, strict=True):
                new = given.split([4 * HEADS, HEADS, HEADS], dim=1)
                forward(own, *new, output, cache, softmax, step, kernels)
        graph.replay()
        return outputs

    expected = outputs_of(one_after_another)
    assert expected.isfinite().all()
    assert_same_bytes(outputs_of(LayerAttention.forward), expected)
