"""An engine's FP8 kernel on the older tokens, joined with the recent window."""

import pytest
import torch

from support.serving import Layer, plain_paged_kernel

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("rows", [6, 2])
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 12}, {"cap": 3.0, "sinks": True}], ids=str
)
def test_the_two_parts_give_what_kvqs_kernel_alone_would(device, rows, options):
    if "sinks" in options:
        options = options | {"sinks": torch.randn(6, device=device) + 3}
    layer = Layer(device, rows=rows, paged_kernel=plain_paged_kernel, **options)
    for place, (name, cached) in enumerate({"a": 0, "b": 6, "c": 230, "d": 0, "e": 50}.items()):
        layer.start(name, place, cached)
    layer.step(a=1, b=4, c=1, d=30, e=8)
    for _ in range(3):
        layer.step(a=3, b=1, c=8, d=1, e=2)
        layer.rewind("c", 5)
