"""Matrices in every layout, and scales by numpy, for the token, channel and FP4 tests."""

import numpy as np
import torch
from hypothesis import strategies as st

from support.tensors import FLOATS, clone_to, guarded, memory_of, spiky

PERS = ["tensor", "token", "channel"]
# Between them, these reach every block shape and loop of the matrix kernels.
KERNEL_SHAPES = [
    (5, 16),
    (3000, 8),
    (20001, 3),
    (9001, 128),
    (7, 4096),
    (300, 4096),
    (130, 1076),
    (5, 8200),
    (2, 16384),
    (3, 40000),
    (40, 33001),
    (2, 150000),
    (2, 150001),
]


@st.composite
def matrices(draw, dtypes=FLOATS):
    """Spiky values, often in a view with gaps, another order or an odd start."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = [
        draw(st.sampled_from([3, 8, 1, 2, 0, 33, 72])),
        draw(st.sampled_from([64, 8, 7, 1, 0, 264, 1076])),
    ]
    dtype = draw(st.sampled_from(dtypes))
    layout = {
        "order": draw(st.sampled_from([(0, 1), (0, 1), (1, 0)])),
        "padding": [draw(st.sampled_from([0, 0, 8, 1]))] * 2,
        "step": draw(st.sampled_from([1, 1, 1, 2])),
        "offset": draw(st.sampled_from([0, 0, 0, 1])),
    }
    return guarded(shape, dtype, **layout).copy_(spiky(shape, dtype))


def scale_shape(x, per):
    return {"tensor": (1,), "token": (len(x), 1), "channel": (1, x.shape[1])}[per]


def random_scale(x, per, dtype=torch.float32, step=1):
    shape = scale_shape(x, per)
    return guarded(shape, dtype, step=step).copy_(torch.exp2(torch.rand(shape) * 8 - 6))


def oracle_scale(x, per, largest, dtype=torch.float32, floor=None):
    values = np.abs(x.float().cpu().numpy())
    axis = {"tensor": None, "token": 1, "channel": 0}[per]
    amax = np.max(values, axis=axis, where=np.isfinite(values), initial=0)
    scale = np.maximum(amax / np.float32(largest), np.float32(floor or 1 / (largest * 512)))
    return torch.tensor(scale).reshape(scale_shape(x, per)).to(dtype)


def uneven(shape, dtype, device="cpu"):
    """Rows and columns of different sizes, so that a neighbour's scale would show."""
    rows, columns = (torch.exp2(torch.rand(size, device=device) * 6) for size in shape)
    return (torch.randn(shape, device=device) * rows[:, None] * columns).to(dtype)


def assert_op_fills(op, device, arguments, expected):
    """Run `op` on copies. `expected` maps positions to values; no other byte may change."""
    copies = [clone_to(one, device) if torch.is_tensor(one) else one for one in arguments]
    op(*copies)
    for position, values in expected.items():
        arguments[position].copy_(values)
    for copy, argument in zip(copies, arguments, strict=True):
        if torch.is_tensor(copy):
            assert torch.equal(memory_of(copy).cpu(), memory_of(argument))


def huge_matrix(columns):
    """Past 2^31 elements, with the largest in the last row."""
    block = uneven((2**21 // columns or 1, columns), torch.bfloat16, "cuda")
    x = block.repeat(2**31 // block.numel() + 2, 1)
    x[-1] *= 64
    return x
