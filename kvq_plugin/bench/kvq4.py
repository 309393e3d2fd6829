"""vLLM with a kvq4 cache against stock FP8 in the same memory, on the half model of `steps`."""

from collections.abc import Iterator

from kvq_plugin.bench.contenders import DEFAULT, STOCK, Contender, decode, loaded, prefill
from kvq_plugin.bench.results import KVQ4, VLLM, Throughput
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH, PREFILLS, SHORT_BATCHES

CACHE_GIB = 24  # under half of what the whole model leaves on an 80 GB card
BACKLOG = (384, 4096, 4096)  # requests, tokens in, tokens out: more than either cache holds
_ENGINE = {
    "kv_cache_memory_bytes": CACHE_GIB * 2**30,
    "max_num_seqs": None,  # vLLM's default, which kvq4 sizes its windows for
    "compilation_config": {"cudagraph_capture_sizes": [1, *range(32, BACKLOG[0] + 1, 32)]},
}
CONTENDERS = {
    VLLM: Contender(STOCK, _ENGINE),
    KVQ4: Contender(DEFAULT, _ENGINE | {"kv_cache_dtype": "kvq4"}, is_shaped=True),
}


def measure() -> Iterator[Throughput]:
    with loaded(HALF_MODEL, CONTENDERS) as engines:
        tokens = {name: [engine("capacity")] for name, engine in engines.items()}
        yield Throughput(f"capacity of {CACHE_GIB} GiB", tokens, required=1.8, unit="tokens")

        yield decode(engines, *LONG_BATCH, required=1.3)
        # One request's steps are so short that the host's noise exceeds this margin.
        yield decode(engines, *SHORT_BATCHES[0], required=0.98, starts=5)
        for sizes in PREFILLS:
            yield prefill(engines, *sizes, required=0.88)

        # Once, because it takes minutes.
        rates = {name: [round(engine("serve", *BACKLOG), 1)] for name, engine in engines.items()}
        scenario = "{} requests of {:,} in and {:,} out".format(*BACKLOG)
        yield Throughput(scenario, rates, required=1.6)
