import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.shaping.op import shape_qk, write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.shaping.transform import KEY, PANEL, QUERY
from support.shapings import exact_rows, exact_shaping
from support.tensors import (
    E4M3,
    E5M2,
    FLOATS,
    assert_same_bytes,
    clone_to,
    guarded,
    memory_of,
    oracle_codes,
    paged,
    spiky,
)

ONE = torch.ones(1)


def write(shaping, query, key, value, device, *, slots=None, k_scale=ONE, **options):
    """Shaped Q, the two caches and the counts, on the CPU."""
    slots = torch.arange(len(key)) if slots is None else slots
    caches = [torch.zeros(one.shape, dtype=E4M3, device=device) for one in (key, value)]
    stats = kvq.WriteStats(shaping.heads, device)
    shaped = write_shaped_kv(
        *(one.to(device) for one in (query, key, value)),
        paged(caches, (k_scale.to(device), ONE.to(device) / 2)),
        slots.to(device),
        ShapingTables.of(shaping, device),
        stats=stats,
        **options,
    )
    return shaped.cpu(), *(cache.cpu() for cache in caches), stats.read()


def random_qkv(tokens, heads, head_size, dtype=torch.bfloat16, group=3):
    qkv = (torch.randn(tokens, heads * (group + 2), head_size) * 2).to(dtype)
    return qkv.split([heads * group, heads, heads], dim=1)


def one_vector(x, shaping, head, side, scale):
    """The method as the docs give it, in plain loops over the untiled tables."""
    centred = (x - shaping.offset[head] * (side == KEY)) * shaping.gain[head, side] / scale
    y = shaping.mixing[head, side].float() @ centred
    for start in range(0, len(y), PANEL):
        now, later = slice(start, start + PANEL), slice(start + PANEL, None)
        y[now] = y[now].half()
        kept = y[now].clamp(-448, 448)
        error = kept - oracle_codes(kept, ONE, E4M3).view(E4M3).float()
        y[later] += shaping.feedback[head, side, later, now].float() @ error
    return oracle_codes(y, ONE, E4M3)


