"""The paths that a whole Hopper GPU never takes."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvq_plugin as kvq
from support import cards
from support.tensors import assert_same_bytes

pytestmark = pytest.mark.gpu

HERE = Path(__file__).parent
# Those whose launchers ask what the device has.
TESTS = [
    *(
        HERE / f"test_{name}.py"
        for name in ("quantize", "matrices", "shape_qk", "decode_attention", "decode_mla", "joined")
    ),
    *sorted(HERE.glob("test_kvq4_*.py")),
]


@functools.cache  # Torch's allocator goes on using its streams, so it must never be destroyed.
def green_context():
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


def launches_of_a_checked_quantize(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        found = kvq.quantize(x)
        torch.cuda.synchronize()
    for actual, expected in zip(found, kvq.quantize(x.cpu()), strict=True):
        assert_same_bytes(actual, expected)
    return sum("kvq::" in one.name for one in profile.events() if one.device_type.name == "CUDA")


@pytest.mark.parametrize("card", cards.CARDS)
def test_the_kernels_equal_their_references(card):
    selection = ["-m", "gpu", "-k", "not 2_to_the_31", f"--card={card}"]
    command = [sys.executable, "-m", "pytest", "-q", *selection, *TESTS]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]


def test_a_simulated_card_changes_the_path(request):
    x = torch.randn(512, 4096, device="cuda")
    try:
        for card, launches in (("no-cooperative-launch", 2), (None, 1)):
            cards.simulate(card)
            assert launches_of_a_checked_quantize(x) == launches
    finally:
        cards.simulate(request.config.getoption("--card"))


@pytest.mark.parametrize("rows", [16, 512, 7001])
def test_a_green_context_takes_two_launches_also_in_a_graph(rows):
    x, graph = torch.randn(rows, 4096, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    stream = green_context().Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert launches_of_a_checked_quantize(x) == 2
    with torch.cuda.graph(graph, stream=stream):
        captured = kvq.quantize(x)
    x *= 3
    graph.replay()
    for actual, expected in zip(captured, kvq.quantize(x), strict=True):
        assert_same_bytes(actual, expected)
