"""Quantising bf16 matrices per tensor, token and channel; dequantising; simulated FP8 and FP4."""

from collections.abc import Iterator

import torch
from torch import Tensor

import kvq_plugin.training  # noqa: F401  Defines the FP4 ops.
from kvq_plugin.bench.peers import Kernel, Peers
from kvq_plugin.bench.results import COMPILED, KVQ, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.formats.rounding import dynamic_scale, finite_magnitude
from kvq_plugin.ops.matrices.quantize import per_tensor_quant_fp8

TOKEN, CHANNEL = "per token", "per channel"
DEQUANTISE, FAKE, FP4, FP4_BACKWARD = "dequantise", "fake-quantise", "FP4", "FP4 backward"

COLUMNS = 4096
ROWS = (1, 4, 16, 64, 256, 2048, 8192, 32768)
TOKEN_WIDTHS = (1024, COLUMNS, 16384)
CHANNEL_VALUES = 2**27
CHANNEL_ROWS = (64, 32768, 2**20)  # wide, ordinary and tall
STREAMING_ROWS = (2048, 8192, 32768)

ops = torch.ops.kvq
BF16, FP8 = torch.bfloat16, E4M3.dtype


def _time(
    suite: str,
    shape: tuple[int, int],
    dtypes: tuple[torch.dtype, ...],
    kernels: dict[str, Kernel],
    label: str | None = None,
) -> Measurement:
    """Each kernel gets one random matrix of each dtype, and fills the last."""
    rows, columns = shape
    bytes_moved = rows * columns * sum(dtype.itemsize for dtype in dtypes)
    sets = input_sets(bytes_moved)
    operands = [torch.randn(sets, *shape, dtype=BF16, device="cuda").to(dtype) for dtype in dtypes]

    def call(kernel: Kernel) -> Call:
        return lambda index: kernel(*(operand[index] for operand in operands))

    calls = {name: call(kernel) for name, kernel in kernels.items()}
    # A few very long rows must not be timed as a small launch.
    timings = time_calls(calls, sets=sets, rows=max(rows, rows * columns // max(TOKEN_WIDTHS)))
    return Measurement(suite, label or f"rows x {columns}", rows, bytes_moved, timings)


def _scales(rows: int, columns: int = COLUMNS) -> tuple[Tensor, ...]:
    """Per tensor, per token and per channel."""
    shapes = ((1,), (rows, 1), (1, columns))
    return tuple(0.01 + 0.01 * torch.rand(shape, device="cuda") for shape in shapes)


def _with_scale(scale: Tensor, quantize: Kernel, *options: bool) -> Kernel:
    return lambda x, q: quantize(x, q, scale, *options)


def measure_tensors(peers: Peers, *, is_static: bool) -> Iterator[Measurement]:
    quantizers = {KVQ: per_tensor_quant_fp8, **peers.quantizers}
    scale = torch.tensor([0.02], device="cuda")
    kernels = {
        name: _with_scale(scale, quantize, is_static) for name, quantize in quantizers.items()
    }
    for rows in ROWS:
        yield _time("static" if is_static else "dynamic", (rows, COLUMNS), (BF16, FP8), kernels)


def measure_tokens(peers: Peers) -> Iterator[Measurement]:
    quantizers: dict[str, Kernel] = {KVQ: ops.quantize_dynamic.default, **peers.token_quantizers}
    for columns in TOKEN_WIDTHS:
        for rows in ROWS:
            _, scale, _ = _scales(rows)
            kernels = {name: _with_scale(scale, quantize) for name, quantize in quantizers.items()}
            yield _time(TOKEN, (rows, columns), (BF16, FP8), kernels)


def _channel_reference(x: Tensor, q: Tensor, scale: Tensor) -> None:
    found = dynamic_scale(finite_magnitude(x).amax(dim=0, keepdim=True), E4M3)
    scale.copy_(found)
    q.copy_(E4M3.encode(x, found))


def measure_channels() -> Iterator[Measurement]:
    compiled = torch.compile(_channel_reference, fullgraph=True, dynamic=False)
    for rows in CHANNEL_ROWS:
        shape = (rows, CHANNEL_VALUES // rows)
        *_, scale = _scales(*shape)
        kernels = {
            KVQ: _with_scale(scale, ops.quantize_dynamic),
            COMPILED: _with_scale(scale, compiled),
        }
        yield _time(CHANNEL, shape, (BF16, torch.uint8), kernels, f"{CHANNEL_VALUES:,} values")


def _fake_quantise(rows: int) -> Iterator[Measurement]:
    tensor, token, channel = _scales(rows)
    dequantise: dict[str, Kernel] = {
        KVQ: lambda q, x: ops.dequantize(q, tensor, x),
        "kvq per token": lambda q, x: ops.dequantize(q, token, x),
        "kvq per channel": lambda q, x: ops.dequantize(q, channel, x),
    }
    yield _time(DEQUANTISE, (rows, COLUMNS), (FP8, BF16), dequantise)
    fake: dict[str, Kernel] = {
        KVQ: lambda x, y: ops.fake_quantize(x, tensor, FP8, y),
        "kvq per channel": lambda x, y: ops.fake_quantize(x, channel, FP8, y),
        "kvq dynamic per token": lambda x, y: ops.fake_quantize_dynamic(x, token, FP8, y),
        "kvq through fp16": lambda x, y: ops.fake_quantize(x, tensor, torch.float16, y),
    }
    yield _time(FAKE, (rows, COLUMNS), (BF16, BF16), fake)


def _fp4(rows: int) -> Iterator[Measurement]:
    _, token, _ = _scales(rows)
    forward: dict[str, Kernel] = {
        KVQ: lambda x, y: ops.quantize_fp4(x, None, True, y),
        "kvq ties to even": lambda x, y: ops.quantize_fp4(x, None, False, y),
        "kvq dynamic per token": lambda x, y: ops.quantize_fp4_dynamic(x, token, True, y),
        "kvq DGE": lambda x, y: ops.fp4_dge(x, None, None, 5.0, 3.0, y),
    }
    yield _time(FP4, (rows, COLUMNS), (BF16, BF16), forward)
    backward: dict[str, Kernel] = {
        KVQ: lambda x, gradient, y: ops.fp4_dge(x, None, gradient, 5.0, 3.0, y),
        "kvq per token": lambda x, gradient, y: ops.fp4_dge(x, token, gradient, 5.0, 3.0, y),
    }
    yield _time(FP4_BACKWARD, (rows, COLUMNS), (BF16, BF16, BF16), backward)


def measure_fake_quantise() -> Iterator[Measurement]:
    return (measurement for rows in STREAMING_ROWS for measurement in _fake_quantise(rows))


def measure_fp4() -> Iterator[Measurement]:
    return (measurement for rows in STREAMING_ROWS for measurement in _fp4(rows))
