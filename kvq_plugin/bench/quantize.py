"""Static and dynamic per-tensor quantisation of bf16 matrices."""

from collections.abc import Iterator

import torch

from kvq_plugin.bench.peers import Kernel, Peers
from kvq_plugin.bench.results import KVQ, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.ops.matrices.quantize import per_tensor_quant_fp8

COLUMNS = 4096
ROWS = (1, 4, 16, 64, 256, 2048, 8192, 32768)


class QuantizeCase:
    def __init__(self, rows: int, is_static: bool) -> None:
        self.bytes_moved = rows * COLUMNS * 3
        self.sets = input_sets(self.bytes_moved)
        self._is_static = is_static
        self._inputs = torch.randn(self.sets, rows, COLUMNS, dtype=torch.bfloat16, device="cuda")
        self._outputs = torch.empty_like(self._inputs, dtype=torch.float8_e4m3fn)
        self._scale = torch.tensor([0.02], device="cuda")

    def call(self, quantize: Kernel) -> Call:
        return lambda index: quantize(
            self._inputs[index], self._outputs[index], self._scale, self._is_static
        )


def measure(peers: Peers, *, is_static: bool) -> Iterator[Measurement]:
    quantizers = {KVQ: per_tensor_quant_fp8, **peers.quantizers}
    suite = "static" if is_static else "dynamic"
    for rows in ROWS:
        case = QuantizeCase(rows, is_static)
        calls = {name: case.call(quantize) for name, quantize in quantizers.items()}
        timings = time_calls(calls, sets=case.sets, rows=rows)
        yield Measurement(suite, f"rows x {COLUMNS}", rows, case.bytes_moved, timings)
