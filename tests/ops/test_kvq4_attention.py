import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvq_plugin.ops.attention.prefill_plan import Chunk, plan_calls
from kvq_plugin.ops.attention.softmax import Softmax
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from support.attention import assert_close, random_batch
from support.kvq4 import LAYOUTS, empty_cache
from support.serving import Layer
from support.tensors import KVQ4, assert_same_bytes, spiky

RAGGED = [1, 17, 128, 0, 129, 700, 65, 2]


def check(batch, **options):
    assert_close(batch.attend(**options), batch.exact(**options))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("group", "tokens"), [(4, 1), (3, 4), (8, 9)])
@pytest.mark.parametrize("size", [64, 72, 96, 128, 256])
def test_each_head_size_and_number_of_query_rows(device, size, group, tokens):
    shape = {"size": size, "group": group, "tokens": tokens, "per_head": True}
    batch = random_batch(RAGGED, **shape, fp8=KVQ4, device=device)
    check(batch)
    check(batch, sliding_window=40, softcap=5.0, sinks=torch.randn(2 * group, device=device) * 3)


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 600), min_size=1, max_size=9),
    shape=st.fixed_dictionaries({
        "tokens": st.integers(1, 8),
        "heads": st.integers(1, 5),
        "group": st.integers(1, 9),
        "size": st.integers(8, 32).map(lambda packs: 8 * packs),
        "page_size": st.integers(1, 70),
        "layout": st.sampled_from(LAYOUTS),
        "dtype": st.sampled_from([torch.bfloat16, torch.float16]),
    }),
    sliding_window=st.none() | st.integers(1, 300),
)  # fmt: skip
def test_any_batch(device, lengths, shape, sliding_window):
    torch.manual_seed(0)
    check(random_batch(lengths, **shape, fp8=KVQ4, device=device), sliding_window=sliding_window)


@pytest.mark.parametrize("side", [0, 1])
def test_a_step_of_nan_reaches_its_own_sequence_alone(device, side):
    batch = random_batch([90, 90], fp8=KVQ4, device=device)
    batch.steps[batch.table[0, 2], 5, :, side] = torch.nan
    found = batch.attend()
    assert found[0].isnan().all()
    assert_close(found[1], batch.exact()[1])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[131072, 3, 70000], [1024] * 200], ids=["long", "many"])
def test_large_batches(lengths):
    check(random_batch(lengths, heads=8, fp8=KVQ4, device="cuda"))


@pytest.mark.gpu
def test_a_cache_past_2_to_the_31_bytes():
    batch = random_batch([900, 70], heads=8, fp8=KVQ4, device="cuda")
    exact, shift = batch.exact(), 2**32 // batch.caches[0].stride(0)
    large = empty_cache(shift + len(batch.steps), 16, 8, 128, device="cuda")
    for part, pages in zip(large, (*batch.caches, batch.steps), strict=True):
        part[shift:] = pages
    (*batch.caches, batch.steps), batch.table = large, batch.table + shift
    assert_close(batch.attend(), exact)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("size", "window"), [(64, 1), (72, 8), (128, 32), (256, 75)])
def test_the_last_tokens_are_read_at_8_bits(device, size, window):
    layer = Layer(device, window=window, size=size, fp8=KVQ4)
    layer.start("a", 0)
    layer.start("b", 1)
    assert layer.step(a=150, b=3) == {"a": window, "b": min(3, window)}
    assert layer.step(a=1, b=2) == {"a": window, "b": min(5, window)}
    layer.start("a", 0, cached=151)
    assert layer.step(a=1, b=1) == {"a": 1, "b": min(6, window)}
    layer.requests["b"].written.clear()
    if window > 1:
        with pytest.raises(AssertionError, match="up to"):
            layer.step(b=1)


@pytest.mark.parametrize("sliding_window", [None, 12])
def test_prefill_dequantises_the_prefix(device, sliding_window):
    layer = Layer(device, capacity=100, size=96, fp8=KVQ4, sliding_window=sliding_window)
    for place, (name, cached) in enumerate({"a": 0, "b": 7, "c": 230}.items()):
        layer.start(name, place, cached)
    layer.step(a=9, b=1, c=20)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (3, 80), (8, 128), (20, 256)])
def test_the_windows_write_equals_its_reference(heads, size):
    rows = torch.randn(2, 50, heads, size).bfloat16()
    cache = random_batch([9, 0, 300, 2, 3], heads=heads, size=size, fp8=KVQ4, per_head=True)
    rows[:, 30:40], rows[:, 40] = spiky((2, 10, heads, size), rows.dtype), 0
    numbers = ([0, 1, 1, 45, 47, 50], [9, 0, 300, 2, 3], [[2, 7], [-1, 0], [0, 8], [-1, 0], [1, 9]])
    results = []
    for device in ("cpu", "cuda"):
        starts, lengths, leases = (torch.tensor(one, device=device).int() for one in numbers)
        window = RecentWindow.stack(1, 3, 32, WindowShape(cache.cache.format, heads, size), device)[
            0
        ]
        on, outputs = cache.to(device), (window.ring.zero_(), window.contents, leases * 0)
        torch.ops.kvq.write_recent(
            *rows.to(device), *on.cache.arguments(), *outputs[:2], window.vector_scales.zero_(),
            outputs[2], leases, on.table, lengths, starts, 44, torch.arange(50, device=device), -1,
            None,
        )  # fmt: skip
        results.append((*outputs, window.vector_scales))
    for expected, actual in zip(*results, strict=True):
        assert_same_bytes(actual, expected)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (3, 80), (8, 128), (20, 256)])
def test_the_gather_equals_its_reference(layout, heads, size):
    shape = {"heads": heads, "size": size, "layout": layout, "per_head": True}
    batch = random_batch([100, 0, 37], **shape, fp8=KVQ4)
    new = spiky((30, 3, heads, size), torch.bfloat16)
    chunks = [Chunk(0, 100, 1, 9), Chunk(1, 0, 10, 15), Chunk(2, 37, 25, 5)]
    (call,) = plan_calls(chunks, 999, Softmax(1.0, 60, None, None), torch.device("cpu"))
    results = []
    for device in ("cpu", "cuda"):
        on, outputs = batch.to(device), new.new_ones((2, call.keys, heads, size), device=device)
        torch.ops.kvq.gather_context(
            *new.to(device).unbind(1)[1:], *on.cache.arguments(), on.table,
            call.pieces.to(device), call.varlen.key_starts.to(device), *outputs, None,
        )  # fmt: skip
        results.append(outputs)
    assert_same_bytes(*results)
