"""The op: its reference against the published arithmetic, and its kernel against the reference."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvq_plugin.ops import kernels
from kvq_plugin.training.adamw_reference import Moments, Rule, step_groups
from kvq_plugin.training.adamw_state import new_state
from support.tensors import FLOATS, assert_same_bytes, clone_to, guarded, memory_of, spiky

OP = torch.ops.kvq.adamw_step.default
RULE = Rule(lr=1e-2, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, coat=False)
both_arithmetics = pytest.mark.parametrize("coat", [False, True], ids=["dithered", "coat"])


def tensors_of(param, coat=False):
    """A parameter, a gradient and new moments, in the op's order. Codes are plain bytes."""
    moments = list(new_state(param, coat).values())[1:]
    moments = [one.view(torch.uint8) if one.itemsize == 1 else one for one in moments]
    return [param, torch.randn_like(param), *moments]


def arguments_of(rows, steps, rule=RULE):
    return [torch.tensor(steps), *map(list, zip(*rows, strict=True)), *rule]


def test_coat_is_the_published_arithmetic(device):
    """Numpy and ml_dtypes share no code with torch."""
    row = tensors_of(torch.randn(5, 128, device=device), coat=True)
    f = np.float32
    p, m, v = row[0].cpu().numpy().copy(), f(0), f(0)

    def requantised(x):
        scale = (abs(x).max(axis=1, keepdims=True) + f(1e-20)) / f(448)
        return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(f) * scale

    for t in range(1, 30):
        g = row[1].copy_(torch.randn(5, 128) * torch.randn(128).exp()).cpu().numpy()
        OP(*arguments_of([row], [t], RULE._replace(coat=True)))
        m, v = f(0.9) * m + f(1 - 0.9) * g, f(0.999) * v + f(1 - 0.999) * g * g
        denominator = (np.sqrt(v) / f((1 - 0.999**t) ** 0.5) + f(1e-8)) * f(1 - 0.9**t)
        p = p - f(1e-2) * (m / denominator + f(0.1) * p)
        m, v = requantised(m), requantised(v)
        assert_same_bytes(row[0], torch.from_numpy(p))


GRADIENTS = {
    "normal": lambda size: torch.randn(size),
    "uneven": lambda size: torch.randn(size) * (4 * torch.randn(size)).exp() * 1e-4,
    "sparse": lambda size: torch.randn(size) * (torch.rand(size) < 0.02),
    "zero": lambda size: -torch.zeros(size),
    "tiny": lambda size: torch.randn(size) * 1e-20,
    "spiky": lambda size: spiky((size,), torch.float32),
    "any bits": lambda size: torch.randint(-(2**31), 2**31, (size,)).int().view(torch.float32),
}
rules = st.builds(
    Rule,
    lr=st.sampled_from([1e-3, 1.0, 0.0]),
    beta1=st.sampled_from([0.9, 0.0, 0.99]),
    beta2=st.sampled_from([0.999, 0.95, 0.0, 1 - 1e-9]),
    eps=st.sampled_from([1e-8, 1e-18, 0.0]),
    weight_decay=st.sampled_from([0.0, 0.1]),
    coat=st.booleans(),
)
layouts = st.tuples(
    st.sampled_from([512, 1, 0, 7, 128, 129, 1076, 2048, 4099]),
    st.sampled_from(FLOATS),
    st.sampled_from([None, None, None, *range(6)]),  # which tensor starts at an odd element
)


@pytest.mark.gpu
@pytest.mark.sanitizer
@settings(max_examples=60)
@given(
    st.lists(layouts, min_size=1, max_size=3),
    st.lists(st.sampled_from(list(GRADIENTS)), min_size=2, max_size=3),
    rules,
    st.sampled_from([1, 1000, 2**33]),
)
def test_kernel_matches_the_reference_and_changes_nothing_else(layouts, kinds, rule, first_step):
    torch.manual_seed(0)
    rows = [
        [
            guarded(one.shape, one.dtype, offset=int(index == odd)).copy_(one)
            for index, one in enumerate(tensors_of(torch.randn(size).to(dtype), rule.coat))
        ]
        for size, dtype, odd in layouts
    ]
    gpu_rows = [[clone_to(one, "cuda") for one in row] for row in rows]
    for step, kind in enumerate(kinds, first_step):
        for row, gpu_row in zip(rows, gpu_rows, strict=True):
            gpu_row[1].copy_(row[1].copy_(GRADIENTS[kind](len(row[1]))))
        for each in (rows, gpu_rows):
            OP(*arguments_of(each, [step + index for index in range(len(rows))], rule))
    for row, gpu_row in zip(rows, gpu_rows, strict=True):
        for expected, actual in zip(row, gpu_row, strict=True):
            assert_same_bytes(memory_of(actual), memory_of(expected))


