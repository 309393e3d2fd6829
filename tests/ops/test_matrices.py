"""Token and channel scales."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.formats import rounding
from kvq_plugin.formats.fp8 import FORMATS
from kvq_plugin.ops.matrices import matrix
from support.matrices import (
    KERNEL_SHAPES,
    PERS,
    assert_op_fills,
    huge_matrix,
    matrices,
    oracle_scale,
    random_scale,
    scale_shape,
    uneven,
)
from support.tensors import (
    E4M3,
    FLOATS,
    GPU_FORMATS,
    GUARD_BYTE,
    assert_same_bytes,
    every_value,
    guarded,
    many_scales,
    memory_of,
    oracle_codes,
)

ops = torch.ops.kvq
formats, floats, pers = map(st.sampled_from, (GPU_FORMATS, FLOATS, PERS[::-1]))
along = pytest.mark.parametrize("per", ["token", "channel"])


def new_output(data, like, dtype, per):
    order = (0, 1) if per == "tensor" else data.draw(st.sampled_from([(0, 1), (1, 0)]))
    return guarded(like.shape, dtype, order=order, offset=data.draw(st.sampled_from([0, 0, 0, 3])))


@pytest.mark.sanitizer
@settings(max_examples=80)
@given(matrices(), pers, formats, floats, st.data())
def test_dynamic_scales_in_any_layout(device, x, per, fp8, scale_dtype, data):
    scale = guarded(scale_shape(x, per), scale_dtype)
    q = new_output(data, x, fp8, per if scale.numel() != 1 else "tensor")
    expected = oracle_scale(x, per, FORMATS[fp8].max, scale_dtype)
    codes = oracle_codes(x, expected.float(), fp8).view(fp8)
    assert_op_fills(ops.compute_scale, device, [x, fp8, scale], {2: expected})
    memory_of(scale).fill_(GUARD_BYTE)
    assert_op_fills(ops.quantize_dynamic, device, [x, q, scale], {1: codes, 2: expected})


@pytest.mark.sanitizer
@settings(max_examples=80)
@given(matrices(), pers, formats, floats, st.sampled_from([1, 1, 2]), st.data())
def test_static_scales_in_any_layout(device, x, per, fp8, scale_dtype, step, data):
    scale = random_scale(x, per, scale_dtype, step)
    per = per if scale.numel() != 1 else "tensor"
    codes = oracle_codes(x, scale.float(), fp8).view(fp8)
    assert_op_fills(ops.quantize, device, [x, scale, new_output(data, x, fp8, per)], {2: codes})

    q = torch.randint(256, memory_of(x).shape, dtype=torch.uint8).view(fp8)
    q = q.as_strided(x.shape, x.stride(), x.storage_offset())
    product = rounding.narrow(q.float() * scale.float(), x.dtype)
    assert_op_fills(
        ops.dequantize, device, [q, scale, new_output(data, x, x.dtype, per)], {2: product}
    )


@along
@pytest.mark.parametrize("fp8", GPU_FORMATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_value_rounds_at_many_scales(device, dtype, fp8, per):
    scale = many_scales()[:: 1 if device == "cuda" else 40, None]
    scale = torch.cat([scale, scale[: -len(scale) % 8]])
    x = every_value(dtype).repeat(len(scale), 1)
    if per == "channel":
        x, scale = x.t().contiguous(), scale.t()
    q, _ = kvq.quantize(x.to(device), scale.to(device), fp8_dtype=fp8)
    assert_same_bytes(q, oracle_codes(x, scale, fp8))


def assert_follows_reference(x, q, scale):
    expected = torch.empty_like(scale)
    matrix.find_scale(x, FORMATS[E4M3], expected)
    assert torch.equal(scale, expected)
    assert torch.equal(q.view(torch.uint8), FORMATS[E4M3].encode(x, scale))


@pytest.mark.gpu
@pytest.mark.sanitizer
@along
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", KERNEL_SHAPES, ids=str)
def test_every_block_shape_finds_the_maxima(shape, dtype, per):
    x = uneven(shape, dtype, "cuda")
    x[0, 0], x[-1, -1], x[-1, 0], x[1, shape[1] // 2] = 1e5, -2e5, float("inf"), 3e5
    q, scale = kvq.quantize(x, per=per)
    assert_follows_reference(x, q, scale)
    assert torch.equal(kvq.compute_scale(x, per=per), scale)
    assert torch.equal(kvq.dequantize(q, scale, dtype), (q.float() * scale).to(dtype))


@pytest.mark.gpu
@along
@pytest.mark.parametrize("columns", [4096, 1001, 8])
def test_more_than_2_to_the_31_elements(columns, per):
    x = huge_matrix(columns)
    q, scale = kvq.quantize(x, per=per)
    static, _ = kvq.quantize(x, scale)
    assert torch.equal(static.view(torch.uint8), q.view(torch.uint8))
    restored = kvq.dequantize(q, scale, x.dtype)
    assert torch.equal(kvq.fake_quantize(x, per=per), restored)

    # The rows repeat, so the last few million elements hold every column's maximum.
    tail = slice(-(2**22 // columns), None)
    scale = scale[tail] if per == "token" else scale
    assert_follows_reference(x[tail], q[tail], scale)
    assert torch.equal(restored[tail], (q[tail].float() * scale).to(x.dtype))


@pytest.mark.gpu
def test_rows_longer_than_2_to_the_31():
    x = huge_matrix(4096).view(1, -1).expand(2, -1)
    expected, expected_scale = kvq.quantize(x[0])
    q, scale = kvq.quantize(x, per="token")
    assert (scale == expected_scale).all()
    assert torch.equal(q[1].view(torch.int64), expected.view(torch.int64))


@along
@pytest.mark.parametrize("scale_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fp8", GPU_FORMATS, ids=str)
def test_a_dynamic_scale_is_positive_and_finite(device, fp8, scale_dtype, per):
    x = torch.tensor([[0, 0], [1e-37, 0], [float("nan"), float("inf")], [3e38, 1]], device=device)
    x = (x if per == "token" else x.t().contiguous()).bfloat16()
    q, scale = kvq.quantize(x, per=per, fp8_dtype=fp8, scale_dtype=scale_dtype)
    assert scale.dtype == scale_dtype
    assert ((scale > 0) & scale.isfinite()).all()
    assert_same_bytes(q, oracle_codes(x, scale.float(), fp8))


@along
def test_leading_dimensions_are_tokens(device, per):
    x = torch.randn(4, 3, 16, device=device).transpose(0, 1)
    q, scale = kvq.quantize(x, per=per)
    assert q.shape == x.shape
    assert_same_bytes(scale, oracle_scale(x.reshape(12, 16), per, 448))
    broadcasts = scale.view((3, 4, 1) if per == "token" else (1, 1, 16))
    assert_same_bytes(q, oracle_codes(x, broadcasts, E4M3))
    for given_scale in (scale, broadcasts):
        assert_same_bytes(kvq.quantize(x, given_scale, per=per)[0], q)
        assert torch.equal(kvq.dequantize(q, given_scale, x.dtype), q.float() * broadcasts)


@along
@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1, 8), (8, 1), (8,), ()], ids=str)
def test_degenerate_shapes_keep_their_scale_shape(device, shape, per):
    x = torch.randn(shape, device=device)
    q, scale = kvq.quantize(x, per=per)
    assert_same_bytes(scale, oracle_scale(matrix.as_matrix(x), per, 448))
    assert_same_bytes(kvq.dequantize(q, scale, x.dtype), kvq.fake_quantize(x, per=per))


def test_results_have_the_layouts_of_a_matrix_product(device):
    x, weight = uneven((48, 256), torch.bfloat16, device), uneven((64, 256), torch.bfloat16, device)
    a, a_scale = kvq.quantize(x, per="token")
    b, b_scale = kvq.quantize(weight.t(), per="channel")
    assert (a.stride(), b.stride()) == ((256, 1), (1, 256))
    assert (a_scale.shape, b_scale.shape) == ((48, 1), (1, 64))
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        product = torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)
    else:
        product = (a.float() * a_scale) @ (b.float() * b_scale)
    exact = x.float() @ weight.float().t()
    assert (product.float() - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, q, s: (x.int(), q, s), "x must be bfloat16, float16 or float32"),
        (lambda x, q, s: (x, q.view(torch.int8), s), "q must be FP8 or uint8"),
        (lambda x, q, s: (x, q[:2], s), r"q must have the shape of x: \[2, 6\]"),
        (lambda x, q, s: (x[:, :3], q[:, :3], s), "q must be contiguous or column-major"),
        (lambda x, q, s: (x, q, s.double()), "scale must be bfloat16, float16 or float32"),
        (
            lambda x, q, s: (x, q, s[:3]),
            r"\[1, columns\] of the matrix x: \[3, 1\] against \[4, 6\]",
        ),
        (lambda x, q, s: (x, q, s.flatten()), r"of the matrix x: \[4\] against"),
        (lambda x, q, s: (x[None], q[None], s), r"of the matrix x: \[4, 1\] against \[1, 4, 6\]"),
        (lambda x, q, s: (x, q, s[:1].expand(4, 1)), "scale is written, so it must be contiguous"),
    ],
)
def test_bad_arguments_are_named_before_any_write(device, change, message):
    x, scale = torch.randn(4, 6, device=device), torch.ones(4, 1, device=device)
    q = torch.full((4, 6), GUARD_BYTE, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=message):
        ops.quantize_dynamic(*change(x, q, scale))
    assert (q == GUARD_BYTE).all()
    assert (scale == 1).all()


def test_wrappers_name_bad_scales():
    x = torch.randn(4, 4)
    with pytest.raises(ValueError, match=r"a scale per token must be \[4, 1\], not \[1, 4\]"):
        kvq.quantize(x, torch.ones(1, 4), per="token")
    with pytest.raises(ValueError, match="per must be 'tensor', 'token' or 'channel'"):
        kvq.quantize(x, torch.ones(1), per="row")
    with pytest.raises(ValueError, match="scale_dtype must be bfloat16"):
        kvq.compute_scale(x, per="token", scale_dtype=torch.float64)
