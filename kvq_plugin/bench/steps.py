"""vLLM's decode and prefill rates with and without kvq, under its default compilation.

The model is half of Llama-8B, in layers and vocabulary, so that all contenders stay loaded on one
80 GB card and take turns. A step's parts keep their proportions.
"""

from collections.abc import Iterator, Mapping

from kvq_plugin.bench.contenders import DEFAULT, STOCK, Contender, Engines, decode, loaded, prefill
from kvq_plugin.bench.models import LLAMA_8B
from kvq_plugin.bench.results import KVQ, VLLM, Throughput

HALF_MODEL = LLAMA_8B | {
    "num_hidden_layers": 16,
    "vocab_size": 64128,
    "max_position_embeddings": 66560,
}
WIDE_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}
LONG_BATCH = (32, 16384)  # requests, context
SHORT_BATCHES = ((1, 128), (256, 128))
# Requests, cached tokens and new tokens.
PREFILLS = ((2, 0, 8192), (1, 0, 65536), *((one, 32768, 256) for one in (1, 2, 4, 8)))
_ENGINE = {"kv_cache_memory_bytes": 18 * 2**30}


Targets = Mapping[tuple[int, int], float]  # for each batch, the share of stock's rate


def default_targets(*batches: tuple[int, int]) -> Targets:
    """On vLLM's default backend."""
    return {(requests, context): 1 if requests == 1 else 0.99 for requests, context in batches}


def decodes(engines: Engines, targets: Targets, note: str) -> Iterator[Throughput]:
    for batch, required in targets.items():
        starts = 1 if batch == LONG_BATCH else 4  # The host's noise is as long as a short step.
        yield decode(engines, *batch, note, required=required, starts=starts)


def measure() -> Iterator[Throughput]:
    contenders = {VLLM: Contender(STOCK, _ENGINE), KVQ: Contender(DEFAULT, _ENGINE, is_shaped=True)}
    for note, model in {"": HALF_MODEL, ", heads of 256": HALF_MODEL | WIDE_HEADS}.items():
        with loaded(model, contenders) as engines:
            yield from decodes(engines, default_targets(LONG_BATCH, *SHORT_BATCHES), note)
            for sizes in PREFILLS:
                yield prefill(engines, *sizes, note, required=0.96)
