"""vLLM's tokens a second with and without kvq, on a model of Llama-8B's shapes.

Both servers stay loaded and take turns, so that drift in the card's clocks hits both alike.
"""

import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from kvq_plugin.bench.results import KVQ, KVQ_POLLED, KVQ_PRECISE, VLLM, Throughput
from kvq_plugin.bench.server import Server, running
from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.profile.rope import describe_rope

REPEATS = 5
POLLS_PER_SECOND = 10
ENGINE_FLAGS = (
    "--load-format=dummy",
    "--kv-cache-memory-bytes=9663676416",
    "--gpu-memory-utilization=0.3",
    "--max-model-len=4352",
    "--max-num-seqs=32",
    "--no-enable-prefix-caching",
)
GRAPHS_ALONE = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 32]}
TORCH_COMPILE = {"mode": 3, "cudagraph_capture_sizes": [1, 32]}
VOCABULARY = 128256
LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 10000.0,
    "vocab_size": VOCABULARY,
    "torch_dtype": "bfloat16",
}


@dataclass(frozen=True)
class Scenario:
    name: str
    prompts: int
    prompt_tokens: int
    new_tokens: int


SCENARIOS = (Scenario("batch 1", 1, 1, 256), Scenario("32 prompts of 4,096", 32, 4096, 16))


def measure() -> list[Throughput]:
    return _measure(KVQ, KVQ_POLLED)


def measure_precise() -> list[Throughput]:
    """With every step in every layer. The kernel's time does not depend on the fit."""
    return _measure(KVQ_PRECISE)


def measure_compiled() -> list[Throughput]:
    """The same under torch.compile, where vLLM fuses its cast of Q into the kernel before it."""
    return [
        replace(one, scenario=f"{one.scenario}, compiled")
        for one in _measure(KVQ_PRECISE, compilation=TORCH_COMPILE)
    ]


def _measure(
    *contenders: str, compilation: Mapping[str, object] = GRAPHS_ALONE
) -> list[Throughput]:
    with tempfile.TemporaryDirectory() as scratch:
        model, is_precise = Path(scratch), KVQ_PRECISE in contenders
        _write_model(model)
        environment = {
            "KVQ_DISABLE": "0",
            "KVQ_PROFILE": write_profile(model, LLAMA_8B) if is_precise else "",
        }
        flags = [*ENGINE_FLAGS, f"--compilation-config={json.dumps(compilation)}"]
        command = [sys.executable, "-m", "kvq_plugin", "serve", model, *flags]
        with (
            running(command, model / "stock.log", {"KVQ_DISABLE": "1", "KVQ_PROFILE": ""}) as stock,
            running(command, model / "kvq.log", environment) as ours,
        ):
            stock.wait_until_ready()
            ours.wait_until_ready()
            layers = json.loads(ours.request("/v1/kvq/status")[1])["layers"]
            if reasons := {layer["reason"] for layer in layers} - {None}:
                raise RuntimeError(f"kvq does not write this engine's cache: {reasons.pop()}")
            if is_precise and not all(layer["steps"] for layer in layers):
                raise RuntimeError("kvq does not shape every layer of this engine")
            servers = {VLLM: stock} | dict.fromkeys(contenders, ours)
            return [_measure_scenario(servers, scenario) for scenario in SCENARIOS]


def write_profile(folder: Path, config: Mapping[str, Any], *, is_kvq4: bool = False) -> str:
    layers, length = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    head_size = config["hidden_size"] // config["num_attention_heads"]
    cache: Literal["kvq4"] | None = "kvq4" if is_kvq4 else None
    profile = Profile(
        dict.fromkeys(layers, LayerScales(torch.ones(1), torch.ones(1))),
        Recipe(
            name="precise", max_model_len=length, rope=describe_rope(config, length), cache=cache
        ),
        shaping={
            layer: random_shaping(config["num_key_value_heads"], head_size) for layer in layers
        },
    )
    save_profile(profile, path := folder / f"{cache or 'precise'}.kvq")
    return str(path)


def _write_model(folder: Path) -> None:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def _measure_scenario(servers: dict[str, Server], scenario: Scenario) -> Throughput:
    for name in servers.keys() - {KVQ_POLLED}:
        _tokens_per_second(servers[name], scenario, seed=REPEATS)
    names = list(servers)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(REPEATS):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            with _polled(servers[name]) if name == KVQ_POLLED else nullcontext():
                rates[name].append(_tokens_per_second(servers[name], scenario, seed=repeat))
    return Throughput(scenario.name, rates)


def _tokens_per_second(server: Server, scenario: Scenario, seed: int) -> float:
    """Prompt and generated tokens together."""
    generator = random.Random(seed)
    prompts = [
        generator.choices(range(VOCABULARY), k=scenario.prompt_tokens)
        for _ in range(scenario.prompts)
    ]
    body = {
        "prompt": prompts,
        "max_tokens": scenario.new_tokens,
        "ignore_eos": True,
        "temperature": 0,
    }
    start = time.perf_counter()
    reply = _successful(*server.request("/v1/completions", body))
    seconds = time.perf_counter() - start
    return round(float(json.loads(reply)["usage"]["total_tokens"]) / seconds, 1)


@contextmanager
def _polled(server: Server) -> Iterator[None]:
    stop = threading.Event()

    def poll() -> None:
        start = time.monotonic()
        for count, route in enumerate(itertools.cycle(("scales", "metrics", "status")), start=1):
            _successful(*server.request(f"/v1/kvq/{route}"))
            if stop.wait(start + count / POLLS_PER_SECOND - time.monotonic()):
                return

    with ThreadPoolExecutor(1) as pool:
        poller = pool.submit(poll)
        try:
            yield
        finally:
            stop.set()
        poller.result()


def _successful(status: int, reply: bytes) -> bytes:
    if status != 200:
        raise RuntimeError(f"the server answered {status}: {reply[:500]!r}")
    return reply
