"""A run's results as Markdown tables, and the files that hold them."""

import dataclasses
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from kvq_plugin.bench.results import Measurement, Results, Throughput, Verdict
from kvq_plugin.errors import about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.version import installed_version

PLOT = "results.png"


def save(results: Results, folder: Path) -> list[str]:
    """Returns the files' names."""
    files = {
        "results.md": markdown(results).encode(),
        "results.json": json.dumps(dataclasses.asdict(results), indent=1).encode(),
    }
    if results.measurements and installed_version("matplotlib"):
        from kvq_plugin.bench import plot

        files[PLOT] = plot.png(results)
    return write_files(files, folder)


def write_files(files: Mapping[str, bytes], folder: Path) -> list[str]:
    for name, contents in files.items():
        with about_file(folder / name):
            write_atomically(folder / name, contents)
    return list(files)


def markdown(results: Results) -> str:
    return "\n\n".join(_sections(results)) + "\n"


def _sections(results: Results) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"# kvq on {results.card}"
    yield f"{versions}. The limit is {results.bytes_per_second / 1e12:.2f} TB/s."
    for peer, cause in results.missing_peers.items():
        yield f"Not timed: {peer} (`{cause}`)."
    for (suite, shape), measurements in results.tables().items():
        yield f"## {suite[0].upper()}{suite[1:]}, {shape} (µs)"
        yield _timings(results, measurements)
    if results.verdicts:
        yield "## Targets"
        yield _targets(results.verdicts)
    for (engine, unit), alike in groupby(results.serving, lambda run: (run.engine, run.unit)):
        yield f"## {engine}, {unit}: median (least to most)"
        for _, runs in groupby(alike, lambda run: list(run.tokens_per_second)):
            yield _serving(list(runs))


def _timings(results: Results, measurements: list[Measurement]) -> str:
    names = list(measurements[0].timings)
    rows = (
        [
            measurement.case,
            *(f"{measurement.timings[name].microseconds:.2f}" for name in names),
            f"{results.limit_microseconds(measurement):.2f}",
        ]
        for measurement in measurements
    )
    return table(["Batch" if measurements[0].name else "Rows", *names, "Limit"], rows)


def _targets(verdicts: list[Verdict]) -> str:
    by_target: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        by_target.setdefault(verdict.target, []).append(verdict)
    rows = ([target, *_outcome(cases)] for target, cases in by_target.items())
    return table(["Target", "Needs", "Worst", "At", "Result"], rows)


def _outcome(cases: list[Verdict]) -> list[str]:
    worst = min(cases, key=lambda case: case.measured or 0)
    if worst.measured is None:
        return [f"{worst.required:.2f}", "", "", "not judged: a peer is missing"]
    missed = sum(not case.met for case in cases)
    result = f"**missed** in {missed} of {len(cases)}" if missed else "met"
    return [f"{worst.required:.2f}", f"{worst.measured:.3f}", worst.case, result]


def _serving(runs: list[Throughput]) -> str:
    def cell(rates: list[float]) -> str:
        return f"{statistics.median(rates):,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"

    rows = ([run.scenario, *map(cell, run.tokens_per_second.values())] for run in runs)
    return table(["Scenario", *runs[0].tokens_per_second], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
