import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.formats import rounding
from kvq_plugin.formats.fp8 import FORMATS
from support.tensors import (
    E4M3,
    E5M2,
    FLOATS,
    GPU_FORMATS,
    GUARD_BYTE,
    assert_same_bytes,
    clone_to,
    every_value,
    guarded,
    memory_of,
    oracle_codes,
    spiky,
)


def expected_scale(x, largest=448.0):
    finite = x.cpu().float()[x.isfinite().cpu()].abs()
    amax = finite.max() if finite.numel() else torch.tensor(0.0)
    return torch.maximum(amax / torch.tensor(largest), torch.tensor(1 / (largest * 512))).reshape(1)


@st.composite
def strided_inputs(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 0, 5]), max_size=3))
    shape += draw(st.sampled_from([[], [7], [8], [64], [1076], [4096]]))
    dtype = draw(st.sampled_from(FLOATS))
    layout = {}
    if draw(st.booleans()):
        layout = {
            "order": draw(st.just(range(len(shape))) | st.permutations(range(len(shape)))),
            "padding": [draw(st.sampled_from([0, 1, 8])) for _ in shape[-2:]],
            "step": draw(st.sampled_from([1, 1, 2])),
            "offset": draw(st.integers(0, 1)),
        }
        layout["padding"] = [0] * len(shape[:-2]) + layout["padding"]
    return guarded(shape, dtype, **layout).copy_(spiky(shape, dtype))


@pytest.mark.sanitizer
@given(strided_inputs(), st.sampled_from(GPU_FORMATS), st.booleans(), st.sampled_from([0, 0, 3]))
def test_any_layout_is_quantised_and_nothing_else_changes(device, x, fp8, is_static, offset):
    scale = torch.tensor([0.07]) if is_static else expected_scale(x, FORMATS[fp8].max)
    q, output_s = guarded(x.shape, fp8, offset=offset), guarded((1,), torch.float32)
    if is_static:
        output_s.copy_(scale)
    actual = [clone_to(tensor, device) for tensor in (x, q, output_s)]
    kvq.per_tensor_quant_fp8(*actual, is_static)

    q.view(torch.uint8).copy_(oracle_codes(x, scale, fp8).reshape(x.shape))
    output_s.copy_(scale)
    for tensor, expected in zip(actual, (x, q, output_s), strict=True):
        assert torch.equal(memory_of(tensor).cpu(), memory_of(expected))
    if not is_static:
        assert_same_bytes(kvq.compute_scale(actual[0], fp8_dtype=fp8), scale)


@pytest.mark.sanitizer
@given(strided_inputs(), st.sampled_from(GPU_FORMATS), st.sampled_from([0, 0, 1]))
def test_any_layout_is_dequantised_and_nothing_else_changes(device, like, fp8, offset):
    codes = torch.randint(256, (memory_of(like).numel(),), dtype=torch.uint8).view(fp8)
    q = codes.as_strided(like.shape, like.stride(), like.storage_offset())
    x, scale = guarded(like.shape, like.dtype, offset=offset), torch.tensor([0.37])
    actual = clone_to(x, device)
    torch.ops.kvq.dequantize(clone_to(q, device), scale.to(device), actual)
    x.copy_(kvq.dequantize(q.contiguous(), scale, like.dtype))
    assert torch.equal(memory_of(actual).cpu(), memory_of(x))


