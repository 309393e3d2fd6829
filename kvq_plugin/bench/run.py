"""Runs the chosen suites on the current GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from kvq_plugin.bench import (
    adamw,
    append,
    attention,
    backends,
    caches,
    kvq4,
    launches,
    matrices,
    mla,
    mla_decode,
    mla_steps,
    serving,
    sglang_pool,
    sglang_steps,
    shape,
    steps,
    write,
)
from kvq_plugin.bench.peers import Peers, load_peers
from kvq_plugin.bench.results import Measurement, Results, Throughput
from kvq_plugin.bench.targets import judge
from kvq_plugin.bench.timing import time_calls
from kvq_plugin.version import __version__, installed_version

KERNEL_SUITES: dict[str, Callable[[Peers], Iterator[Measurement]]] = {
    "write": write.measure,
    "shape": shape.measure,
    "launches": launches.measure,
    "static": partial(matrices.measure_tensors, is_static=True),
    "dynamic": partial(matrices.measure_tensors, is_static=False),
    "token": matrices.measure_tokens,
}
# These need no engine.
TORCH_SUITES: dict[str, Callable[[], Iterator[Measurement]]] = {
    "channel": matrices.measure_channels,
    "fake": matrices.measure_fake_quantise,
    "fp4": matrices.measure_fp4,
    "adamw": adamw.measure,
}
# Each of these is a comparison with one package, and means nothing without it.
PEER_SUITES: dict[str, Callable[[], Iterator[Measurement]]] = {
    "sglang": sglang_pool.measure,
    "append": append.measure,
    "mla": mla.measure,
    "mla-decode": mla_decode.measure,
    "caches": caches.measure,
}
SERVING_SUITES: dict[str, Callable[[], Iterable[Throughput]]] = {
    "steps": steps.measure,
    "mla-steps": mla_steps.measure,
    "backends": backends.measure,
    "kvq4": kvq4.measure,
    "serving": serving.measure,
    "precise": partial(serving.measure, is_precise=True),
    "compiled": partial(serving.measure, is_precise=True, is_compiled=True),
    "sglang-steps": sglang_steps.measure,
}

# The bandwidth of a large copy, counting bytes read and written.
KNOWN_BYTES_PER_SECOND = {"NVIDIA H100 80GB HBM3": 3.0e12, "NVIDIA H200": 4.3e12}


def run_suites(suites: Sequence[str], on_progress: Callable[[str], None]) -> Iterator[Results]:
    """The results so far, after each suite of kernels and each of an engine's scenarios."""
    card = torch.cuda.get_device_name()
    peers = load_peers() if set(suites) & set(KERNEL_SUITES) else Peers()
    found = {
        name: installed_version(name)
        for name in ("torch", "vllm", "sglang", "flashinfer-python", "torchao")
    }
    results = Results(
        card=card,
        versions={"kvq": __version__} | {name: text for name, text in found.items() if text},
        bytes_per_second=KNOWN_BYTES_PER_SECOND.get(card) or _copy_bytes_per_second(),
        missing_peers=peers.missing,
    )
    if "adamw" in suites and not found["torchao"]:
        results.missing_peers["torchao"] = "not installed"
    torch.manual_seed(0)
    for suite in suites:
        on_progress(suite)
        if suite in SERVING_SUITES:
            torch.cuda.empty_cache()
            for scenario in SERVING_SUITES[suite]():
                results.serving.append(scenario)
                yield replace(results, verdicts=judge(results))
        else:
            results.measurements += _time_kernels(suite, peers, results.missing_peers)
            yield replace(results, verdicts=judge(results))


def _time_kernels(suite: str, peers: Peers, missing: dict[str, str]) -> Iterable[Measurement]:
    if suite == attention.SUITE:
        return attention.measure(missing)
    if suite in TORCH_SUITES:
        return TORCH_SUITES[suite]()
    if suite in KERNEL_SUITES:
        return KERNEL_SUITES[suite](peers)
    try:
        return list(PEER_SUITES[suite]())
    except ImportError as error:
        missing[f"the {suite} suite"] = f"{type(error).__name__}: {error}"
        return []


def _copy_bytes_per_second() -> float:
    source = torch.randn(2**27, device="cuda")
    target = torch.empty_like(source)
    timing = time_calls({"copy": lambda _: target.copy_(source)}, sets=1, rows=len(source))["copy"]
    return 2 * source.nbytes / timing.microseconds * 1e6
