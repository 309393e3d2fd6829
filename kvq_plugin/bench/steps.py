"""vLLM's decode and prefill rates with and without kvq, under its default compilation.

The model is half of Llama-8B, in layers and vocabulary, so that all contenders stay loaded on one
80 GB card and take turns. A step's parts keep their proportions.
"""

from collections.abc import Iterator

import torch

from kvq_plugin.bench.contenders import OURS, STOCK, Contender, decode, loaded, prefill
from kvq_plugin.bench.models import LLAMA_8B
from kvq_plugin.bench.results import KVQ, KVQ_PRECISE, VLLM, Throughput

HALF_MODEL = LLAMA_8B | {
    "num_hidden_layers": 16,
    "vocab_size": 64128,
    "max_position_embeddings": 17408,
}
WIDE_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}
LONG_BATCH = (32, 16384)  # requests, context
SHORT_BATCHES = ((1, 128), (128, 128), (256, 128))
PREFILLS = ((2, 0, 8192), (4, 4096, 4096), (8, 4096, 256))  # requests, cached tokens, new tokens
_LONG_CACHE_BYTES, _SHORT_CACHE_BYTES = 18 * 2**30, 5 * 2**30
_THREE_LONG_CACHES_BYTES = 100 * 2**30  # with their engines


def measure() -> Iterator[Throughput]:
    yield from _measure_model(is_wide=False)
    yield from _measure_model(is_wide=True)


def _measure_model(*, is_wide: bool) -> Iterator[Throughput]:
    long = {"kv_cache_memory_bytes": _LONG_CACHE_BYTES}
    contenders = {VLLM: Contender(STOCK, long), KVQ: Contender(OURS, long)}
    timed_long = [VLLM, KVQ]
    if not is_wide:
        has_room = torch.cuda.get_device_properties(0).total_memory > _THREE_LONG_CACHES_BYTES
        cache = long if has_room else {"kv_cache_memory_bytes": _SHORT_CACHE_BYTES}
        contenders[KVQ_PRECISE] = Contender(OURS, cache, is_shaped=True)
        timed_long += [KVQ_PRECISE] * has_room
    with loaded(HALF_MODEL | WIDE_HEADS if is_wide else HALF_MODEL, contenders) as engines:
        note = ", heads of 256" if is_wide else ""
        with_large_cache = {name: engines[name] for name in timed_long}
        yield decode(with_large_cache, *LONG_BATCH, note, required=1.5 if is_wide else 1.1)
        for batch in SHORT_BATCHES:
            yield decode(engines, *batch, note, required=1)
        for sizes in PREFILLS:
            yield prefill(engines, *sizes, note, required=1 if is_wide else 0.97)
