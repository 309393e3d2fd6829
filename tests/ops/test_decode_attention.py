import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from support.attention import LAYOUTS, assert_close, random_batch
from support.tensors import E4M3, E5M2, GPU_FORMATS

RAGGED = [1, 17, 64, 0, 65, 700, 129, 2]


def check(batch, **options):
    found = batch.attend(**options)
    assert found.dtype == batch.query.dtype
    assert_close(found, batch.exact(**options))


@pytest.mark.sanitizer
@pytest.mark.parametrize("fp8", GPU_FORMATS)
@pytest.mark.parametrize("size", [32, 64, 72, 80, 96, 128, 192, 256, 320, 512])
def test_each_head_size_and_format(device, size, fp8):
    check(random_batch(RAGGED, size=size, fp8=fp8, per_head=True, device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_each_layout_and_page_size(device, layout, page_size):
    check(random_batch(RAGGED, layout=layout, page_size=page_size, device=device))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("group", "tokens"), [(1, 1), (7, 1), (12, 1), (71, 1), (3, 8), (8, 9)])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_any_group_and_speculative_tokens(device, size, group, tokens):
    batch = random_batch(RAGGED, group=group, tokens=tokens, size=size, device=device)
    check(batch)
    check(batch, sliding_window=40, softcap=5.0, sinks=torch.randn(2 * group, device=device) * 3)


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 600), min_size=1, max_size=9),
    shape=st.fixed_dictionaries({
        "tokens": st.integers(1, 8),
        "heads": st.integers(1, 5),
        "group": st.integers(1, 9),
        "size": st.integers(4, 32).map(lambda packs: 8 * packs),
        "v_size": st.sampled_from([None, 32, 128]),
        "page_size": st.integers(1, 70),
        "layout": st.sampled_from(LAYOUTS),
        "fp8": st.sampled_from(GPU_FORMATS),
        "dtype": st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        "per_head": st.booleans(),
    }),
    options=st.fixed_dictionaries({}, optional={
        "softmax_scale": st.sampled_from([0.01, 0.125, -0.1]),
        "sliding_window": st.integers(1, 300),
        "softcap": st.sampled_from([2.0, 50.0]),
    }),
    has_sinks=st.booleans(),
)  # fmt: skip
def test_any_batch(device, lengths, shape, options, has_sinks):
    torch.manual_seed(0)
    batch = random_batch(lengths, **shape, device=device)
    sinks = torch.randn_like(batch.query[0, 0, :, 0]) * 4 if has_sinks else None
    check(batch, **options, sinks=sinks)


def test_the_documented_forms(device):
    batch = random_batch([40, 9], page_size=1, layout="nhd", fp8=E5M2, device=device)
    flat = [cache[:, 0].view(torch.uint8) for cache in batch.caches]
    arguments = (*flat, batch.table, batch.lengths, *batch.scales)
    found = kvq.decode_attention(batch.query[:, 0], *arguments, fp8_dtype=E5M2)
    assert_close(found, batch.exact()[:, 0])


@pytest.mark.parametrize("view", ["shifted", "spread", "part of qkv"])
def test_a_query_of_any_strides(device, view):
    batch = random_batch([50, 20], size=32, device=device)
    wide = torch.randn(2, 1, 12, 64, device=device).bfloat16()
    views = {"shifted": wide[..., :8, 1:33], "spread": wide[..., :8, ::2]}
    batch.query = views.get(view, wide[..., :8, :32])
    check(batch)


@pytest.mark.parametrize("factor", [1e-20, 1e7, 1e25])
def test_a_bf16_query_beyond_the_range_of_fp16(device, factor):
    batch = random_batch([300, 31], device=device)
    batch.query[:, :, ::2] *= factor
    check(batch, softmax_scale=0.1 / max(factor, 1))
    batch.query[:, :, 1::2] *= factor
    check(batch, softmax_scale=0.1 / factor)