@pytest.mark.parametrize("fp8", list(FORMATS), ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dynamic_scale_comes_from_finite_values(dtype, fp8):
    x = every_value(dtype)
    q, scale = kvq.quantize(x, fp8_dtype=fp8)
    assert_same_bytes(scale, expected_scale(x, FORMATS[fp8].max))
    assert_same_bytes(q, oracle_codes(x, scale, fp8))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", GPU_FORMATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dynamic_kernel_rounds_every_value_under_many_maxima(dtype, fp8):
    values = every_value(dtype)
    for bound in values[values.isfinite()][::1500].abs():
        x = torch.where(values.isfinite() & (values.abs() > bound), 0, values)
        for actual, expected in zip(
            kvq.quantize(x.cuda(), fp8_dtype=fp8), kvq.quantize(x, fp8_dtype=fp8), strict=True
        ):
            assert_same_bytes(actual, expected)


@pytest.mark.parametrize(
    "values", [[0.0] * 16, [1e-37, 0.0], [], [float("nan"), float("inf")]], ids=str
)
def test_dynamic_scale_has_a_floor(device, values):
    x = torch.tensor(values, dtype=torch.bfloat16, device=device)
    q, scale = kvq.quantize(x)
    assert scale.item() == torch.tensor(1 / (448 * 512)).item()
    assert not q.view(torch.uint8)[x.isfinite()].any()


@pytest.mark.parametrize("held", [1e30, float("nan"), -1.0])
def test_dynamic_scale_ignores_what_its_buffer_held(device, held):
    x, scale = torch.full((64,), 224.0, device=device), torch.tensor(held, device=device)
    kvq.per_tensor_quant_fp8(x, torch.empty_like(x, dtype=torch.uint8), scale, False)
    assert scale.item() == 0.5


def assert_equals_reference_on_gpu(x, q, scale):
    amax = rounding.finite_magnitude(x).amax().reshape(1)
    assert torch.equal(scale, rounding.dynamic_scale(amax, FORMATS[E4M3]))
    assert torch.equal(q.view(torch.uint8), FORMATS[E4M3].encode(x, scale))


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("columns", [4096, 4095])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 16, 17, 65, 528, 700, 2500, 7001])
def test_the_maximum_is_found_in_registers_shared_memory_and_the_rest(rows, dtype, columns):
    x = torch.randn(rows, 4096, device="cuda").to(dtype)[:, :columns]
    peaks = [(0, 0), (rows - 1, columns - 1), (rows // 2, 77), (rows * 50 // 53 // 132, 5)]
    for peak, position in enumerate(peaks, start=10):
        x[position] = -peak
        assert_equals_reference_on_gpu(x, *kvq.quantize(x))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**20, device="cuda").bfloat16().repeat(2**11 + 1)
    x[-1] = 99
    tail = slice(-(2**21), None)
    q, scale = kvq.quantize(x)
    assert_equals_reference_on_gpu(x[tail], q[tail], scale)
    assert torch.equal(kvq.quantize(x, scale)[0].view(torch.int64), q.view(torch.int64))
    assert torch.equal(
        kvq.dequantize(q, scale, x.dtype)[tail], kvq.dequantize(q[tail], scale, x.dtype)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 100, 3000])
def test_dynamic_graphs_replay_on_two_streams_at_once(rows):
    runs = []
    for _ in range(2):
        x, graph = torch.randn(rows, 4096, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
        kvq.quantize(x)
        with torch.cuda.graph(graph):
            outputs = [kvq.quantize(x) for _ in range(20)]
        runs.append((torch.cuda.Stream(), x, graph, outputs))

    for factor in (3, 0.1, 5):
        for index, (_, x, _, _) in enumerate(runs):
            x *= factor + index
        torch.cuda.synchronize()
        for stream, _, graph, _ in runs:
            with torch.cuda.stream(stream):
                graph.replay()
        eager = []
        for _ in range(20):
            for stream, x, _, _ in runs:
                with torch.cuda.stream(stream):
                    eager.append((x, kvq.quantize(x)))
        torch.cuda.synchronize()
        for x, output in eager + [(x, output) for _, x, _, outputs in runs for output in outputs]:
            assert_equals_reference_on_gpu(x, *output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, q, s: (x.int(), q, s), "input must be bfloat16, float16 or float32"),
        (lambda x, q, s: (x, q.view(torch.int8), s), "output_q must be FP8 or uint8"),
        (lambda x, q, s: (x, q[:2], s), r"output_q must have the shape of input: \[2, 4\]"),
        (lambda x, q, s: (x, q.t(), s), "output_q must be contiguous"),
        (lambda x, q, s: (x, q, s.double()), "output_s must be float32"),
        (lambda x, q, s: (x, q, s.repeat(4)), r"output_s must have 1 element, not shape \[4\]"),
    ],
)
@pytest.mark.parametrize("is_static", [True, False])
def test_bad_arguments_are_named_before_any_write(device, change, message, is_static):
    x, scale = torch.randn(4, 4, device=device), torch.ones(1, device=device)
    q = torch.full((4, 4), GUARD_BYTE, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=message):
        kvq.per_tensor_quant_fp8(*change(x, q, scale), is_static)
    assert (q == GUARD_BYTE).all()
    assert scale.item() == 1


def test_wrappers_name_bad_options():
    x = torch.randn(4)
    with pytest.raises(ValueError, match="per must be"):
        kvq.quantize(x, per="block")
    with pytest.raises(ValueError, match="fp8_dtype must be FP8"):
        kvq.compute_scale(x, fp8_dtype=torch.float16)
    with pytest.raises(ValueError, match="dtype must be bfloat16"):
        kvq.dequantize(*kvq.quantize(x, fp8_dtype=E5M2), torch.int32)


def test_results_carry_no_gradient(device):
    q, scale = kvq.quantize(torch.randn(8, device=device, requires_grad=True))
    assert not q.requires_grad
    assert not scale.requires_grad
