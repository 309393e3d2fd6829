"""vLLM's rates on each attention backend, with kvq's defaults and without kvq.

One model has Llama-8B's shapes. The other has those of one rank of Llama-70B on eight cards, and
verifies three draft tokens a step. With random weights, no draft is accepted.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvq_plugin.bench.contenders import DEFAULT, STOCK, Contender, loaded, prefill
from kvq_plugin.bench.results import KVQ, VLLM, Throughput
from kvq_plugin.bench.steps import HALF_MODEL, LONG_BATCH, decodes, default_targets

DEFAULT_BACKEND = "FLASH_ATTN"
BACKENDS = (DEFAULT_BACKEND, "FLASHINFER", "TRITON_ATTN")
RANK_OF_70B = HALF_MODEL | {
    "hidden_size": 8192,
    "intermediate_size": 3584,
    "num_hidden_layers": 40,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "vocab_size": 8016,
    "max_position_embeddings": 17408,
}
BATCHES = ((1, 128), (1, 16384), (256, 128), LONG_BATCH)  # requests, context
PREFILLS = ((2, 0, 8192), (8, 4096, 256))  # requests, cached tokens, new tokens
_DRAFTS = 3


def measure() -> Iterator[Throughput]:
    for backend in BACKENDS:
        yield from of_8b(backend)
        yield from of_70b(backend)


def of_8b(backend: str) -> Iterator[Throughput]:
    arguments = {"attention_backend": backend, "kv_cache_memory_bytes": 18 * 2**30}
    yield from _measure(HALF_MODEL, arguments, f", 8B on {backend}")


def of_70b(backend: str) -> Iterator[Throughput]:
    with tempfile.TemporaryDirectory() as draft:
        Path(draft, "config.json").write_text(json.dumps(RANK_OF_70B | {"num_hidden_layers": 1}))
        sizes = [requests * (1 + _DRAFTS) for requests in (1, 32, 256)]
        arguments = {
            "attention_backend": backend,
            "kv_cache_memory_bytes": 7 * 2**30,
            "speculative_config": {
                "method": "eagle",
                "model": draft,
                "num_speculative_tokens": _DRAFTS,
            },
            "compilation_config": {"cudagraph_capture_sizes": sizes},
        }
        yield from _measure(RANK_OF_70B, arguments, f", a rank of 70B on {backend}")


def _measure(model: dict[str, Any], arguments: dict[str, Any], note: str) -> Iterator[Throughput]:
    contenders = {VLLM: Contender(STOCK, arguments), KVQ: Contender(DEFAULT, arguments, True)}
    is_default = arguments["attention_backend"] == DEFAULT_BACKEND
    targets = default_targets(*BATCHES) if is_default else dict.fromkeys(BATCHES, 0.97)
    with loaded(model, contenders) as engines:
        yield from decodes(engines, targets, note)
        for sizes in PREFILLS if "speculative_config" not in arguments else PREFILLS[:1]:
            yield prefill(engines, *sizes, note, required=0.95)
