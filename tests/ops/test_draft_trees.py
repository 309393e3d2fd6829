"""Verifying drafts that form a tree, and keeping the path that is accepted."""

import random

import pytest
import torch

from kvq_plugin.formats.fp8 import E4M3 as FP8
from kvq_plugin.formats.kvq4 import KVQ4 as FOUR_BITS
from kvq_plugin.ops.attention.decode import Sequences, decode
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.runtime.attention.memory import AttentionMemory
from kvq_plugin.runtime.facts import BackendFacts, LayerFacts, WorkerFacts
from kvq_plugin.runtime.sharding import HeadShard
from support.attention import assert_close, exact_attention, random_batch
from support.tensors import E4M3, KVQ4


def random_paths(nodes, generator):
    """Each node's, from the root."""
    paths = [[0]]
    for node in range(1, nodes):
        paths.append([*generator.choice(paths), node])
    return paths


def verify(batch, trees, softmax):
    bits = [sum(1 << node for node in path) for tree in trees for path in tree]
    ancestors = torch.tensor(bits, device=batch.query.device).int()
    query, output = batch.query.flatten(0, 1), torch.empty_like(batch.query)
    sequences = Sequences(batch.table, batch.lengths, None, len(trees[0]), ancestors)
    decode(query, output.flatten(0, 1), batch.cache, sequences, softmax)
    return output


@pytest.mark.sanitizer
@pytest.mark.parametrize("fp8", [E4M3, KVQ4])
@pytest.mark.parametrize(("nodes", "sliding_window"), [(5, None), (16, 40), (32, None)])
def test_each_draft_attends_as_if_its_path_were_the_only_one(device, fp8, nodes, sliding_window):
    lengths, generator = [nodes, 70, 300], random.Random(0)
    batch = random_batch(lengths, tokens=nodes, group=3, size=64, fp8=fp8, device=device)
    trees = [random_paths(nodes, generator) for _ in lengths]
    found = verify(batch, trees, Softmax(0.1, sliding_window, None, None))
    for index, tree in enumerate(trees):
        context, stored = lengths[index] - nodes, batch.stored(index)
        for node, path in enumerate(tree):
            seen = [*range(context), *(context + one for one in path)]
            query = batch.query[index, node, None]
            exact = exact_attention(query, *(x[seen] for x in stored), 0.1, sliding_window)
            assert_close(found[index, node, None], exact)


@pytest.mark.parametrize(("nodes", "options"), [(33, {}), (4, {"local_chunk": 64})])
def test_a_tree_that_the_kernel_cannot_mask_is_refused(device, nodes, options):
    batch = random_batch([40], tokens=nodes, device=device)
    with pytest.raises((ValueError, RuntimeError), match="a tree must have at most 32 tokens"):
        verify(batch, [[[0]] * nodes], Softmax(0.1, None, None, None, **options))


@pytest.mark.parametrize("format", [FP8, FOUR_BITS], ids=lambda one: one.name)
@pytest.mark.parametrize("window", [4, 32])
def test_the_accepted_path_moves_to_its_positions_in_every_layers_window(device, format, window):
    worker = WorkerFacts(
        config={}, max_model_len=99, has_quantized_cache=True, recent_tokens=window, max_requests=3
    )
    backend, heads = BackendFacts(names=("any",), scaling_backends=()), HeadShard(0, 2, 2)
    layers = [
        LayerFacts(
            name=str(at), index=at, heads=heads, head_size=size, backend=backend, format=format
        )
        for at, size in enumerate((64, 128, 64))
    ]
    memory = AttentionMemory(worker, layers, torch.device(device), print)
    memory.allocate_windows(2**30, torch.no_grad)
    memory.leases.assign(["a", None, "b"])
    windows = [layer.window for layer in memory.by_name.values()]
    parts = [
        x.random_(99) for one in windows for x in (one.ring, one.vector_scales) if x is not None
    ]
    before = [x.clone() for x in parts]
    contexts, paths, drafted = [30, 9, 61], [[0, 1, 3, 6, 7], [0, 7, 7, 7, 7], [0, 2, 4, 5, 6]], 8
    memory.keep_drafts(*(torch.tensor(x, device=device) for x in (contexts, paths)), drafted)
    for now, expected in zip(parts, before, strict=True):
        old = expected.clone()
        for row, sequence in enumerate((0, 2)):
            context = contexts[sequence]
            for depth, node in list(enumerate(paths[sequence]))[max(drafted - window, 0) :]:
                expected[row, :, (context + depth) % window] = old[
                    row, :, (context + node) % window
                ]
        assert torch.equal(now, expected)
