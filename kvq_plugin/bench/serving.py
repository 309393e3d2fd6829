"""vLLM's tokens a second with and without kvq, on a model of Llama-8B's shapes.

Both engines stay loaded and take turns, so that drift in the card's clocks hits both alike.
"""

import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvq_plugin.bench.results import KVQ, VLLM, Throughput

REPEATS = 5
CONTENDERS = {VLLM: {"KVQ_DISABLE": "1"}, KVQ: {"KVQ_DISABLE": "0"}}
VOCABULARY = 128256
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": VOCABULARY,
    "torch_dtype": "bfloat16",
}


@dataclass(frozen=True)
class Scenario:
    name: str
    prompts: int
    prompt_tokens: int
    new_tokens: int


SCENARIOS = (Scenario("batch 1", 1, 1, 128), Scenario("32 prompts of 4,096", 32, 4096, 16))

_engine: Any = None  # one to each child process


def measure() -> list[Throughput]:
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        Path(model, "config.json").write_text(json.dumps(LLAMA_8B))
        context = multiprocessing.get_context("spawn")
        engines = {
            name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in CONTENDERS
        }
        starts = [engines[name].submit(_start, model, env) for name, env in CONTENDERS.items()]
        for start in starts:
            start.result()
        return [_measure_scenario(engines, scenario) for scenario in SCENARIOS]


def _measure_scenario(engines: dict[str, ProcessPoolExecutor], scenario: Scenario) -> Throughput:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for repeat in range(1 + REPEATS):
        for name in reversed(engines) if repeat % 2 else engines:
            rates[name].append(engines[name].submit(_generate, scenario, repeat).result())
    return Throughput(scenario.name, {name: values[1:] for name, values in rates.items()})


def _start(model: str, environment: dict[str, str]) -> None:
    global _engine
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    _engine = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8",
        kv_cache_memory_bytes=9 * 2**30,
        gpu_memory_utilization=0.3,
        max_model_len=4352,
        max_num_seqs=32,
        enable_prefix_caching=False,
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 32],
        },
    )


def _generate(scenario: Scenario, seed: int) -> float:
    """Prompt and generated tokens a second."""
    from vllm import SamplingParams

    generator = random.Random(seed)
    prompts = [
        {"prompt_token_ids": generator.choices(range(VOCABULARY), k=scenario.prompt_tokens)}
        for _ in range(scenario.prompts)
    ]
    sampling = SamplingParams(
        max_tokens=scenario.new_tokens, ignore_eos=True, temperature=0, detokenize=False
    )
    start = time.perf_counter()
    outputs = _engine.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = sum(len(out.prompt_token_ids) + len(out.outputs[0].token_ids) for out in outputs)
    return round(tokens / seconds, 1)
