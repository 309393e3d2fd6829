"""Times kernels by replaying CUDA graphs of many calls."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

SMALL_ROWS = 256
REPLAYS = 15
MIN_CALLS, MAX_CALLS = 16, 128

# Launches the kernel under test on the input set with this index.
Call = Callable[[int], object]


@dataclass(frozen=True)
class Timing:
    microseconds: float  # the median replay
    spread: float  # the interquartile range


def input_sets(bytes_per_call: int) -> int:
    """How many inputs to rotate through, so that large ones are never found in L2."""
    l2_bytes: int = torch.cuda.get_device_properties().L2_cache_size
    return min(max(math.ceil(6 * l2_bytes / bytes_per_call), 2), MAX_CALLS)


def time_calls(
    calls: dict[str, Call], *, sets: int, rows: int, between: Callable[[], object] | None = None
) -> dict[str, Timing]:
    """Time each contender in turns, so that all see the same clocks and temperature.

    Up to SMALL_ROWS, the time is what a call adds between two ordinary torch kernels. Copies of
    one kernel back to back would overlap their launches, which never happens in a model. `between`
    takes the place of that ordinary kernel.
    """
    is_small = rows <= SMALL_ROWS
    count = MAX_CALLS if is_small else sets * math.ceil(MIN_CALLS / sets)
    filler = torch.zeros(1024, device="cuda")
    between = between or (lambda: filler.add_(1))

    def sequence(call: Call) -> Callable[[], None]:
        def run() -> None:
            for index in range(count):
                call(index % sets)
                if is_small:
                    between()

        return run

    graphs = {name: _capture(sequence(call)) for name, call in calls.items()}
    baseline = _capture(sequence(lambda _: None)) if is_small else None
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(REPLAYS):
        overhead = time_once(baseline.replay) if baseline else 0.0
        for name, graph in graphs.items():
            samples[name].append((time_once(graph.replay) - overhead) / count)
    return {name: summarise(values) for name, values in samples.items()}


def _capture(run: Callable[[], None]) -> torch.cuda.CUDAGraph:
    run()  # Peers compile and load on their first call.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def time_once(run: Callable[[], object], calls: int = 1) -> float:
    """The GPU's microseconds for each call."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The untimed call hides the host's launch, and clears what the last contender left in L2.
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / calls


def summarise(samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4)
    return Timing(round(median, 3), round(high - low, 3))
