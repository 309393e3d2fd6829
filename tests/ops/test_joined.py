"""An engine's FP8 kernel on the older tokens, joined with the recent window."""

from unittest import mock

import pytest
import torch

from kvq_plugin.ops.attention.prefill_plan import Chunk, LongPrefix
from support.serving import Layer, plain_kernel, plain_paged_kernel

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("rows", [6, 2])
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 12}, {"cap": 3.0, "sinks": True}], ids=str
)
def test_the_two_parts_give_what_kvqs_kernel_alone_would(device, rows, options):
    if "sinks" in options:
        options = options | {"sinks": torch.randn(6, device=device) + 3}
    layer = Layer(device, rows=rows, paged_kernel=plain_paged_kernel, **options)
    for place, (name, cached) in enumerate({"a": 0, "b": 6, "c": 230, "d": 0, "e": 50}.items()):
        layer.start(name, place, cached)
    layer.step(a=1, b=4, c=1, d=30, e=8)
    for _ in range(3):
        layer.step(a=3, b=1, c=8, d=1, e=2)
        layer.rewind("c", 5)


def test_the_engines_kernel_is_given_no_empty_sequence(device):
    """FlashMLA would read the entry before the block table."""
    layer = Layer(device, paged_kernel=(paged := mock.Mock(wraps=plain_paged_kernel)))
    window = layer.attention.window.tokens
    for place, (name, cached) in enumerate({"a": 0, "b": window - 1, "c": window + 4}.items()):
        layer.start(name, place, cached)
    layer.step(a=1, b=1, c=1)
    assert paged.call_args.args[3].seq_lens.tolist() == [1, 1, 5]


@pytest.mark.parametrize(
    ("chunks", "pays"),
    [
        ([(32768, 256)] * 4, False),
        ([(32768, 256)] * 8, True),
        ([(131072, 20)] * 3, True),
        ([(16384, 2048)], True),
        ([(32768, 256), (0, 4096)], True),
        ([(16000, 8192)], False),
    ],
    ids=str,
)
def test_a_small_step_dequantises_even_a_long_prefix(chunks, pays):
    assert LongPrefix().pays_for([Chunk(0, cached, 0, new) for cached, new in chunks]) == pays


@pytest.mark.parametrize("capacity", [20, 1000])
@pytest.mark.parametrize("options", [{}, {"cap": 3.0, "sinks": True}], ids=str)
def test_prefill_leaves_most_of_a_long_prefix_in_the_cache(device, capacity, options):
    if "sinks" in options:
        options = options | {"sinks": torch.randn(6, device=device) + 3}
    layer = Layer(
        device,
        capacity=capacity,
        paged_kernel=plain_paged_kernel,
        long_prefix=LongPrefix(50, 12, pairs=1),
        **options,
    )
    layer.kernels = layer.kernels._replace(prefill=(prefill := mock.Mock(wraps=plain_kernel)))
    for place, (name, cached) in enumerate({"a": 230, "b": 50, "c": 49, "d": 99, "e": 9}.items()):
        layer.start(name, place, cached, images=[range(cached + 4, cached + 8)])
    layer.step(a=10, b=15, c=20, d=30, e=1)
    assert max(len(call.args[1]) for call in prefill.call_args_list) <= 49 + 20