@pytest.mark.sanitizer
@pytest.mark.parametrize("head_size", [20, 64, 80, 96, 128, 256])
def test_follows_the_method(device, head_size):
    shaping, scales = exact_shaping(2, head_size), torch.tensor([0.5, 2.0])
    query, key, value = exact_rows(3, 8, head_size).bfloat16().split([4, 2, 2], dim=1)
    shaped, keys, _, _ = write(shaping, query, key, value, device, k_scale=scales)
    for token in range(3):
        for head in range(4):
            expected = one_vector(query[token, head], shaping, head // 2, QUERY, 1)
            assert_same_bytes(shaped[token, head], expected)
        for head in range(2):
            expected = one_vector(key[token, head], shaping, head, KEY, scales[head])
            assert_same_bytes(keys[token, head], expected)


@pytest.mark.parametrize("head_size", [32, 80, 128])
def test_attention_is_kept(device, head_size):
    query, key, value = random_qkv(64, 2, head_size, torch.float16, group=1)
    shaped, keys, _, _ = write(random_shaping(2, head_size), query, key, value, device)
    exact, found = (
        torch.einsum("qhd,khd->hqk", q.float(), k.float())
        for q, k in ((query, key), (shaped, keys))
    )
    error = found - exact
    assert error.std() > 0.2 * exact.std()  # the offset's share, which softmax ignores
    assert (error - error.mean(-1, keepdim=True)).std() < 0.07 * exact.std()


def test_values_and_their_counts_are_write_kvs(device):
    query, key, _ = random_qkv(40, 2, 64)
    value, slots = spiky((40, 2, 48), torch.bfloat16), torch.randperm(40) - 3
    _, _, values, counts = write(random_shaping(2, 64), query, key, value, device, slots=slots)
    expected, stats = torch.zeros(2, 40, 2, 48, dtype=E4M3), kvq.WriteStats(2)
    kvq.write_kv(value, value, *expected, slots, ONE, ONE / 2, stats=stats)
    assert_same_bytes(values, expected[1])
    assert (counts.tokens, counts.value) == (37, stats.read().value)


def test_a_bad_key_is_counted_and_spoils_no_other(device):
    shaping, (query, key, value) = random_shaping(2, 64), random_qkv(20, 2, 64)
    _, clean, _, counts = write(shaping, query, key, value, device)
    assert counts.key.clipped == counts.key.non_finite == [0, 0]
    assert counts.key.amax == pytest.approx(clean.float().abs().amax((0, 2)).tolist(), rel=1 / 15)

    key[3, 0, 5], key[4, 1, 9] = torch.nan, torch.inf
    _, keys, _, counts = write(shaping, query, key, value, device)
    assert keys[3, 0].float().isnan().all()
    assert keys[4, 1].float().abs().median() == 448
    assert counts.key.non_finite == [64, 0]
    assert counts.key.clipped[0] == 0 < 50 < counts.key.clipped[1]
    keys[3, 0], keys[4, 1] = clean[3, 0], clean[4, 1]
    assert_same_bytes(keys, clean)


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [5, 1500])  # On a GPU, they take different kernels.
def test_clipped_q_is_counted_by_kv_head_unless_its_token_is_padding(device, tokens):
    shaping, (query, key, value) = random_shaping(2, 64), random_qkv(tokens, 2, 64)
    assert write(shaping, query, key, value, device)[3].query_clipped == [0, 0]
    query[:, 3:] *= 400
    slots = torch.arange(tokens).where(torch.arange(tokens) % 5 > 0, -1)
    shaped, _, _, counts = write(shaping, query, key, value, device, slots=slots)
    # A value just inside the range rounds to its end too.
    at_the_end = int((shaped[slots >= 0].float().abs() == 448).sum())
    assert counts.query_clipped[0] == 0
    assert 0.9 * at_the_end < counts.query_clipped[1] <= at_the_end

    stats, tables = kvq.WriteStats(2, device), ShapingTables.of(shaping, device)
    shape_qk(
        *(x.to(device) for x in (query[slots >= 0], key[slots >= 0], ONE)), tables, stats=stats
    )
    assert stats.read().query_clipped == counts.query_clipped


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_shaping_and_then_writing_equals_the_fused_op(device, dtype):
    shaping, scale = random_shaping(2, 64), torch.tensor([2.0**-8])
    query, key, value = random_qkv(33, 2, 64, dtype)
    fused_query, fused_keys, _, counts = write(
        shaping, query * 64, key, value, device, k_scale=scale
    )
    tables, stats = ShapingTables.of(shaping, device), kvq.WriteStats(2)
    query, key = shape_qk(query.to(device) * 64, key.to(device), scale.to(device), tables)
    caches = torch.zeros(2, 33, 2, 64, dtype=E4M3)
    kvq.write_kv(key.cpu(), value, *caches, torch.arange(33), scale, ONE, stats=stats)
    assert torch.equal(query.cpu().float(), fused_query.float())
    assert torch.equal(caches[0].float(), fused_keys.float())
    assert stats.read().key.clipped == pytest.approx(counts.key.clipped, rel=0.03)
    assert min(counts.key.clipped) > 100


