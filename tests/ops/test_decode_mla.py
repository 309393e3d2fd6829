import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from support.attention import assert_close, exact_attention, random_batch
from support.tensors import E5M2, GPU_FORMATS

RAGGED = [1, 17, 64, 0, 65, 700, 129, 2]


def latent_batch(lengths, latent=512, rope=64, *, heads=16, **shape):
    """Its K is the rows, and unused ones hold NaN."""
    shape = {"layout": "nhd", "v_size": 8} | shape
    return random_batch(lengths, heads=1, group=heads, size=latent + rope, **shape)


def arguments_of(batch):
    tensors = (batch.query, batch.caches[0][:, :, 0], batch.table, batch.lengths, batch.scales[0])
    return dict(zip(("query", "cache", "block_table", "seq_lens", "scale"), tensors, strict=True))


def exact(batch, latent=512):
    rows = [batch.stored(index)[0] for index in range(len(batch.query))]
    pairs = zip(batch.query, rows, strict=True)
    return torch.stack([exact_attention(q, k, k[..., :latent], 0.05) for q, k in pairs])


def check(batch, latent=512):
    found = kvq.decode_mla(**arguments_of(batch), softmax_scale=0.05, latent_size=latent)
    assert found.dtype == batch.query.dtype
    assert_close(found, exact(batch, latent))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("heads", "tokens"), [(5, 1), (16, 2), (40, 1)])
@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (512, 0), (256, 32), (256, 24)])
def test_each_width_and_number_of_rows(device, latent, rope, heads, tokens):
    check(latent_batch(RAGGED, latent, rope, heads=heads, tokens=tokens, device=device), latent)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=9),
    latent=st.sampled_from([256, 512]),
    shape=st.fixed_dictionaries({
        "rope": st.integers(0, 8).map(lambda packs: 8 * packs),
        "heads": st.integers(1, 40),
        "tokens": st.integers(1, 4),
        "page_size": st.integers(1, 70),
        "layout": st.sampled_from(["nhd", "vllm"]),
        "fp8": st.sampled_from(GPU_FORMATS),
        "dtype": st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    }),
)  # fmt: skip
def test_any_batch(device, lengths, latent, shape):
    torch.manual_seed(0)
    check(latent_batch(lengths, latent, **shape, device=device), latent)


def test_one_token_and_a_flat_cache_of_bytes(device):
    batch = latent_batch([40, 9], page_size=1, fp8=E5M2, device=device)
    given = arguments_of(batch)
    given |= {"query": batch.query[:, 0], "cache": given["cache"][:, 0].view(torch.uint8)}
    assert_close(kvq.decode_mla(**given, softmax_scale=0.05, fp8_dtype=E5M2), exact(batch)[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "heads"), [([131072, 3, 70000], 16), ([300, 0] * 150, 128)])
def test_large_batches(lengths, heads):
    check(latent_batch(lengths, heads=heads, page_size=64, device="cuda"))


@pytest.mark.gpu
def test_a_graph_follows_new_lengths():
    batch, graph = latent_batch([5000, 800], device="cuda"), torch.cuda.CUDAGraph()
    batch.lengths.fill_(1)
    with torch.cuda.graph(graph):
        found = kvq.decode_mla(**arguments_of(batch), softmax_scale=0.05)
    for lengths in ([5000, 800], [0, 70]):
        batch.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_close(found, exact(batch))


def test_it_compiles_as_one_graph(device):
    given = arguments_of(latent_batch([20, 30], device=device)) | {"softmax_scale": 0.05}
    compiled = torch.compile(kvq.decode_mla, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**given), kvq.decode_mla(**given))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("latent_size", lambda _: 128, "latent_size must be 256 or 512, not 128"),
        ("latent_size", lambda _: 256, "a row of 576 must be a latent of 256 and a rotary part"),
        ("query", lambda x: x[..., :512], r"cache must be \[slots, 512\] .* as wide as query"),
        ("query", lambda x: x[0, 0], "query must be"),
        ("cache", lambda x: x[:, :, None], r"cache must be \[slots, 576\]"),
        ("cache", lambda x: x.bfloat16(), "^cache must be FP8"),
        ("cache", lambda x: x.mT.contiguous().mT, "cache must have contiguous rows"),
        ("scale", lambda x: x.double(), "^scale must be float32"),
        ("scale", lambda x: x.repeat(2), "^scale must have 1 element"),
        ("seq_lens", lambda x: x.long(), "seq_lens must be contiguous int32"),
        ("block_table", lambda x: x[0], "block_table must be int32"),
        ("softmax_scale", lambda _: float("inf"), "softmax_scale must be finite"),
    ],
)
def test_a_bad_argument_is_named(device, name, change, cause):
    given = arguments_of(latent_batch([20, 30], device=device)) | {"softmax_scale": 0.05}
    with pytest.raises(ValueError, match=cause):
        kvq.decode_mla(**given | {name: change(given.get(name))})