@pytest.mark.parametrize("fp8", GPU_FORMATS)
def test_every_finite_code_is_read_exactly(device, fp8):
    batch = random_batch([1], heads=1, group=1, size=256, fp8=fp8, dtype=torch.float32)
    codes = torch.arange(256, dtype=torch.uint8)
    codes[~codes.view(fp8).float().isfinite()] = 0
    batch.caches[1].view(torch.uint8)[batch.table[0, 0], 0, 0] = codes
    batch.scales[1].fill_(1)
    batch.query.zero_()  # The one key's weight is then a power of two in every kernel.
    assert torch.equal(batch.to(device).attend().cpu().flatten(), codes.view(fp8).float())


@pytest.mark.parametrize("side", [0, 1])
def test_nan_in_a_cached_token_reaches_its_own_sequence_alone(device, side):
    batch = random_batch([90, 90], device=device)
    batch.caches[side].view(torch.uint8)[batch.table[0, 2], 5] = 0x7F
    found = batch.attend()
    assert found[0].isnan().all()
    assert_close(found[1], batch.exact()[1])


def test_pages_that_a_sliding_window_has_left_may_be_freed(device):
    batch = random_batch([500], tokens=3, device=device)
    exact = batch.exact(sliding_window=50)
    batch.table[0, : (500 - 3 - 49) // 16] = -1
    assert_close(batch.attend(sliding_window=50), exact)


def test_a_sink_of_minus_infinity_is_none_and_an_empty_batch_is_served(device):
    batch = random_batch([5, 0], device=device)
    check(batch, sinks=torch.full((8,), -torch.inf, device=device))
    batch.query, batch.table, batch.lengths = batch.query[:0], batch.table[:0], batch.lengths[:0]
    assert batch.attend().shape == (0, 1, 8, 128)


@pytest.mark.parametrize("peak", [0, 16])
def test_131072_tokens_also_with_a_long_tail_under_one_peak(device, peak):
    batch = random_batch([131072], heads=1, group=2, size=64, device=device)
    if peak:
        first_key = batch.stored(0)[0][0, 0]
        batch.query[:] = first_key * peak * 8 / first_key.square().sum()
        batch.caches[1].view(torch.uint8).bitwise_and_(0x7F)  # so that the tail does not cancel
    check(batch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([131072, 3, 70000], {"heads": 8}),
        ([131072], {"heads": 1, "group": 8, "tokens": 8, "size": 256}),
        ([1024] * 200, {"heads": 8}),
        ([40, 0, 200, 1] * 600, {"heads": 1, "size": 256}),
        ([300, 20], {"heads": 700, "group": 1, "size": 32}),
    ],
)
def test_large_batches(lengths, shape):
    check(random_batch(lengths, **shape, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_past_2_to_the_31_bytes(layout):
    small = random_batch([900, 70], heads=8, layout=layout, device="cuda")
    exact, shift = small.exact(), 2**32 // small.caches[0].stride(0)
    large = [
        torch.empty_strided(
            (shift + len(one), *one.shape[1:]), one.stride(), dtype=E4M3, device="cuda"
        )
        for one in small.caches
    ]
    for cache, pages in zip(large, small.caches, strict=True):
        cache[shift:] = pages
    small.caches, small.table = large, small.table + shift
    assert_close(small.attend(), exact)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths_and_repeats_itself_exactly():
    batch, graph = random_batch([5000, 800, 3000], device="cuda"), torch.cuda.CUDAGraph()
    batch.lengths.fill_(1)
    with torch.cuda.graph(graph):
        found = batch.attend()
    for lengths in ([5000, 800, 3000], [0, 800, 1], [4999, 0, 0]):
        batch.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_close(found, batch.exact())
        assert torch.equal(found, batch.attend())


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("table", 10**9, "page 1000000000 is outside the cache"),
        ("table", -5, "page -5 is outside the cache"),
        ("lengths", 10**4, "10000 tokens, but block_table holds"),
        ("lengths", -3, "seq_lens holds -3"),
    ],
)
def test_a_wild_number_raises_on_the_cpu_and_harms_no_other_sequence_on_a_gpu(
    device, field, value, cause
):
    batch = random_batch([100, 100], device=device)
    exact = batch.exact()
    getattr(batch, field)[0] = value
    if device == "cpu":
        with pytest.raises(IndexError, match=cause):
            batch.attend()
    else:
        assert_close(batch.attend()[1], exact[1])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("query", lambda x: x[0, 0], r"query must be \[batch, heads, head_size\] or"),
        ("query", lambda x: x[:, :0], r"query must be \[batch, heads, head_size\] or"),
        ("query", lambda x: x.to(E4M3), "query must be bfloat16, float16 or float32"),
        ("query", lambda x: x[:, :, :7], "a multiple of 2 heads of size 128, not 7"),
        ("query", lambda x: x[..., :64], "heads of size 128, not 8 of size 64"),
        ("query", lambda x: x[:1], "one entry for each of block_table's 2 rows"),
        ("query", lambda x: x.expand(2, 2000, 8, 128), "from 1 to 4096 tokens times heads"),
        ("key_cache", lambda x: x.bfloat16(), "key_cache must be FP8"),
        ("key_cache", lambda x: x[..., :100], "a multiple of 8, up to 512"),
        ("key_cache", lambda x: x[..., ::2], "key_cache must have contiguous channels"),
        ("key_cache", lambda x: x[0, 0], r"key_cache must be \[slots, heads"),
        ("value_cache", lambda x: x.view(E5M2), "must have the FP8 format of key_cache"),
        ("value_cache", lambda x: x[1:], "must have the slots and heads of key_cache"),
        ("block_table", lambda x: x.long(), "block_table must be int32"),
        ("block_table", lambda x: x[0], "block_table must be int32"),
        ("seq_lens", lambda x: x.long(), r"seq_lens must be contiguous int32 \[2\]"),
        ("seq_lens", lambda x: x[:1], r"seq_lens must be contiguous int32 \[2\]"),
        ("seq_lens", lambda x: x.cpu() if x.is_cuda else x.to("meta"), "same device"),
        ("k_scale", lambda x: x.double(), "k_scale must be float32"),
        ("v_scale", lambda x: x.repeat(3), "v_scale must have 1 element or one for each of 2"),
        ("softmax_scale", lambda _: float("nan"), "softmax_scale must be finite"),
        ("sliding_window", lambda _: 0, "sliding_window must be at least 1"),
        ("softcap", lambda _: -1.0, "softcap must be positive"),
        ("sinks", lambda x: x[:2], "sinks must be a contiguous vector of 8 logits"),
        ("sinks", lambda x: x.int(), "sinks must be bfloat16, float16 or float32"),
    ],
)
def test_a_bad_argument_is_named(device, name, change, cause):
    batch = random_batch([20, 30], device=device)
    names = ("query", "key_cache", "value_cache", "block_table", "seq_lens", "k_scale", "v_scale")
    values = (batch.query, *batch.caches, batch.table, batch.lengths, *batch.scales)
    arguments = dict(zip(names, values, strict=True), sinks=torch.zeros(8, device=device))
    with pytest.raises(ValueError, match=cause):
        kvq.decode_attention(**arguments | {name: change(arguments.get(name))})


