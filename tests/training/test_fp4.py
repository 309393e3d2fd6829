import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvq_plugin.formats.rounding import narrow
from kvq_plugin.training import fake_quantize_fp4, fp4_dge_derivative, quantize_fp4
from support.matrices import PERS, huge_matrix, matrices, oracle_scale, random_scale, uneven
from support.tensors import FLOATS, assert_same_bytes, clone_to, every_value, many_scales, spiky

GRID = np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
MIDPOINTS = (GRID[1:] + GRID[:-1]) / 2
each_rule = pytest.mark.parametrize("ties", ["up", "even"])
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def hard_values(dtype):
    """`every_value`, and each grid point and midpoint with its neighbours."""
    edges = torch.tensor([*GRID, *MIDPOINTS], dtype=dtype)
    beside = [edges.nextafter(torch.full_like(edges, bound)) for bound in (-9, 9)]
    return torch.cat([every_value(dtype), edges, *beside, edges[:1]])


def quotients(x, scale):
    with np.errstate(all="ignore"):
        return x.detach().float().cpu().numpy() / scale.float().cpu().numpy()


def oracle_rounding(x, scale, ties):
    """By ml_dtypes for "even", and by search for "up"."""
    values = quotients(x, scale)
    with np.errstate(all="ignore"):
        if ties == "even":
            rounded = values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        else:
            rounded = np.copysign(GRID[np.searchsorted(MIDPOINTS, values, side="right")], values)
        rounded = np.where(np.isnan(values), np.nan, rounded.astype(np.float32))
        return narrow(torch.from_numpy(rounded * scale.float().numpy()), x.dtype)


def oracle_derivative(x, scale, k, clamp_max):
    """The definition, in float64."""
    with np.errstate(all="ignore"):
        values = quotients(x, scale).astype(np.float64)
        index = (np.searchsorted(GRID, values, side="right") - 1).clip(0, len(GRID) - 2)
        distance = np.abs(2 * (values - GRID[index]) / np.diff(GRID)[index] - 1)
        slope = np.minimum(distance ** (1 / k - 1) / k, clamp_max)
    return torch.from_numpy(np.select([np.isnan(values), np.abs(values) > 6], [np.nan, 0], slope))


def assert_within_tolerance(actual, exact):
    """docs/reference/training.md: 1e-5 in fp32, and then one rounding to the dtype."""
    limits = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.cpu().double(),
        exact,
        rtol=1e-5 + limits.eps / 2,
        atol=limits.tiny * limits.eps,
        equal_nan=True,
    )


@each_rule
@each_float
def test_every_value_rounds(device, dtype, ties):
    x = hard_values(dtype)
    assert_same_bytes(
        quantize_fp4(x.to(device), ties=ties), oracle_rounding(x, torch.ones(1), ties)
    )


def test_ties_saturation_and_nan(device):
    x = torch.tensor([2.5, -2.5, 0.25, 5, -5, 7, -math.inf, math.nan], device=device)
    for ties, expected in (("up", [3, -2, 0.5, 6, -4, 6, -6]), ("even", [2, -2, 0, 4, -4, 6, -6])):
        *numbers, last = quantize_fp4(x, ties=ties).tolist()
        assert numbers == expected
        assert math.isnan(last)


@each_rule
@each_float
def test_every_value_rounds_at_many_scales(device, dtype, ties):
    scale = many_scales()[:: 1 if device == "cuda" else 40, None]
    x = every_value(dtype).repeat(len(scale), 1)
    y = fake_quantize_fp4(x.to(device), scale.to(device), ties=ties)
    assert_same_bytes(y, oracle_rounding(x, scale, ties))


@pytest.mark.parametrize(("k", "clamp_max"), [(5, 3), (1, 3), (2, 0.25), (10, 1e4)])
@each_float
def test_derivative_of_every_value(device, dtype, k, clamp_max):
    x = torch.cat([hard_values(dtype), (torch.rand(2**14) * 14 - 7).to(dtype)])
    exact = oracle_derivative(x, torch.ones(1), k, clamp_max)
    assert_within_tolerance(fp4_dge_derivative(x.to(device), k, clamp_max), exact)


