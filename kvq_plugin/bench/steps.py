"""vLLM's decode and prefill rates with and without kvq, under its default compilation.

The model is half of Llama-8B, in layers and vocabulary, so that all contenders stay loaded on one
80 GB card and take turns. A step's parts keep their proportions.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvq_plugin.bench.engine import EngineProcess, started
from kvq_plugin.bench.results import KVQ, KVQ_PRECISE, VLLM, Throughput
from kvq_plugin.bench.serving import LLAMA_8B, REPEATS, write_profile

HALF_MODEL = LLAMA_8B | {
    "num_hidden_layers": 16,
    "vocab_size": 64128,
    "max_position_embeddings": 17408,
}
WIDE_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}
STEPS = 48
LONG_BATCH = (32, 16384)  # requests, context
SHORT_BATCHES = ((1, 128), (128, 128), (256, 128))
PREFILLS = ((2, 0, 8192), (4, 4096, 4096), (8, 4096, 256))  # requests, cached tokens, new tokens
_LONG_CACHE_BYTES, _SHORT_CACHE_BYTES = 18 * 2**30, 5 * 2**30
_ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "kv_cache_dtype": "fp8",
    "gpu_memory_utilization": 0.1,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "compilation_config": {"cudagraph_capture_sizes": [1, 32, 128, 256]},
}
_STOCK = {"KVQ_DISABLE": "1", "KVQ_PROFILE": ""}
_OURS = {"KVQ_DISABLE": "0", "KVQ_PROFILE": "", "KVQ_ATTENTION": "kvq"}

Engines = Mapping[str, EngineProcess]


def measure() -> list[Throughput]:
    return [
        *measure_model(HALF_MODEL, is_wide=False),
        *measure_model(HALF_MODEL | WIDE_HEADS, is_wide=True),
    ]


def measure_model(config: dict[str, Any], *, is_wide: bool) -> Iterator[Throughput]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(config))
        setups = {VLLM: (_STOCK, _LONG_CACHE_BYTES), KVQ: (_OURS, _LONG_CACHE_BYTES)}
        if not is_wide:
            setups[KVQ_PRECISE] = (
                _OURS | {"KVQ_PROFILE": write_profile(folder, config)},
                _SHORT_CACHE_BYTES,
            )
        engines = {
            name: stack.enter_context(
                started(
                    _ENGINE | {"model": scratch, "kv_cache_memory_bytes": size},
                    environment,
                    folder / f"{name}.log",
                )
            )
            for name, (environment, size) in setups.items()
        }
        for name, engine in engines.items():
            if engine("attended_layers") != (name != VLLM) * config["num_hidden_layers"]:
                raise RuntimeError(f"{name} does not attend as it should")

        heads = ", heads of 256" if is_wide else ""
        long = {name: engines[name] for name in (VLLM, KVQ)}
        yield _decode(long, *LONG_BATCH, heads, required=1.5 if is_wide else 1.1)
        for batch in SHORT_BATCHES:
            yield _decode(engines, *batch, heads, required=1)
        for requests, cached, new in PREFILLS:
            rates = _in_turns(engines, "prefill", requests, cached, new)
            scenario = f"prefill, {requests} x {new:,} after {cached:,} cached{heads}"
            yield Throughput(scenario, rates, required=1 if is_wide else 0.97)


def _decode(
    engines: Engines, requests: int, context: int, heads: str, *, required: float
) -> Throughput:
    for engine in engines.values():
        engine("start_decoding", requests, context)
    rates = _in_turns(engines, "decode", STEPS)
    for engine in engines.values():
        engine("stop_decoding")
    return Throughput(f"decode, {requests} x {context:,}{heads}", rates, required)


def _in_turns(engines: Engines, method: str, *arguments: int) -> dict[str, list[float]]:
    """The first round only warms up."""
    rounds = [
        {name: round(one(method, *arguments), 1) for name, one in engines.items()}
        for _ in range(1 + REPEATS)
    ]
    return {name: [one[name] for one in rounds[1:]] for name in engines}
