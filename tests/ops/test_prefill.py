import pytest
import torch

from kvq_plugin.ops.attention.efficient import efficient_attention
from kvq_plugin.ops.attention.prefill_plan import Chunk, plan_calls
from kvq_plugin.ops.attention.softmax import Softmax
from support.attention import LAYOUTS, plant_offset_channels, random_batch
from support.serving import Layer
from support.tensors import E4M3, GPU_FORMATS, KVQ4, assert_same_bytes, spiky

CPU = torch.device("cpu")


def within(sliding_window):
    return Softmax(1.0, sliding_window, None, None)


@pytest.mark.parametrize("capacity", [45, 100, 1000])
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 12}, {"cap": 3.0, "sinks": True}], ids=str
)
def test_new_tokens_are_exact_and_cached_ones_dequantised_in_any_workspace(
    device, capacity, options
):
    if "sinks" in options:
        options = options | {"sinks": torch.randn(6, device=device) + 3}
    layer = Layer(device, capacity=capacity, **options)
    for place, (name, cached) in enumerate({"a": 0, "b": 7, "c": 230, "d": 0, "e": 50}.items()):
        layer.start(name, place, cached)
    layer.step(a=9, b=11, c=20, d=30, e=1)
    layer.step(a=30, b=1, c=10, d=9, e=2)


@pytest.mark.parametrize("capacity", [45, 1000])
@pytest.mark.parametrize("fp8", [E4M3, KVQ4])
def test_a_query_sees_only_its_local_chunk(device, capacity, fp8):
    layer = Layer(device, capacity=capacity, local_chunk=64, size=64, fp8=fp8)
    for place, (name, cached) in enumerate({"a": 0, "b": 62, "c": 250, "d": 128}.items()):
        layer.start(name, place, cached)
    layer.step(a=140, b=4, c=30, d=9)
    layer.step(a=1, b=62, c=1, d=8)


@pytest.mark.parametrize("capacity", [45, 1000])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 12}, {"key_offset": 40}], ids=str)
def test_an_images_tokens_see_each_other_even_when_a_step_ends_among_them(
    device, capacity, options
):
    layer = Layer(device, capacity=capacity, **options)
    layer.start("a", 0, 0, images=[range(2, 9), range(9, 20), range(28, 34)])
    layer.start("b", 1, 100, images=[range(40, 60), range(95, 104)])
    layer.start("c", 2, 7)
    layer.step(a=30, b=3, c=1)
    layer.step(a=4, b=1, c=20)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"sliding_window": 12}, {"sinks": True}], ids=str)
def test_pytorchs_kernel_takes_heads_of_512(options):
    if "sinks" in options:
        options = {"sinks": torch.randn(6, device="cuda") + 3}
    layer = Layer("cuda", capacity=100, size=512, kernel=efficient_attention, scale=0.04, **options)
    for place, (name, cached) in enumerate({"a": 0, "b": 7, "c": 330}.items()):
        layer.start(name, place, cached, images=[range(cached + 2, cached + 7)])
    layer.step(a=9, b=1, c=40)


def test_decodes_may_follow_the_prefills_and_a_chunk_may_exceed_the_workspace(device):
    layer = Layer(device, capacity=20, decodes_last=True)
    for place, (name, cached) in enumerate({"a": 0, "b": 47, "c": 230, "d": 3}.items()):
        layer.start(name, place, cached)
    layer.step(a=30, b=25, c=2, d=1)
    assert layer.step(a=1, b=9, c=1, d=8) == {"a": 8, "b": 8, "c": 3, "d": 8}


def test_prompts_with_no_cached_prefix_are_one_call_and_no_copy():
    (call,) = plan_calls([Chunk(2, 0, 5, 100), Chunk(3, 0, 105, 50)], 200, within(None), CPU)
    assert (call.pieces, call.queries, call.varlen.key_starts.tolist()) == (
        None,
        slice(5, 155),
        [0, 100, 150],
    )


def test_no_call_exceeds_the_workspace_and_a_sliding_window_gathers_only_itself():
    chunks = [Chunk(0, 10_000, 0, 100), Chunk(1, 50, 100, 100)]
    assert [call.keys for call in plan_calls(chunks, 4000, within(None), CPU)] == [
        4000,
        4000,
        2100,
        150,
    ]
    assert [call.keys for call in plan_calls(chunks, 4000, within(128), CPU)] == [227 + 150]
    with pytest.raises(ValueError, match="a workspace of 200 tokens cannot hold 227"):
        plan_calls(chunks, 200, within(128), CPU)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("fp8", GPU_FORMATS)
@pytest.mark.parametrize(
    ("layout", "heads", "size"), list(zip(LAYOUTS, (8, 1, 3, 40), (128, 8, 80, 512), strict=True))
)
def test_the_gather_equals_its_reference(layout, heads, size, fp8):
    batch = random_batch(
        [109, 15, 42], heads=heads, size=size, layout=layout, fp8=fp8, per_head=True
    )
    plant_offset_channels(batch)
    new = spiky((30, 3, heads, size), torch.bfloat16)
    (call,) = plan_calls(
        [Chunk(0, 100, 1, 9), Chunk(1, 0, 10, 15), Chunk(2, 37, 25, 5)], 999, within(60), CPU
    )
    results = []
    for device in ("cpu", "cuda"):
        on, outputs = batch.to(device), new.new_ones((2, call.keys, heads, size), device=device)
        tables = (call.pieces.to(device), call.varlen.key_starts.to(device))
        inputs = (*new.to(device).unbind(1)[1:], *on.cache.arguments(), on.table, *tables)
        has_feedback = torch.arange(heads, device=device).int() % 2
        torch.ops.kvq.gather_context(*inputs, *outputs, has_feedback=has_feedback)
        results.append(outputs)
    assert_same_bytes(*results)