def test_derivative_is_exact_on_grid_points_midpoints_and_outside(device):
    for points, expected in ((GRID, 0.2), (MIDPOINTS, 3), ([6.001, -7, math.inf], 0)):
        x = torch.tensor(points, dtype=torch.float32, device=device)
        assert torch.equal(fp4_dge_derivative(x, 5, 3), torch.full_like(x, expected))


@pytest.mark.sanitizer
@settings(max_examples=100)
@given(
    matrices(),
    st.sampled_from([*PERS, None]),
    st.booleans(),
    st.sampled_from(["up", "even"]),
    st.sampled_from(["dense", "transposed", "expanded"]),
)
def test_forward_and_backward_in_any_layout(device, x, per, is_static, ties, gradient_layout):
    if per is None:
        scale, given_scale = torch.ones(1), None
    elif is_static:
        scale = random_scale(x, per, x.dtype)
        given_scale = scale.to(device)
    else:
        scale, given_scale = oracle_scale(x, per, 6, floor=2**-50), None
    gradient = {
        "dense": torch.randn(x.shape).to(x.dtype),
        "transposed": torch.randn(x.shape[::-1]).to(x.dtype).t(),
        "expanded": torch.randn(1).to(x.dtype).expand(x.shape),
    }[gradient_layout]

    leaf = clone_to(x, device).requires_grad_()
    y = fake_quantize_fp4(leaf, given_scale, per=per, ties=ties, k=3, clamp_max=2)
    assert_same_bytes(y.detach(), oracle_rounding(x, scale, ties))
    y.backward(clone_to(gradient, device))
    assert_within_tolerance(leaf.grad, oracle_derivative(x, scale, 3, 2) * gradient.double())


def test_the_largest_value_of_a_token_keeps_its_gradient(device):
    """Its quotient must not round to more than 6, where the derivative is 0."""
    x = torch.exp2(torch.rand(2**16, 1, device=device) * 60 - 30).requires_grad_()
    fake_quantize_fp4(x, per="token").sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 0.2))


@pytest.mark.parametrize("per", PERS)
def test_tiny_and_zero_tensors_lose_nothing_to_the_scale(device, per):
    x = uneven((6, 16), torch.float32, device).view(2, 3, 16)
    assert torch.equal(
        fake_quantize_fp4(x * 2**-30, per=per), fake_quantize_fp4(x, per=per) * 2**-30
    )
    assert not fake_quantize_fp4(x * 0, per=per).any()


def test_compiles_forward_and_backward(device):
    def rounded(x):
        return fake_quantize_fp4(x, per="token") + quantize_fp4(x.detach())

    results = []
    x = spiky((2, 3, 16), torch.float32).to(device).requires_grad_()
    for function in (torch.compile(rounded, fullgraph=True, backend="aot_eager"), rounded):
        y = function(x)
        results.append([y, *torch.autograd.grad(y.sum(), x)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("per", "columns"), [(None, 4096), (None, 1001), ("token", 4096)])
def test_more_than_2_to_the_31_elements(per, columns):
    x = huge_matrix(columns).div_(64).requires_grad_()
    y = fake_quantize_fp4(x, per=per)
    y.backward(x.detach())
    tail = x.detach()[-64:].cpu()
    scale = oracle_scale(tail, per, 6) if per else torch.ones(1)
    assert_same_bytes(y.detach()[-64:], oracle_rounding(tail, scale, "up"))
    assert_within_tolerance(x.grad[-64:], oracle_derivative(tail, scale, 5, 3) * tail.double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize_fp4(x, ties="down"), "ties must be 'up' or 'even'"),
        (lambda x: quantize_fp4(x.double()), "x must be bfloat16, float16 or float32"),
        (lambda x: fp4_dge_derivative(x.int(), 5, 3), "x must be bfloat16, float16 or float32"),
        (lambda x: fp4_dge_derivative(x, 0, 3), "k must be positive and finite"),
        (lambda x: fp4_dge_derivative(x, 5, math.nan), "clamp_max must be positive"),
        (lambda x: fake_quantize_fp4(x, k=math.inf), "k must be positive and finite"),
        (lambda x: fake_quantize_fp4(x, per="row"), "per must be"),
        (lambda x: torch.ops.kvq.fp4_dge(x, None, x[:1], 5, 3, x), "gradient must have the shape"),
        (
            lambda x: torch.ops.kvq.fp4_dge(x, None, x.half(), 5, 3, x),
            "gradient must have the dtype",
        ),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(4, 4, device=device))