def test_it_compiles_as_one_graph(device):
    batch = random_batch([20, 30], tokens=2, device=device)
    compiled = torch.compile(kvq.decode_attention, fullgraph=True, backend="aot_eager")
    arguments = (batch.query, *batch.caches, batch.table, batch.lengths, *batch.scales)
    assert torch.equal(compiled(*arguments, softcap=3.0), batch.attend(softcap=3.0))


@pytest.mark.parametrize("sinks", [None, -3.0])
@pytest.mark.parametrize("size", [1e3, 1e8, 1e20])
def test_the_references_weights_sum_to_one_at_huge_logits(size, sinks):
    cache, one = torch.ones(1, 16, 1, 64).to(E4M3), torch.ones(1)
    sequence = (torch.zeros(1, 1).int(), torch.tensor([16]).int())
    output = kvq.decode_attention(
        torch.full((1, 1, 64), size), cache, cache, *sequence, one, one, sinks=sinks and one * sinks
    )
    assert output.unique().tolist() == [1]


def test_the_reference_refuses_a_bad_length_before_it_allocates(monkeypatch):
    arange, batch = torch.arange, random_batch([16])
    batch.lengths[0] = 2**31 - 1

    def short_arange(first, end, **options):
        assert end - first < 100
        return arange(first, end, **options)

    monkeypatch.setattr(torch, "arange", short_arange)
    with pytest.raises(IndexError, match="a sequence has 2147483647 tokens"):
        batch.attend()
