import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvq_plugin as kvq
from kvq_plugin.formats.rounding import narrow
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
    FNUZ,
    GPU_FORMATS,
    ORACLE_TYPES,
    assert_same_bytes,
    every_value,
    guarded,
    many_scales,
)

THROUGH = [*GPU_FORMATS, torch.float16]


def oracle(x, scale, through, dtype):
    scale, largest = scale.float().numpy(), torch.finfo(through).max
    with np.errstate(all="ignore"):
        scaled = np.clip(x.float().numpy() / scale, -largest, largest)
        rounded = scaled.astype(ORACLE_TYPES.get(through, np.float16)).astype(np.float32)
        return narrow(torch.from_numpy(rounded * scale), dtype)


@pytest.mark.sanitizer
@settings(max_examples=100)
@given(
    matrices(),
    st.sampled_from(PERS),
    st.sampled_from(["dynamic", "static", "unscaled"]),
    st.sampled_from(THROUGH),
    st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    st.sampled_from([(0, 1), (1, 0)]),
)
def test_any_layout_scale_and_dtype(device, x, per, mode, through, dtypes, order):
    dtype, scale_dtype = dtypes
    y = guarded(x.shape, dtype, order=order)
    if mode == "dynamic":
        found = oracle_scale(x, per, torch.finfo(through).max, scale_dtype)
        op, scale = torch.ops.kvq.fake_quantize_dynamic, guarded(scale_shape(x, per), scale_dtype)
        expected = {1: found, 3: oracle(x, found, through, dtype)}
    else:
        op = torch.ops.kvq.fake_quantize
        scale = random_scale(x, per, scale_dtype) if mode == "static" else None
        expected = {3: oracle(x, torch.ones(1) if scale is None else scale, through, dtype)}
    assert_op_fills(op, device, [x, scale, through, y], expected)


@pytest.mark.parametrize("through", THROUGH, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_value_rounds_at_many_scales(device, dtype, through):
    scale = many_scales()[:: 1 if device == "cuda" else 40, None]
    x = every_value(dtype).repeat(len(scale), 1)
    y = kvq.fake_quantize(x.to(device), scale.to(device), through=through, dtype=torch.float32)
    assert_same_bytes(y, oracle(x, scale, through, torch.float32))
    unscaled = kvq.fake_quantize(x[0].to(device), through=through)
    assert_same_bytes(unscaled, oracle(x[0], torch.ones(1), through, dtype))


@pytest.mark.parametrize("per", PERS)
@pytest.mark.parametrize("fp8", [E4M3, FNUZ], ids=str)
def test_equals_quantize_then_dequantize(fp8, per):
    x = uneven((12, 40), torch.bfloat16).view(3, 4, 40)
    expected = kvq.dequantize(*kvq.quantize(x, per=per, fp8_dtype=fp8), x.dtype)
    assert_same_bytes(kvq.fake_quantize(x, per=per, through=fp8), expected)


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("per", PERS)
@pytest.mark.parametrize("shape", KERNEL_SHAPES, ids=str)
def test_every_block_shape(shape, per):
    x = uneven(shape, torch.float16, "cuda")
    expected = kvq.dequantize(*kvq.quantize(x, per=per), x.dtype)
    assert torch.equal(kvq.fake_quantize(x, per=per), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("start", [0, 1], ids=["vectors", "elements"])
def test_more_than_2_to_the_31_elements_under_one_scale(start):
    x = huge_matrix(4096).flatten()[start:]
    expected = kvq.dequantize(*kvq.quantize(x), x.dtype)
    assert torch.equal(kvq.fake_quantize(x, per="tensor"), expected)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("per", [None, *PERS])
def test_gradients_pass_straight_through(device, per, shape):
    x = (torch.randn(shape, device=device) * 1000).bfloat16().requires_grad_()
    y = kvq.fake_quantize(x, per=per, dtype=torch.float32)
    assert (y.shape, y.dtype) == (x.shape, torch.float32)
    gradient = torch.randn_like(y)
    y.mul_(2).backward(gradient)
    assert torch.equal(x.grad, (2 * gradient).bfloat16())


def test_a_scale_gets_no_gradient():
    scale = torch.ones(1, requires_grad=True)
    assert not kvq.fake_quantize(torch.randn(4), scale).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"through": torch.bfloat16}, "through must be float16 or FP8"),
        ({"dtype": E4M3}, "dtype must be bfloat16"),
        ({"scale": 0.5}, "scale must be a tensor, not float"),
        ({"per": "block"}, "per must be"),
        ({"scale": torch.ones(4, 4)}, r"scale must have 1 element, or be \[rows, 1\]"),
        ({"scale": torch.ones(4, 1), "per": "channel"}, "a scale per channel must be"),
    ],
)
def test_bad_arguments_are_named(device, options, message):
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    with pytest.raises(ValueError, match=message):
        kvq.fake_quantize(torch.randn(4, 4, device=device), **options)
