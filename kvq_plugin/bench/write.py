"""The KV write: bf16 K and V, sliced from a fused QKV tensor, into a large paged cache."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kvq_plugin.bench.peers import Kernel, Peers
from kvq_plugin.bench.results import KVQ, KVQ_STATS, SGLANG, Measurement
from kvq_plugin.bench.timing import SMALL_ROWS, Call, input_sets, time_calls
from kvq_plugin.ops.cache.op import write_kv
from kvq_plugin.ops.cache.stats import WriteStats

SHAPES = ((8, 128), (1, 128), (2, 64), (32, 128))
TOKENS = (1, 4, 16, 64, 256, 2048, 8192, 32768)
BLOCK_SIZE = 16
MAX_SLOTS, MAX_CACHE_BYTES = 2**20, 2**31


class WriteCase:
    def __init__(self, heads: int, head_size: int, tokens: int) -> None:
        self.bytes_moved = tokens * 2 * heads * head_size * 3
        self.sets = input_sets(self.bytes_moved)
        slots = min(MAX_SLOTS, MAX_CACHE_BYTES // (2 * heads * head_size))
        self.slots = [random_slots(tokens, slots) for _ in range(self.sets)]

        query_heads = min(4 * heads, 32)
        shape = (self.sets, tokens, query_heads + 2 * heads, head_size)
        qkv = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        self.queries, self.keys, self.values = qkv.split([query_heads, heads, heads], dim=2)
        self.scales = [torch.tensor([scale], device="cuda") for scale in (0.03, 0.02)]

        # One allocation in both engines' layouts: vLLM packs K and V, SGLang keeps them apart.
        memory = torch.empty(slots * heads * 2 * head_size, dtype=torch.uint8, device="cuda")
        self.packed = memory.view(-1, BLOCK_SIZE, heads, 2 * head_size).split(head_size, dim=-1)
        self.apart = memory.view(torch.float8_e4m3fn).view(2, slots, heads, head_size).unbind()

    def call(self, write: Kernel, caches: tuple[Tensor, ...]) -> Call:
        return lambda index: write(
            self.keys[index], self.values[index], *caches, self.slots[index], *self.scales
        )


def measure(peers: Peers) -> Iterator[Measurement]:
    for heads, head_size in SHAPES:
        for tokens in TOKENS:
            yield _measure_case(peers, heads, head_size, tokens)


def _measure_case(peers: Peers, heads: int, head_size: int, tokens: int) -> Measurement:
    case = WriteCase(heads, head_size, tokens)
    with_stats = partial(write_kv, stats=WriteStats(heads, "cuda"))
    writers: dict[str, Kernel] = {KVQ: write_kv, KVQ_STATS: with_stats, **peers.writers}
    calls = {
        name: case.call(write, case.apart if name == SGLANG else case.packed)
        for name, write in writers.items()
    }
    timings = time_calls(calls, sets=case.sets, rows=tokens)
    return Measurement("write", f"{heads}x{head_size}", tokens, case.bytes_moved, timings)


def random_slots(tokens: int, capacity: int) -> Tensor:
    """Scattered slots as in decoding; above SMALL_ROWS, whole pages as in a prefill."""
    run = 1 if tokens <= SMALL_ROWS else BLOCK_SIZE
    # Slot 0 is SGLang's padding.
    starts = (torch.randperm(capacity // run - 1, device="cuda")[: tokens // run] + 1) * run
    return (starts[:, None] + torch.arange(run, device="cuda")).flatten()
