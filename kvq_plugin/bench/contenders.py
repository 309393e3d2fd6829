"""vLLM engines over one model with random weights, which stay loaded and are timed in turns."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.bench.engine import EngineProcess, started
from kvq_plugin.bench.results import Throughput
from kvq_plugin.bench.serving import REPEATS, write_profile
from kvq_plugin.formats import kvq4

STEPS = 48
STOCK = {"KVQ_DISABLE": "1"}
OURS = {"KVQ_DISABLE": "0", "KVQ_ATTENTION": "kvq"}
_ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "kv_cache_dtype": "fp8",
    "gpu_memory_utilization": 0.1,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "compilation_config": {"cudagraph_capture_sizes": [1, 32, 128, 256]},
}

Engines = Mapping[str, EngineProcess]


class Contender(NamedTuple):
    environment: dict[str, str]
    arguments: dict[str, Any]
    is_shaped: bool = False


@contextmanager
def loaded(config: dict[str, Any], contenders: Mapping[str, Contender]) -> Iterator[Engines]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, engines = Path(scratch), {}
        (folder / "config.json").write_text(json.dumps(config))
        for name, (environment, changes, is_shaped) in contenders.items():
            arguments = _ENGINE | {"model": scratch} | changes
            is_kvq4 = arguments["kv_cache_dtype"] == kvq4.KVQ4.name
            profile = write_profile(folder, config, is_kvq4=is_kvq4) if is_shaped else ""
            process = started(arguments, environment | {"KVQ_PROFILE": profile}, folder / name)
            engines[name] = stack.enter_context(process)
        for name, engine in engines.items():
            is_ours = contenders[name].environment.items() >= OURS.items()
            expected = config["num_hidden_layers"] * is_ours
            if engine("attended_layers") != expected:
                raise RuntimeError(f"{name} does not attend as it should")
        yield engines


def decode(
    engines: Engines,
    requests: int,
    context: int,
    note: str = "",
    *,
    required: float,
    starts: int = 1,
) -> Throughput:
    """More `starts` give more repeats, and the contexts grow no longer."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(starts):
        for engine in engines.values():
            engine("start_decoding", requests, context)
        for name, found in _in_turns(engines, "decode", STEPS).items():
            rates[name] += found
            engines[name]("stop_decoding")
    return Throughput(f"decode, {requests} x {context:,}{note}", rates, required)


def prefill(
    engines: Engines, requests: int, cached: int, new: int, note: str = "", *, required: float
) -> Throughput:
    rates = _in_turns(engines, "prefill", requests, cached, new)
    return Throughput(
        f"prefill, {requests} x {new:,} after {cached:,} cached{note}", rates, required
    )


def _in_turns(engines: Engines, method: str, *arguments: int) -> dict[str, list[float]]:
    """The first round only warms up."""
    rounds = [
        {name: round(one(method, *arguments), 1) for name, one in engines.items()}
        for _ in range(1 + REPEATS)
    ]
    return {name: [one[name] for one in rounds[1:]] for name in engines}
