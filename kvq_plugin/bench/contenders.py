"""vLLM engines over one model with random weights, which stay loaded and are timed in turns."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.bench.engine import TimedEngine
from kvq_plugin.bench.engine_process import EngineProcess, started
from kvq_plugin.bench.models import write_profile
from kvq_plugin.bench.results import Throughput
from kvq_plugin.runtime.snapshot import LayerStatus

REPEATS, STEPS = 5, 48
SHORT_CASE_REPEATS = 20  # They take milliseconds, so the host's noise counts.
STOCK = {"KVQ_DISABLE": "1"}
DEFAULT = {"KVQ_DISABLE": "0"}  # KVQ_ATTENTION is inherited
OURS = DEFAULT | {"KVQ_ATTENTION": "kvq"}
_ENGINE: dict[str, Any] = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "kv_cache_dtype": "fp8",
    "gpu_memory_utilization": 0.1,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "compilation_config": {"cudagraph_capture_sizes": [1, 32, 128, 256]},
}

Engines = Mapping[str, EngineProcess]
Runs = dict[str, Callable[[], float]]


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
            profile = (
                write_profile(folder, config, arguments["kv_cache_dtype"]) if is_shaped else "none"
            )
            load = partial(TimedEngine, arguments)
            variables = environment | {"KVQ_PROFILE": profile}
            engines[name] = stack.enter_context(started(load, variables, folder / name))
        for name, engine in engines.items():
            _check_setup(name, contenders[name], engine("kvq_layers"))
        yield engines


def _check_setup(name: str, contender: Contender, layers: list[LayerStatus]) -> None:
    """A contender that fell back to vLLM's kernels would be timed under the wrong name."""
    if bool(layers) == (contender.environment == STOCK):
        raise RuntimeError(f"kvq is {'on' if layers else 'off'} in {name}'s engine")
    for layer in (one for one in layers if one.index is not None):
        if layer.reason:
            raise RuntimeError(f"kvq does not write {name}'s cache: {layer.reason}")
        if contender.is_shaped and not layer.steps:
            raise RuntimeError(f"{name} does not apply its profile in {layer.name}")
        is_stock = (os.environ | contender.environment).get("KVQ_ATTENTION") == "stock"
        if not (is_stock or layer.attended_by_kvq):
            raise RuntimeError(f"{name} does not use kvq's attention: {layer.attention_reason}")


def decode(
    engines: Engines,
    requests: int,
    context: int,
    note: str = "",
    *,
    required: float,
    starts: int = 1,
) -> Throughput:
    """Each of `starts` begins new requests, which adds repeats without lengthening the contexts."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(starts):
        for name, found in decode_rates(engines, dict.fromkeys(engines, requests), context).items():
            rates[name] += found
    return Throughput(f"decode, {requests} x {context:,}{note}", rates, required)


def decode_rates(
    engines: Engines, requests: Mapping[str, int], context: int
) -> dict[str, list[float]]:
    """Starts each engine's number of requests, times them in turns, and ends them."""
    for name, engine in engines.items():
        engine("start_decoding", requests[name], context)
    rates = in_turns(calls(engines, "decode", STEPS))
    for engine in engines.values():
        engine("stop_decoding")
    return rates


def prefill(
    engines: Engines, requests: int, cached: int, new: int, note: str = "", *, required: float
) -> Throughput:
    repeats = SHORT_CASE_REPEATS if cached else REPEATS
    rates = in_turns(calls(engines, "prefill", requests, cached, new), repeats)
    scenario = f"prefill, {requests} x {new:,} after {cached:,} cached{note}"
    return Throughput(scenario, rates, required)


def calls(engines: Engines, method: str, *arguments: int) -> Runs:
    return {name: partial(engine, method, *arguments) for name, engine in engines.items()}


def in_turns(runs: Runs, repeats: int = REPEATS) -> dict[str, list[float]]:
    """Alternates the contenders, so that clock drift affects all alike. One round warms up."""
    rounds = [{name: round(run(), 1) for name, run in runs.items()} for _ in range(1 + repeats)]
    return {name: [one[name] for one in rounds[1:]] for name in runs}
