"""SGLang's real pool class, with its stock `set_kv_buffer` and with kvq's."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch

from kvq_plugin.bench.peers import Kernel
from kvq_plugin.bench.results import KVQ, SGLANG, Measurement
from kvq_plugin.bench.timing import Call, time_calls
from kvq_plugin.bench.write import MAX_SLOTS, TOKENS, WriteCase

HEADS, HEAD_SIZE = 8, 128
SUITE = "SGLang pool"
WITH_SCALES, WITHOUT_SCALES = "with scales", "without scales"


def measure() -> Iterator[Measurement]:
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    from kvq_plugin.engines.sglang.writer import write_mha

    pool = MHATokenToKVPool(MAX_SLOTS, 1, torch.float8_e4m3fn, HEADS, HEAD_SIZE, 1, "cuda", False)
    stock = inspect.unwrap(MHATokenToKVPool.set_kv_buffer)
    writers = {KVQ: partial(write_mha, stock), SGLANG: stock}
    layer = SimpleNamespace(layer_id=0)

    def call(write: Kernel, case: WriteCase, scales: tuple[torch.Tensor, ...]) -> Call:
        return lambda i: write(pool, layer, case.slots[i], case.keys[i], case.values[i], *scales)

    # The stock write divides its inputs in place. Any scale but 1 would soon make them infinite.
    one = torch.ones((), device="cuda")
    for shape, scales in ((WITH_SCALES, (one, one)), (WITHOUT_SCALES, ())):
        for tokens in TOKENS:
            case = WriteCase(HEADS, HEAD_SIZE, tokens)
            calls = {name: call(write, case, scales) for name, write in writers.items()}
            timings = time_calls(calls, sets=case.sets, rows=tokens)
            yield Measurement(SUITE, shape, tokens, case.bytes_moved, timings)
