"""The `precise` recipe's launch, beside the two that it replaces in vLLM: Q's cast and a write."""

from collections.abc import Callable, Iterator

import torch

from kvq_plugin.bench.peers import Peers
from kvq_plugin.bench.results import KVQ, VLLM, Measurement
from kvq_plugin.bench.timing import Call, input_sets, time_calls
from kvq_plugin.bench.write import TOKENS, WriteCase
from kvq_plugin.formats.fp8 import E4M3
from kvq_plugin.ops.cache.stats import WriteStats
from kvq_plugin.ops.cache.view import PagedCache
from kvq_plugin.shaping.op import write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables
from kvq_plugin.shaping.transform import Shaping

SUITE = "shape"
SHAPES = ((8, 64), (8, 128), (4, 256))
COLD_TOKENS = (1, 16, 64, 256)


def random_shaping(heads: int, head_size: int) -> Shaping:
    """It has every step and keeps attention as it is, but is fitted to nothing."""
    rotation = torch.linalg.qr(torch.randn(heads, 1, head_size, head_size)).Q
    gain = torch.exp2(torch.rand(heads, head_size) * 2 - 1)
    return Shaping(
        offset=torch.randn(heads, head_size),
        gain=torch.stack([1 / gain, gain], dim=1),
        mixing=rotation.repeat(1, 2, 1, 1).half().contiguous(),
        feedback=(torch.randn(heads, 2, head_size, head_size) / head_size).half(),
        key_scale=torch.tensor([0.25]),
    )


def measure(peers: Peers) -> Iterator[Measurement]:
    between = rest_of_a_layer()
    for heads, head_size in SHAPES:
        shaping = random_shaping(heads, head_size)
        # In a model, a layer's tables have left L2 by the time that it runs again.
        table_bytes = sum(table.nbytes for table in ShapingTables.of(shaping, "cpu"))
        tables = [ShapingTables.of(shaping, "cuda") for _ in range(input_sets(table_bytes))]
        for tokens in TOKENS:
            yield _measure_case(peers, WriteCase(heads, head_size, tokens), tables)
        for tokens in COLD_TOKENS:
            case = WriteCase(heads, head_size, tokens)
            yield _measure_case(peers, case, tables, between)


def rest_of_a_layer() -> Callable[[], None]:
    """Pushes data and instructions out of every cache, as a model does between two launches."""
    weights = torch.randn(24576, 4096, dtype=torch.bfloat16, device="cuda")
    small = torch.rand(2048, device="cuda")

    def run() -> None:
        torch.nn.functional.linear(weights[:1], weights)
        for other_kernel in (torch.erf, torch.lgamma, torch.sort, torch.neg):
            other_kernel(small)

    return run


def _measure_case(
    peers: Peers,
    case: WriteCase,
    tables: list[ShapingTables],
    between: Callable[[], None] | None = None,
) -> Measurement:
    _, tokens, heads, head_size = case.keys.shape
    stats, k_scale = WriteStats(heads, "cuda"), torch.tensor([0.25], device="cuda")

    def ours(index: int) -> None:
        rows = (case.queries[index], case.keys[index], case.values[index])
        cache = PagedCache(E4M3, case.packed[0], case.packed[1], k_scale, case.scales[1])
        write_shaped_kv(*rows, cache, case.slots[index], tables[index % len(tables)], stats=stats)

    def stock(index: int) -> None:
        query = case.queries[index].flatten(1)
        codes = query.new_empty(query.shape, dtype=E4M3.dtype)
        peers.quantizers[VLLM](query, codes, case.scales[0], True)
        case.call(peers.writers[VLLM], case.packed)(index)

    calls: dict[str, Call] = {KVQ: ours, VLLM: stock} if VLLM in peers.writers else {KVQ: ours}
    timings = time_calls(calls, sets=case.sets, rows=tokens, between=between)
    bytes_moved = case.bytes_moved + case.queries[0].numel() * 3
    shape = f"{heads}x{head_size}{', cold' if between else ''}"
    return Measurement(SUITE, shape, tokens, bytes_moved, timings)