def test_an_unrounded_query_is_only_transformed(device):
    shaping, (query, key, value) = random_shaping(1, 96), random_qkv(5, 1, 96, torch.float16)
    options = {"query_dtype": torch.float16, "round_query": False}
    shaped, *_ = write(shaping, query, key, value, device, **options)
    expected = (query * shaping.gain[0, QUERY]) @ shaping.mixing[0, QUERY].float().T
    torch.testing.assert_close(shaped.float(), expected, atol=0.01, rtol=0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("head_size", [64, 96, 128, 256])
def test_a_token_does_not_depend_on_its_batch(device, head_size):
    # On a GPU, the two sizes take different kernels.
    shaping, qkv = random_shaping(8, head_size), random_qkv(300, 8, head_size)
    whole = write(shaping, *qkv, device)
    part = write(shaping, *(one[277:280] for one in qkv), device)
    for side in (QUERY, KEY):
        assert_same_bytes(part[side], whole[side][277:280])


def test_the_reference_does_not_depend_on_the_order_in_which_it_adds():
    """On several threads, a CPU's matmul chooses that order by the batch."""
    shaping, (query, key, value) = random_shaping(8, 256), random_qkv(30, 8, 256)
    order = torch.randperm(256)
    plain = write(shaping, query, key, value, "cpu")
    permuted = write(shaping.for_channels(order), query[..., order], key[..., order], value, "cpu")
    for side in (QUERY, KEY):
        assert_same_bytes(permuted[side], plain[side])


def test_no_tokens(device):
    shaped, _, _, counts = write(random_shaping(2, 64), *random_qkv(0, 2, 64), device)
    assert (shaped.shape, counts.tokens) == ((0, 6, 64), 0)


@pytest.mark.gpu
@pytest.mark.sanitizer
@settings(max_examples=60)
@given(data=st.data())
def test_the_kernel_equals_the_reference_in_any_layout_where_no_sum_rounds(data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    tokens, heads, group = (draw(st.integers(1, most)) for most in (150, 3, 5))
    group *= draw(st.sampled_from([1, 1, 12]))  # enough rows for either kernel
    size = draw(st.sampled_from([7, 32, 46, 64, 80, 96, 128, 192, 256]))
    dtype, rounds = draw(st.sampled_from(FLOATS)), draw(st.booleans())
    layouts = [{}, {}, {"padding": (0, 3, 8)}, {"offset": 1}, {"step": 2}, {"order": (1, 0, 2)}]
    layout = draw(st.sampled_from(layouts))
    query, key, value = (
        guarded(shape, dtype, **layout).copy_(exact_rows(*shape))
        for shape in [(tokens + 1, heads * group, size)] + [(tokens + 1, heads, size)] * 2
    )
    out_dtype = draw(st.sampled_from([E4M3, dtype])) if rounds else dtype
    pages = guarded((40, heads, 4, 2 * size), E4M3, offset=draw(st.sampled_from([0, 0, 0, 3])))
    slots = (torch.randperm(165)[:tokens] - 5).to(draw(st.sampled_from([torch.int32, torch.int64])))
    query.mul_(draw(st.sampled_from([1, 64])))  # enough to be clipped
    shaping, scales = exact_shaping(heads, size), torch.randint(-3, 2, (heads,)).exp2()
    inputs = (query, guarded(query.shape, out_dtype, **layout), key, value, pages, slots, scales)

    def run(device):
        query, output, key, value, pages, slots, scales = (clone_to(x, device) for x in inputs)
        stats, tables = kvq.WriteStats(heads, device), ShapingTables.of(shaping, device)
        caches = pages.transpose(1, 2).split(size, dim=-1)
        torch.ops.kvq.write_shaped_kv(
            query, output, rounds, *tables, key, value,
            *paged(caches, (scales, scales)).arguments(), slots, 7, stats.buffer, None,
        )  # fmt: skip
        rows = shape_qk(query, key, scales, tables, round_query=rounds, stats=stats)
        return memory_of(output), memory_of(pages), [one.cpu() for one in rows], stats.read()

    actual, expected = run("cuda"), run("cpu")
    assert_same_bytes(actual[0], expected[0])
    assert_same_bytes(actual[1], expected[1])
    assert all(map(torch.equal, actual[2], expected[2]))
    assert actual[3] == expected[3]


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 80, 128, 256])
def test_the_kernel_is_within_the_tolerance_on_any_data(head_size):
    shaping, qkv = random_shaping(8, head_size), random_qkv(2100, 8, head_size, group=4)
    kernel, reference = (write(shaping, *qkv, device) for device in ("cuda", "cpu"))
    for side in (QUERY, KEY):
        assert (kernel[side].float() == reference[side].float()).all(-1).float().mean() > 0.97

    def logits(query, key):
        found = torch.einsum("qhgd,khd->hgqk", query[:64].float().unflatten(1, (8, 4)), key.float())
        return found - found.mean(-1, keepdim=True)

    errors = [float((logits(*one[:2]) - logits(*qkv[:2])).norm()) for one in (kernel, reference)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31_and_slots_past_the_cache():
    shaping, qkv = random_shaping(8, 128), [one.cuda() for one in random_qkv(2, 8, 128)]
    caches = torch.zeros(2, 2**21 + 1, 8, 128, dtype=E4M3, device="cuda")
    slots, stats = torch.tensor([2**21, 2**21 + 1]).int().cuda(), kvq.WriteStats(8, "cuda")
    tables, scales = ShapingTables.of(shaping, "cuda"), (ONE.cuda(), ONE.cuda() / 2)
    write_shaped_kv(*qkv, paged(caches, scales), slots, tables, stats=stats)
    _, keys, values, _ = write(shaping, *qkv, "cuda")
    assert_same_bytes(caches[:, -1], torch.stack([keys[0], values[0]]))
    assert (stats.read().tokens, stats.read().out_of_range) == (1, 1)


@pytest.mark.gpu
def test_a_captured_graph_reads_new_inputs_and_scales():
    shaping, (query, key, _) = random_shaping(2, 128), random_qkv(4, 2, 128)
    arguments = (query.cuda(), key.cuda(), ONE.cuda(), ShapingTables.of(shaping, "cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = shape_qk(*arguments)
    arguments[0].neg_(), arguments[2].fill_(0.3)
    graph.replay()
    assert all(map(torch.equal, captured, shape_qk(*arguments)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(4, 3, 16)}, r"query must be \[4 or more, a multiple of 2, 16\]"),
        ({"query": torch.zeros(3, 2, 16)}, r"query must be \[4 or more"),
        ({"query": torch.zeros(4, 2, 16).half()}, "query must have the dtype of key"),
        ({"caches": E5M2}, "key_cache must be float8_e4m3fn"),
        ({"round_query": False}, "float8_e4m3fn if it is rounded"),
        ({"shaping": random_shaping(1, 16)}, "offset must come from ShapingTables"),
        ({"shaping": dataclasses.replace(random_shaping(2, 16), gain=torch.ones(2, 2, 16).half())},
         "gain must come from ShapingTables"),
    ],
)  # fmt: skip
def test_bad_arguments_change_nothing(device, change, message):
    rows, scale = torch.ones(4, 2, 16, device=device), ONE.to(device)
    caches = torch.zeros(2, 4, 2, 16, dtype=change.get("caches", E4M3), device=device)
    tables = ShapingTables.of(change.get("shaping", random_shaping(2, 16)), device)
    with pytest.raises(ValueError, match=message):
        write_shaped_kv(
            change.get("query", rows).to(device), rows, rows, paged(caches, (scale, scale)),
            torch.arange(4, device=device), tables,
            round_query=change.get("round_query", True),
        )  # fmt: skip
    assert not caches.float().any()


def test_an_output_of_another_shape_is_refused_with_both_shapes(device):
    rows, tables = (
        torch.ones(4, 2, 16, device=device),
        ShapingTables.of(random_shaping(2, 16), device),
    )
    query_out, key_out = torch.zeros_like(rows), torch.zeros_like(rows[:3])
    with pytest.raises(ValueError, match=r"shape of key: \[3, 2, 16\] against \[4, 2, 16\]"):
        torch.ops.kvq.shape_qk(rows, query_out, True, *tables, rows, key_out, ONE.to(device))
    assert not query_out.any()


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [5, 7000])  # On a GPU, they take different kernels.
@pytest.mark.parametrize("head_size", [20, 64, 128, 256])
def test_the_copy_of_k_is_shaped_but_not_rounded_and_changes_nothing_else(
    device, head_size, tokens
):
    shaping, scales = exact_shaping(2, head_size), torch.tensor([0.5, 2.0])
    query, key, value = exact_rows(tokens, 8, head_size).half().split([4, 2, 2], dim=1)
    options = {"k_scale": scales, "query_dtype": key.dtype, "round_query": False}
    copies = torch.zeros(2, *key.shape, dtype=key.dtype, device=device)
    *found, counts = write(shaping, query, key, value, device, key_copy=copies[0], **options)
    *expected, expected_counts = write(shaping, query, key, value, "cpu", **options)
    for actual, one in zip(found, expected, strict=True):
        assert_same_bytes(actual, one)
    assert counts == expected_counts
    shape_qk(
        *(x.to(device) for x in (query, key, scales)),
        ShapingTables.of(shaping, device),
        key_copy=copies[1],
    )
    centred = (key - shaping.offset) * shaping.gain[:, KEY]
    shaped = torch.einsum("hij,thj->thi", shaping.mixing[:, KEY].float(), centred).half()
    assert torch.equal(copies.cpu(), shaped.expand_as(copies))


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [3, 1500])
@pytest.mark.parametrize("head_size", [20, 64, 256])
def test_the_copy_of_q_is_what_an_unrounded_call_gives(device, head_size, tokens):
    shaping = exact_shaping(2, head_size)
    query, key, value = exact_rows(tokens, 8, head_size).half().split([4, 2, 2], dim=1)
    copies = {"key_copy": key.to(device) * 0, "query_copy": query.to(device) * 0}
    *found, counts = write(shaping, query, key, value, device, **copies)
    *expected, expected_counts = write(shaping, query, key, value, "cpu")
    for actual, one in zip(found, expected, strict=True):
        assert_same_bytes(actual, one)
    assert counts == expected_counts
    unrounded, *_ = write(
        shaping, query, key, value, "cpu", query_dtype=key.dtype, round_query=False
    )
    assert_same_bytes(copies["query_copy"], unrounded)
