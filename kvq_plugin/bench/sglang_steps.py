"""SGLang's decode and prefill rates with and without kvq, on the model of `steps`."""

import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kvq_plugin.bench.contenders import OURS, REPEATS, SHORT_CASE_REPEATS, STOCK, calls, in_turns
from kvq_plugin.bench.engine_process import started
from kvq_plugin.bench.results import KVQ, SGLANG, Throughput
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH

MODEL = HALF_MODEL | {"max_position_embeddings": 17408}
SHORT_BATCHES = ((1, 128), (128, 128), (256, 128))
PREFILLS = ((2, 0, 8192), (4, 4096, 4096), (8, 4096, 256))  # requests, cached tokens, new tokens
SHORT_REPLY, LONG_REPLY = 8, 264
_ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "kv_cache_dtype": "fp8_e4m3",
    "sampling_backend": "pytorch",
    "max_total_tokens": 600_000,
    "cuda_graph_config": {"decode": {"bs": [1, 32, 128, 256]}, "prefill": {"bs": [2048, 8192]}},
}


def measure() -> Iterator[Throughput]:
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(MODEL))
        load = partial(_TimedEngine, _ENGINE | {"model_path": model})
        with (
            started(load, STOCK, Path(model, SGLANG)) as stock,
            started(load, OURS, Path(model, KVQ)) as ours,
        ):
            engines = {SGLANG: stock, KVQ: ours}
            for batch in (LONG_BATCH, *SHORT_BATCHES):
                repeats = REPEATS if batch == LONG_BATCH else SHORT_CASE_REPEATS
                rates = in_turns(calls(engines, "decode", *batch), repeats)
                yield Throughput("SGLang decode, {} x {:,}".format(*batch), rates)
            for sizes in PREFILLS:
                rates = in_turns(calls(engines, "prefill", *sizes), SHORT_CASE_REPEATS)
                scenario = "SGLang prefill, {0} x {2:,} after {1:,} cached".format(*sizes)
                yield Throughput(scenario, rates, required=0.97)


class _TimedEngine:
    def __init__(self, arguments: dict[str, Any]) -> None:
        from sglang import Engine

        self._engine = Engine(**arguments)

    def decode(self, requests: int, context: int) -> float:
        """The difference between a long and a short reply to cached prompts holds no prefill."""
        prompts = _prompts(random.Random(0), requests, context)
        short, long = (self._seconds(prompts, new) for new in (SHORT_REPLY, LONG_REPLY))
        return requests * (LONG_REPLY - SHORT_REPLY) / (long - short)

    def prefill(self, requests: int, cached: int, new: int) -> float:
        prompts = _prompts(random.Random(), requests, cached + new)
        if cached:
            self._seconds([prompt[:cached] for prompt in prompts], 1)
        return requests * new / self._seconds(prompts, 1)

    def _seconds(self, prompts: list[list[int]], new: int) -> float:
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        replies = self._engine.generate(input_ids=prompts, sampling_params=sampling)
        return max(float(reply["meta_info"]["e2e_latency"]) for reply in replies)


def _prompts(generator: random.Random, requests: int, tokens: int) -> list[list[int]]:
    return [generator.choices(range(1, 50_000), k=tokens) for _ in range(requests)]
