"""A decode step's attention inside vLLM, over each of its small caches and ours.

Each time is of the backend's whole call. Ours include the cache's write and the window's. The model
has one layer, with Llama-8B's heads.
"""

from collections.abc import Iterator

from kvq_plugin.bench.contenders import OURS, STOCK, Contender, loaded
from kvq_plugin.bench.results import INT4, KVQ, KVQ4, NVFP4, VLLM, Measurement
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH

SUITE = "caches"
MODEL = HALF_MODEL | {
    "max_position_embeddings": 17408,
    "num_hidden_layers": 1,
    "intermediate_size": 256,
    "vocab_size": 1024,
}
_ENGINE = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31, "max_num_seqs": 32}
_FLASHINFER = _ENGINE | {"attention_backend": "FLASHINFER"}
CONTENDERS = {
    VLLM: Contender(STOCK, _FLASHINFER),
    NVFP4: Contender(STOCK, _FLASHINFER | {"kv_cache_dtype": "nvfp4"}),
    INT4: Contender(STOCK, _ENGINE | {"kv_cache_dtype": "int4_per_token_head"}),
    KVQ: Contender(OURS, _FLASHINFER, is_shaped=True),
    KVQ4: Contender(OURS, _FLASHINFER | {"kv_cache_dtype": "kvq4"}, is_shaped=True),
}
_FP8_TOKEN_BYTES = 2 * 8 * 128


def measure() -> Iterator[Measurement]:
    requests, context = LONG_BATCH
    rows, timings = requests * context, {}
    with loaded(MODEL, CONTENDERS) as engines:
        for name, engine in engines.items():
            engine("start_decoding", requests, context)
            timings[name] = engine("attention", rows)
    case = f"{requests} x {context:,}"
    yield Measurement(SUITE, "inside vLLM", rows, rows * _FP8_TOKEN_BYTES, timings, case)
