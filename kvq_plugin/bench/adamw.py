"""A whole `optimizer.step()`, against torch's fused AdamW and torchao's FP8 AdamW."""

import importlib.util
import math
from collections.abc import Callable, Iterator

import torch

from kvq_plugin.bench.results import KVQ, Measurement
from kvq_plugin.bench.timing import REPLAYS, summarise, time_once
from kvq_plugin.training.adamw import FP8AdamW
from kvq_plugin.training.adamw_moments import group_count

SUITE = "AdamW"
KVQ_COAT = "kvq, COAT's arithmetic"
TORCH_FUSED = "torch, fused"
TORCHAO = "torchao FP8"

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16"}
STEPS = 4

Shapes = list[tuple[int, ...]]
Contenders = dict[str, Callable[..., torch.optim.Optimizer]]


def measure() -> Iterator[Measurement]:
    contenders: Contenders = {
        KVQ: FP8AdamW,
        KVQ_COAT: lambda params: FP8AdamW(params, arithmetic="coat"),
        TORCH_FUSED: lambda params: torch.optim.AdamW(params, fused=True),
    }
    torchao: Contenders = {}
    if importlib.util.find_spec("torchao"):
        torchao[TORCHAO] = importlib.import_module("torchao.optim").AdamWFp8
    # torchao's launch overhead for each tensor is large, so only large tensors show its kernel.
    for dtype in DTYPES:
        yield _measure_case("2 tensors", [(65536, 4096)] * 2, dtype, contenders | torchao)
    yield _measure_case("32 tensors", [(1024, 4096)] * 32, torch.float32, contenders | torchao)
    # torchao would compile a kernel for each of these shapes.
    yield _measure_case("GPT-2 medium", _gpt2_medium(), torch.float32, contenders)


def _gpt2_medium() -> Shapes:
    """292 tensors. Two in three are vectors, which cost the host as much as a matrix does."""
    width, layers, vocabulary, positions = 1024, 24, 50257, 1024
    norm: Shapes = [(width,), (width,)]
    block = 2 * norm
    for outputs, inputs in ((3, 1), (1, 1), (4, 1), (1, 4)):
        block += [(outputs * width, inputs * width), (outputs * width,)]
    return [(vocabulary, width), (positions, width), *layers * block, *norm]


def _measure_case(
    label: str, shapes: Shapes, dtype: torch.dtype, contenders: Contenders
) -> Measurement:
    params = [torch.nn.Parameter(torch.randn(one, dtype=dtype, device="cuda")) for one in shapes]
    optimizers = {name: make(params) for name, make in contenders.items()}
    for _ in range(2):  # Allocates the state, and lets peers compile.
        for param in params:
            param.grad = torch.randn_like(param)
        for optimizer in optimizers.values():
            optimizer.step()
    samples: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(REPLAYS):
        for name, optimizer in optimizers.items():
            # No graph: a step that the host cannot issue fast enough must show as slow.
            samples[name].append(time_once(optimizer.step, STEPS))

    sizes, columns = [math.prod(shape) for shape in shapes], shapes[0][-1]
    # A parameter is read and written, as are two codes and two scales; a gradient is read.
    bytes_moved = sum(size * (3 * dtype.itemsize + 4) + group_count(size) * 16 for size in sizes)
    shape = f"{DTYPES[dtype]}, rows x {columns}, {label}"
    timings = {name: summarise(values) for name, values in samples.items()}
    return Measurement(SUITE, shape, sum(sizes) // columns, bytes_moved, timings)