@pytest.mark.gpu
@both_arithmetics
@pytest.mark.parametrize("eps", [1e-8, 1e-18])
def test_divisions_and_roots_are_exact_at_every_magnitude(coat, eps):
    """From a parameter of 0 at lr 1, every bit of the update shows."""
    size, rule = 2**24, RULE._replace(lr=1.0, eps=eps, coat=coat)
    magnitudes = torch.linspace(-140, 66, size, device="cuda").exp2()
    actual = tensors_of(torch.zeros(size, device="cuda"), coat)
    for step in (1, 2, 3):
        actual[0].zero_()
        actual[1].normal_().mul_(magnitudes)
        param, grad, *moments = expected = [one.clone() for one in actual]
        OP(*arguments_of([actual], [step], rule))
        step_groups(param, grad, Moments(*moments), step, rule, slice(0, size // 128))
        for ours, theirs in zip(actual, expected, strict=True):
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_more_tensors_than_one_launch_holds():
    sizes = [1 + index * 37 % 2500 for index in range(400)]
    rows = [tensors_of(torch.randn(size)) for size in sizes]
    gpu_rows = [[one.cuda() for one in row] for row in rows]
    for each in (rows, gpu_rows):
        OP(*arguments_of(each, sizes))
    for expected, actual in zip(zip(*rows, strict=True), zip(*gpu_rows, strict=True), strict=True):
        assert_same_bytes(torch.cat(actual), torch.cat(expected))


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    size = 2**31 + 5000
    if torch.cuda.mem_get_info()[0] < 7 * size:
        pytest.skip("needs 15 GB of GPU memory")
    row = tensors_of(torch.ones(size, dtype=torch.bfloat16, device="cuda"))
    # The reference is given only the ends, so that it need not hold a second copy.
    for step, first in ((1, 0), (2, 2**31 - 4096)):
        ends = [
            one[first // 128 :][:80] if one.itemsize == 4 else one[first:][:10240] for one in row
        ]
        before = [one.clone() for one in ends]
        OP(*arguments_of([row], [step]))
        after = [one.clone() for one in ends]
        assert not torch.equal(after[0][-100:], before[0][-100:])
        for end, old in zip(ends, before, strict=True):
            end.copy_(old)
        groups = slice(first // 128, first // 128 + 80)
        step_groups(*row[:2], Moments(*row[2:]), step, RULE, groups)
        for actual, expected in zip(after, ends, strict=True):
            assert_same_bytes(actual, expected)


@both_arithmetics
def test_opcheck(device, coat):
    rows = [tensors_of(torch.randn(size, device=device), coat) for size in (3, 200)]
    results = torch.library.opcheck(OP, tuple(arguments_of(rows, [1, 5], RULE._replace(coat=coat))))
    assert set(results.values()) == {"SUCCESS"}


def test_a_long_tensor_is_stepped_as_if_in_one_piece():
    param, grad, *moments = expected = tensors_of(torch.randn(2**18 + 300))
    actual = [one.clone() for one in expected]
    OP(*arguments_of([actual], [1]))
    step_groups(param, grad, Moments(*moments), 1, RULE, slice(0, 2**12))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bytes(ours, theirs)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda steps: steps.int(), "steps must be a contiguous int64 vector on the CPU"),
        (0, lambda steps: steps - 1, "steps must be at least 1"),
        (0, lambda steps: steps[:1], "one tensor for each of the 1 steps"),
        (1, lambda param: param.double(), "params must be bfloat16, float16 or float32"),
        (1, lambda param: param.T, r"params\[1\] must be contiguous"),
        (2, lambda grad: grad.half(), r"grads\[1\] must be .*, not"),
        (2, lambda grad: grad[1:], r"grads\[1\] must have 200 elements, not shape \[9, 20\]"),
        (3, lambda codes: codes.view(torch.float8_e5m2), r"exp_avgs\[1\] must be .*e4m3fn"),
        (4, lambda scales: scales[:1], r"exp_avg_scales\[1\] must have 2 elements"),
        (5, lambda codes: codes.view(torch.float8_e4m3fn), r"exp_avg_sqs\[1\] must be .*, not"),
        (6, lambda grids: grids.float(), r"exp_avg_sq_scales\[1\] must be .*, not"),
        (6, lambda grids: grids.cpu() if grids.is_cuda else grids.to("meta"), "same device"),
        (7, lambda _: float("nan"), "lr must be finite and at least 0"),
        (9, lambda _: 1.0, "beta2 must be at least 0 and below 1"),
    ],
)
def test_bad_arguments_change_nothing(device, position, spoil, message):
    rows = [tensors_of(torch.randn(10, 20, device=device)) for _ in range(2)]
    before = rows[0][0].clone()
    arguments = arguments_of(rows, [2, 1])
    if isinstance(arguments[position], list):
        arguments[position][1] = spoil(arguments[position][1])
    else:
        arguments[position] = spoil(arguments[position])
    with pytest.raises(ValueError, match=message):
        OP(*arguments)
    assert torch.equal(rows[0][0], before)


@pytest.mark.skipif(kernels.library_path() is None, reason="built without kernels")
def test_registers_a_kernel():
    assert torch._C._dispatch_has_kernel_for_dispatch_key("kvq::adamw_step", "CUDA")
