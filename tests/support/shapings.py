"""A shaping and inputs on which the kernel must equal the reference byte for byte."""

import torch

from kvq_plugin.shaping.transform import Shaping


def exact_shaping(heads, head_size):
    """For `exact_rows`, none of its sums rounds, so the order of adding cannot matter."""

    def integers(*shape):
        return torch.randint(-1, 2, (heads, *shape)).float()

    return Shaping(
        offset=integers(head_size) / 2,
        gain=integers(2, head_size).exp2(),
        mixing=(integers(2, head_size, head_size) / 4).half(),
        feedback=integers(2, head_size, head_size).half(),
        key_scale=torch.ones(1),
    )


def exact_rows(*shape):
    return torch.randint(-32, 33, shape) / 8
