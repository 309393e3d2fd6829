"""vLLM's throughput over whole requests, with and without kvq, on Llama-8B's shapes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvq_plugin.bench.contenders import DEFAULT, STOCK, Contender, calls, in_turns, loaded
from kvq_plugin.bench.models import LLAMA_8B
from kvq_plugin.bench.results import KVQ, KVQ_POLLED, KVQ_PRECISE, VLLM, Throughput

POLLS_PER_SECOND = 10
# Requests, tokens in, tokens out.
SCENARIOS = {"batch 1": (1, 1, 256), "32 prompts of 4,096": (32, 4096, 16)}
GRAPHS_ONLY = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 32]}
TORCH_COMPILE = {"mode": 3, "cudagraph_capture_sizes": [1, 32]}
_ENGINE: dict[str, Any] = {
    "kv_cache_memory_bytes": 9 * 2**30,
    "max_model_len": 4352,
    "max_num_seqs": 32,
    "enable_prefix_caching": False,
}


def measure(*, is_precise: bool = False, is_compiled: bool = False) -> Iterator[Throughput]:
    arguments = _ENGINE | {"compilation_config": TORCH_COMPILE if is_compiled else GRAPHS_ONLY}
    contenders = {
        VLLM: Contender(STOCK, arguments),
        KVQ_PRECISE if is_precise else KVQ: Contender(DEFAULT, arguments, is_shaped=is_precise),
    }
    with loaded(LLAMA_8B, contenders) as engines:
        for scenario, sizes in SCENARIOS.items():
            runs = calls(engines, "complete", *sizes)
            if not is_precise:
                runs[KVQ_POLLED] = partial(engines[KVQ], "complete", *sizes, POLLS_PER_SECOND)
            yield Throughput(scenario + ", compiled" * is_compiled, in_turns(runs))
