from importlib.util import find_spec

import pytest
import torch

import kvq_plugin as kvq
from support.tensors import (
    E4M3,
    assert_same_bytes,
    clone_to,
    guarded,
    memory_of,
    oracle_codes,
    spiky,
)

HEADS, PAGES = 2, 40
LENGTHS = [5, 16, 1, 11]


def paged_case(page_size=4, head_size=16, layout="NHD", values=spiky):
    """The append's arguments for whole sequences in shuffled pages, and each token's place."""
    counts = torch.tensor([-(-length // page_size) for length in LENGTHS])
    starts = torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)])
    pages = torch.randperm(PAGES)[: starts[-1]]
    tokens = [(sequence, at) for sequence, length in enumerate(LENGTHS) for at in range(length)]
    places = [
        (pages[starts[sequence] + at // page_size], at % page_size) for sequence, at in tokens
    ]
    page = (page_size, HEADS) if layout == "NHD" else (HEADS, page_size)
    key, value = values((2, len(tokens), HEADS, head_size), torch.bfloat16)
    case = {
        "append_key": key,
        "append_value": value,
        "batch_indices": torch.tensor([sequence for sequence, _ in tokens]).int(),
        "positions": torch.tensor([at for _, at in tokens]).int(),
        "paged_kv_cache": guarded((PAGES, 2, *page, head_size), E4M3),
        "kv_indices": pages.int(),
        "kv_indptr": starts.int(),
        "kv_last_page_len": ((torch.tensor(LENGTHS) - 1) % page_size + 1).int(),
        "k_scale": torch.tensor([0.03]),
        "v_scale": torch.tensor([0.011]),
    }
    return case, places


def appended(case, device, **options):
    copy = {name: clone_to(tensor, device) for name, tensor in case.items()}
    kvq.append_paged_kv_cache(**copy, **options)
    return copy


def expected_memory(case, places, layout="NHD"):
    cache = clone_to(case["paged_kv_cache"], "cpu").view(torch.uint8)
    by_token = cache if layout == "NHD" else cache.transpose(2, 3)
    for token, place in enumerate(places):
        for side, name in enumerate(("key", "value") if place else ()):
            codes = oracle_codes(case[f"append_{name}"][token], case[f"{name[0]}_scale"], E4M3)
            by_token[place[0], side, place[1]] = codes
    return memory_of(cache)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(("page_size", "head_size"), [(16, 128), (1, 64), (7, 80), (4, 46)])
def test_tokens_land_where_the_page_table_says(device, layout, page_size, head_size):
    case, places = paged_case(page_size, head_size, layout)
    case["batch_indices"][3] = case["positions"][7] = -1
    places[3] = places[7] = None
    cache = appended(case, device, kv_layout=layout)["paged_kv_cache"]
    assert torch.equal(memory_of(cache).cpu(), expected_memory(case, places, layout))


def test_takes_a_pair_of_caches_and_int64_indices(device):
    case, _ = paged_case(page_size=1)
    expected = appended(case, device)["paged_kv_cache"]
    case = {name: clone_to(tensor, device) for name, tensor in case.items()}
    cache = case["paged_kv_cache"]
    case |= {
        "paged_kv_cache": tuple(cache[:, :, 0].unbind(1)),
        "positions": case["positions"].long(),
    }
    kvq.append_paged_kv_cache(**case)
    assert_same_bytes(cache, expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("head_size", [16, 7])
@pytest.mark.parametrize(
    ("name", "value"),
    [("positions", 8), ("positions", 2**31 - 1), ("batch_indices", 4), ("batch_indices", 99)],
)
def test_a_token_that_the_table_does_not_reach_is_never_written(device, head_size, name, value):
    case, places = paged_case(head_size=head_size)
    case[name][0], places[0] = value, None
    if device == "cpu":
        with pytest.raises(IndexError, match="no page for token 0"):
            appended(case, device)
    else:
        cache = appended(case, device)["paged_kv_cache"]
        assert torch.equal(memory_of(cache).cpu(), expected_memory(case, places))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("positions", lambda t: t[:3], "positions must be as long as batch_indices"),
        ("kv_indices", lambda t: t.float(), "kv_indices must be a contiguous vector of int32"),
        ("kv_indptr", lambda t: t[:0], "kv_indptr must not be empty"),
        ("paged_kv_cache", lambda t: t[:, :1], r"must be \[pages, 2, ...\]"),
    ],
)
def test_bad_arguments_are_named(device, name, change, message):
    case, _ = paged_case()
    with pytest.raises(ValueError, match=message):
        appended({**case, name: change(case[name])}, device)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_real_flashinfer_appends_the_same_and_decodes_our_cache(layout):
    import flashinfer

    case, _ = paged_case(16, 64, layout, lambda shape, dtype: torch.randn(shape).to(dtype))
    ours = appended(case, "cuda", kv_layout=layout)
    theirs = {name: clone_to(tensor, "cuda") for name, tensor in case.items()}
    scales = {name: theirs.pop(name) for name in ("k_scale", "v_scale")}
    rows = []
    for name, scale in zip(("append_key", "append_value"), scales.values(), strict=True):
        theirs[name], _ = kvq.quantize(theirs[name], scale)
        rows.append(kvq.dequantize(theirs[name], scale, torch.float32).split(LENGTHS))
    flashinfer.append_paged_kv_cache(**theirs, kv_layout=layout)
    assert_same_bytes(ours["paged_kv_cache"], theirs["paged_kv_cache"])

    query = torch.randn(len(LENGTHS), 2 * HEADS, 64, device="cuda").bfloat16()
    workspace = torch.zeros(2**27, dtype=torch.uint8, device="cuda")
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, layout, use_tensor_cores=True, backend="fa2"
    )
    table = (ours[name] for name in ("kv_indptr", "kv_indices", "kv_last_page_len"))
    decode.plan(*table, 2 * HEADS, HEADS, 64, 16, q_data_type=query.dtype, kv_data_type=E4M3)
    output = decode.run(
        query, ours["paged_kv_cache"], **{name: one.item() for name, one in scales.items()}
    )
    for actual, q, *cached in zip(output, query, *rows, strict=True):
        k, v = (one.transpose(0, 1).repeat_interleave(2, dim=0) for one in cached)
        expected = torch.nn.functional.scaled_dot_product_attention(q.float()[:, None], k, v)
        torch.testing.assert_close(actual.float(), expected[:, 0], atol=0.02, rtol=0.02)
