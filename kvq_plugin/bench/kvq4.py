"""vLLM with a kvq4 cache against stock FP8 in the same memory, on the half model of `steps`."""

from collections.abc import Iterator

from kvq_plugin.bench.contenders import (
    DEFAULT,
    STOCK,
    Contender,
    Engines,
    decode,
    decode_rates,
    loaded,
    prefill,
)
from kvq_plugin.bench.results import KVQ4, VLLM, Throughput
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH, PREFILLS, SHORT_BATCHES

CACHE_GIB = 24  # under half of what the whole model leaves on an 80 GB card
SMALL_CACHE_GIB = 10
BACKLOG = (320, 2048, 2048)  # requests, tokens in, tokens out: more than either small cache holds
FULL_CONTEXT, _DECODED_TOKENS = 4096, 512
_ENGINE = {
    "max_num_seqs": None,  # vLLM's default, which kvq4 sizes its windows for
    "compilation_config": {"cudagraph_capture_sizes": [1, *range(32, BACKLOG[0] + 1, 32)]},
}


def contenders(cache_gib: int) -> dict[str, Contender]:
    engine = _ENGINE | {"kv_cache_memory_bytes": cache_gib * 2**30}
    return {
        VLLM: Contender(STOCK, engine),
        KVQ4: Contender(DEFAULT, engine | {"kv_cache_dtype": "kvq4"}, is_shaped=True),
    }


def measure() -> Iterator[Throughput]:
    with loaded(HALF_MODEL, contenders(CACHE_GIB)) as engines:
        tokens = {name: [engine("capacity")] for name, engine in engines.items()}
        yield Throughput(f"capacity of {CACHE_GIB} GiB", tokens, required=1.8, unit="tokens")

        yield decode(engines, *LONG_BATCH, required=1.3)
        # One request's steps are so short that the host's noise exceeds this margin.
        yield decode(engines, *SHORT_BATCHES[0], required=0.98, starts=5)
        for sizes in PREFILLS:
            yield prefill(engines, *sizes, required=0.88)
    with loaded(HALF_MODEL, contenders(SMALL_CACHE_GIB)) as engines:
        yield full_cache(engines)
        yield backlog(engines)


def full_cache(engines: Engines) -> Throughput:
    """Each engine decodes as many requests as it has room for."""
    each = FULL_CONTEXT + _DECODED_TOKENS
    requests = {name: engine("capacity") // each for name, engine in engines.items()}
    rates = decode_rates(engines, requests, FULL_CONTEXT)
    scenario = f"decode, as many of {FULL_CONTEXT:,} as fit in {SMALL_CACHE_GIB} GiB"
    return Throughput(scenario, rates, required=1.6)


def backlog(engines: Engines) -> Throughput:
    """Once, because it takes minutes."""
    rates = {name: [round(engine("serve", *BACKLOG), 1)] for name, engine in engines.items()}
    scenario = "{} requests of {:,} in and {:,} out, in {} GiB".format(*BACKLOG, SMALL_CACHE_GIB)
    return Throughput(scenario, rates, required=1.6)
