import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.ops.cache import reference as kv_reference
from support.tensors import (
    E4M3,
    E5M2,
    FLOATS,
    FNUZ,
    GPU_FORMATS,
    GUARD_BYTE,
    assert_same_bytes,
    clone_to,
    guarded,
    memory_of,
    oracle_codes,
    spiky,
)


def small_case(device, slots, heads=2, head_size=16, capacity=8):
    """write_kv's arguments, with caches full of guard bytes."""
    key, value = torch.randn(2, len(slots), heads, head_size, device=device).bfloat16()
    caches = torch.full((2, capacity, heads, head_size), GUARD_BYTE, dtype=torch.uint8)
    return {
        "key": key,
        "value": value,
        "key_cache": caches[0].to(device),
        "value_cache": caches[1].to(device),
        "slots": torch.tensor(slots, dtype=torch.int64, device=device),
        "k_scale": torch.tensor([0.02], device=device),
        "v_scale": torch.tensor([0.3], device=device),
    }


def written_slots(case):
    key, value = (
        (case[name] != GUARD_BYTE).flatten(1).any(1) for name in ("key_cache", "value_cache")
    )
    assert torch.equal(key, value)
    return key.nonzero().flatten().tolist()


@st.composite
def write_cases(draw):
    """Half of the cases keep everything aligned, so that the vector path gets its share."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    aligned = draw(st.booleans())
    head_sizes = [8, 16, 64, 80, 96, 128, 576, 2056] + ([] if aligned else [1, 7, 46, 300])
    tokens, heads = draw(st.integers(0, 20)), draw(st.sampled_from([1, 2, 3, 8, 37]))
    slot_dims = draw(st.sampled_from([(24,), (24, 1), (2, 16), (5, 7), (1, 30)]))
    dtype, fp8 = draw(st.sampled_from(FLOATS)), draw(st.sampled_from(GPU_FORMATS))

    def view(shape, dtype):
        last = len(shape) - 1
        if aligned:
            order = [*draw(st.permutations(range(last))), last]
            padding = [draw(st.integers(0, 1)) for _ in range(last)] + [
                draw(st.sampled_from([0, 16]))
            ]
            return guarded(shape, dtype, order=order, padding=padding)
        return guarded(
            shape,
            dtype,
            order=draw(st.just(range(len(shape))) | st.permutations(range(len(shape)))),
            padding=[draw(st.integers(0, 1)) for _ in shape],
            step=draw(st.sampled_from([1, 1, 2])),
            offset=draw(st.sampled_from([0, 0, 1, 4])),
        )

    case = {}
    for side in ("key", "value"):
        head_size = draw(st.sampled_from(head_sizes))
        shape = (tokens + draw(st.integers(0, 2)), heads, head_size)
        case[side] = view(shape, dtype).copy_(spiky(shape, dtype))
        case[f"{side}_cache"] = view((*slot_dims, heads, head_size), fp8)
        scale = view(draw(st.sampled_from([(1,), (heads,), (heads, 1, 1)])), torch.float32)
        case[f"{side[0]}_scale"] = scale.copy_(torch.rand(scale.shape) * 0.1 + 0.005)
    slots = torch.randperm(math.prod(slot_dims))[:tokens]
    slots[torch.rand(tokens) < 0.2] = draw(st.sampled_from([-1, -7]))
    case["slots"] = view((tokens,), draw(st.sampled_from([torch.int32, torch.int64]))).copy_(slots)
    return case, draw(st.sampled_from([None, 0, 3]))


def write_token_by_token(case, skip_slot):
    for token, slot in enumerate(case["slots"].tolist()):
        if slot < 0 or slot == skip_slot:
            continue
        for side in ("key", "value"):
            cache, scale = case[f"{side}_cache"], case[f"{side[0]}_scale"].reshape(-1, 1)
            index = divmod(slot, cache.shape[1]) if cache.dim() == 4 else slot
            cache.view(torch.uint8)[index] = oracle_codes(case[side][token], scale, cache.dtype)


def copy_case(case, device):
    return {name: clone_to(tensor, device) for name, tensor in case.items()}


def read_back(case):
    tensors = {name: tensor for name, tensor in case.items() if name not in ("key", "value")}
    return kvq.read_kv(**tensors, dtype=case["key"].dtype)


@given(write_cases())
def test_reference_writes_any_layout_and_nothing_else(drawn):
    case, skip_slot = drawn
    expected = copy_case(case, "cpu")
    write_token_by_token(expected, skip_slot)
    kvq.write_kv(**case, skip_slot=skip_slot)
    for name in case:
        assert torch.equal(memory_of(case[name]), memory_of(expected[name])), name


@pytest.mark.gpu
@pytest.mark.sanitizer
@given(write_cases(), st.booleans())
def test_kernels_equal_the_reference_in_any_layout(drawn, with_stats):
    case, skip_slot = drawn
    on_gpu = copy_case(case, "cuda")
    heads = case["key"].shape[1]
    stats = {device: kvq.WriteStats(heads, device) for device in ("cpu", "cuda")}
    for device, tensors in (("cpu", case), ("cuda", on_gpu)):
        for _ in range(2):  # The second launch starts from known maxima.
            kvq.write_kv(
                **tensors, skip_slot=skip_slot, stats=stats[device] if with_stats else None
            )
    for name in case:
        assert torch.equal(memory_of(on_gpu[name]).cpu(), memory_of(case[name])), name
    assert stats["cuda"].read() == stats["cpu"].read()
    for actual, expected in zip(read_back(on_gpu), read_back(case), strict=True):
        assert_same_bytes(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_size"), [(8, 128), (1, 128), (2, 64), (32, 128), (2, 46)])
@pytest.mark.parametrize("tokens", [1, 64, 300, 5000, 70000])
def test_every_launch_shape_equals_the_reference(heads, head_size, tokens):
    key, value = torch.randn(2, tokens, heads, head_size, device="cuda").bfloat16()
    slots = torch.randperm(tokens, device="cuda") - 1
    scale = torch.rand(heads, device="cuda") * 0.01 + 0.005
    results = []
    for write in (torch.ops.kvq.write_kv, kv_reference.write_kv):
        pages = torch.zeros(tokens // 16 + 1, heads, 16, 2 * head_size, dtype=E4M3, device="cuda")
        stats = kvq.WriteStats(heads, "cuda")
        caches = pages.transpose(1, 2).split(head_size, -1)
        write(key, value, *caches, slots, scale, scale, -1, stats.buffer)
        results.append((pages.view(torch.uint8), stats.read()))
    (actual, actual_stats), (expected, expected_stats) = results
    assert torch.equal(actual, expected)
    assert actual_stats == expected_stats


@pytest.mark.parametrize("head_size", [46, 80, 128])
def test_read_returns_what_was_stored_and_zeros_for_padding(device, head_size):
    case = small_case(device, [5, -1, 2], head_size=head_size)
    kvq.write_kv(**case)
    for side, rows in zip(("key", "value"), read_back(case), strict=True):
        scale = case[f"{side[0]}_scale"].cpu()
        expected = (oracle_codes(case[side], scale, E4M3).view(E4M3).float() * scale).bfloat16()
        expected[1] = 0
        assert_same_bytes(rows, expected)


@pytest.mark.parametrize("head_size", [16, 7])
@pytest.mark.parametrize(("slots", "written"), [([3, -1], [3]), ([-1, -(2**40)], []), ([], [])])
def test_padding_writes_nothing(device, head_size, slots, written):
    case = small_case(device, slots, head_size=head_size)
    kvq.write_kv(**case)
    assert written_slots(case) == written


def test_skip_slot_touches_neither_cache_nor_statistics(device):
    case, stats = small_case(device, [5, 0]), kvq.WriteStats(2, device)
    case["key"][1] = case["value"][1] = float("nan")
    kvq.write_kv(**case, skip_slot=0, stats=stats)
    assert written_slots(case) == [5]
    counts = stats.read()
    assert (counts.tokens, counts.out_of_range) == (1, 0)
    assert counts.key.non_finite == counts.value.non_finite == [0, 0]


def test_slot_past_the_cache_raises_on_the_cpu_before_any_write():
    case, stats = small_case("cpu", [1, 8]), kvq.WriteStats(2)
    with pytest.raises(IndexError, match="slot 8 is outside the cache, which has 8 slots"):
        kvq.write_kv(**case, stats=stats)
    assert written_slots(case) == []
    assert stats.read().tokens == 0


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("head_size", [16, 7])
@pytest.mark.parametrize("skip_slot", [None, 2**32 + 1, 9])
def test_slot_past_the_cache_is_skipped_and_counted_on_the_gpu(head_size, skip_slot):
    slots = [1, 8, 9, 2**31, 2**32 + 1, 2**32 + 2, 2**63 - 1]
    case, stats = small_case("cuda", slots, head_size=head_size), kvq.WriteStats(2, "cuda")
    kvq.write_kv(**case, skip_slot=skip_slot, stats=stats)
    assert written_slots(case) == [1]
    assert (stats.read().tokens, stats.read().out_of_range) == (1, 5 if skip_slot else 6)
    assert not read_back(case)[0][1:].any()


@pytest.mark.parametrize("slot_dims", [(2**21 + 16,), (2**17 + 1, 16)], ids=["flat", "paged"])
def test_byte_offsets_pass_2_to_the_31(device, slot_dims):
    # Untouched pages of a CPU allocation take no memory.
    case = small_case(device, [0], heads=8, head_size=128)
    case["slots"] = torch.tensor([2_097_152], dtype=torch.int32, device=device)
    pages = torch.empty(*slot_dims, 8, 256, dtype=torch.uint8, device=device)
    case["key_cache"], case["value_cache"] = pages.split(128, -1)
    kvq.write_kv(**case)
    expected = oracle_codes(case["key"], case["k_scale"], E4M3)
    assert_same_bytes(pages.view(-1, 8, 256)[2_097_152, :, :128], expected[0])
    assert_same_bytes(
        read_back(case)[0], kvq.dequantize(expected, case["k_scale"].cpu(), torch.bfloat16)
    )


@pytest.mark.gpu
def test_strides_pass_2_to_the_32():
    case = small_case("cuda", [1, 0], capacity=2)
    memory = torch.empty(2**33 + 4096, dtype=torch.uint8, device="cuda")
    for strides in ((2**33, 16, 1), (16, 2**33, 1)):
        case["key_cache"] = memory.as_strided((2, 2, 16), strides).zero_()
        kvq.write_kv(**case)
        assert_same_bytes(
            case["key_cache"].flip(0), oracle_codes(case["key"], case["k_scale"], E4M3)
        )


def test_slices_of_fused_qkv_equal_contiguous_copies(device):
    sliced, copied = (small_case(device, [4, 1, 6]) for _ in range(2))
    qkv = torch.randn(5, 12, 16, device=device).bfloat16()
    _, sliced["key"], sliced["value"] = qkv.split([8, 2, 2], dim=1)
    copied["key"], copied["value"] = sliced["key"].contiguous(), sliced["value"].contiguous()
    kvq.write_kv(**sliced)
    kvq.write_kv(**copied)
    assert written_slots(sliced) == [1, 4, 6]
    assert_same_bytes(sliced["key_cache"], copied["key_cache"])
    assert_same_bytes(sliced["value_cache"], copied["value_cache"])


@pytest.mark.parametrize("fp8", [E5M2, FNUZ], ids=str)
def test_fp8_dtype_says_what_a_uint8_cache_holds(fp8):
    case = small_case("cpu", [2])
    kvq.write_kv(**case, fp8_dtype=fp8)
    codes = oracle_codes(case["key"], case["k_scale"], fp8)
    assert_same_bytes(case["key_cache"][2:3], codes)
    del case["key"], case["value"]
    key, _ = kvq.read_kv(**case, dtype=torch.float32, fp8_dtype=fp8)
    assert torch.equal(key, codes.view(fp8).float() * case["k_scale"])


@pytest.mark.parametrize("head_size", [16, 7])
@pytest.mark.parametrize(
    ("loc", "mult", "offset", "written"),
    [([1, 0], 1, 0, [1, 0]), ([2, -1, 0], 3, 1, [7, None, 1]), ([5, -1, 2], 2, -3, [7, None, 1])],
)
def test_downcast_places_rows_by_mult_and_offset(device, head_size, loc, mult, offset, written):
    case = small_case(device, loc, head_size=head_size)
    key, value, key_cache, value_cache, slots, k_scale, v_scale = case.values()
    kvq.downcast_fp8(key, value, key_cache, value_cache, k_scale, v_scale, slots, mult, offset)
    assert written_slots(case) == sorted(slot for slot in written if slot is not None)
    assert_same_bytes(key_cache[written[0]], oracle_codes(key[0], k_scale, E4M3))
    assert_same_bytes(value_cache[written[-1]], oracle_codes(value[-1], v_scale, E4M3))


@pytest.mark.parametrize(("loc", "mult", "offset"), [(2**62, 4, 1), (0, 2, -1), (2**30, 4, 0)])
def test_downcast_never_wraps_into_the_cache(device, loc, mult, offset):
    case = small_case(device, [loc])
    *tensors, slots, k_scale, v_scale = case.values()
    if device == "cpu":
        with pytest.raises(IndexError, match=f"slot {loc * mult + offset} is outside"):
            kvq.downcast_fp8(*tensors, k_scale, v_scale, slots, mult, offset)
    else:
        kvq.downcast_fp8(*tensors, k_scale, v_scale, slots, mult, offset)
    assert written_slots(case) == []


@pytest.mark.parametrize("head_size", [16, 7])
def test_statistics_count_by_head_and_accumulate(device, head_size):
    case, stats = small_case(device, [0, 1, -1], head_size=head_size), kvq.WriteStats(2, device)
    case["k_scale"].fill_(0.5)
    key, value = case["key"].zero_(), case["value"].fill_(-1.5)
    key[0, 0, :3] = torch.tensor([224.0, -225.0, 1000.0])  # 224 / 0.5 is just in range
    key[1, 1, :3] = torch.tensor([float("nan"), -float("inf"), 3.0])
    key[2] = value[2] = 5000.0
    for _ in range(2):
        kvq.write_kv(**case, stats=stats)

    counts = stats.read()
    assert (counts.tokens, counts.out_of_range) == (4, 0)
    assert vars(counts.key) == {"amax": [1000, 3], "clipped": [4, 0], "non_finite": [0, 4]}
    assert vars(counts.value) == {"amax": [1.5, 1.5], "clipped": [0, 0], "non_finite": [0, 0]}
    stats.reset()
    assert stats.read() == kvq.WriteStats(2).read()


def changed(name, change):
    return lambda case: case.update({name: change(case[name])})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("key", lambda t: t.double()), "key must be bfloat16, float16 or float32"),
        (changed("value", lambda t: t.half()), "value must have the dtype of key"),
        (changed("key", lambda t: t.flatten(1)), r"key must be \[tokens, heads, head_size\]"),
        (changed("value", lambda t: t[:1]), "value has 1 tokens for 2 slots"),
        (changed("value", lambda t: t[..., :8]), r"value_cache must be \[slots, 2, 8\]"),
        (changed("value_cache", lambda t: t[:4]), "value_cache must have the slots and heads of"),
        (changed("value_cache", lambda t: t.view(E5M2)), "must have the FP8 format of key_cache"),
        (changed("value_cache", lambda t: t.half()), "value_cache must be FP8 or uint8"),
        (changed("value_cache", lambda t: t[:1].expand_as(t)), "cannot be an expanded view"),
        (changed("slots", lambda t: t.float()), "slots must be a vector of int32 or int64"),
        (changed("slots", lambda t: t[None]), "slots must be a vector of int32 or int64"),
        (changed("k_scale", lambda t: t.half()), "k_scale must be float32"),
        (changed("v_scale", lambda t: t.repeat(3)), "v_scale must have 1 element or one for each"),
        (
            lambda case: case.update(stats=kvq.WriteStats(3, case["key"].device)),
            r"stats must come from WriteStats\(heads=2\)",
        ),
        (
            lambda case: case.update(value_cache=case["value_cache"].view(E4M3), fp8_dtype=E5M2),
            "value_cache is torch.float8_e4m3fn, but fp8_dtype is",
        ),
    ],
)
def test_bad_arguments_are_named_before_any_write(device, spoil, message):
    case = small_case(device, [0, 1])
    arguments = dict(case)
    spoil(arguments)
    with pytest.raises(ValueError, match=message):
        kvq.write_kv(**arguments)
    assert written_slots(case) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["key", "value", "value_cache", "slots", "k_scale", "v_scale"])
def test_a_tensor_on_another_device_is_named(name):
    case = small_case("cuda", [0, 1])
    with pytest.raises(ValueError, match=f"^{name} must be on the same device as key_cache"):
        kvq.write_kv(**{**case, name: case[name].cpu()})
    assert written_slots(case) == []


@pytest.mark.parametrize(("mult", "offset", "message"), [(0, 0, "mult"), (1, 2**31, "offset")])
def test_downcast_refuses_a_senseless_placement(device, mult, offset, message):
    *tensors, slots, k_scale, v_scale = small_case(device, [0]).values()
    with pytest.raises(ValueError, match=f"{message} must be"):
        kvq.downcast_fp8(*tensors, k_scale, v_scale, slots, mult, offset)


@pytest.mark.gpu
@pytest.mark.parametrize("write", ["kernel", "reference"])
def test_a_captured_graph_sees_new_scales_and_slots(write):
    write = torch.ops.kvq.write_kv if write == "kernel" else kv_reference.write_kv
    case, stats = small_case("cuda", [-1, -1]), kvq.WriteStats(2, "cuda")
    write(*case.values(), -1, stats.buffer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write(*case.values(), -1, stats.buffer)
    case["k_scale"].fill_(0.7)
    case["slots"][1] = 6
    graph.replay()
    assert written_slots(case) == [6]
    assert_same_bytes(case["key_cache"][6], oracle_codes(case["key"][1], torch.tensor(0.7), E4M3))
    assert stats.read().tokens == 1
