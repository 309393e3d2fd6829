"""`kvq bench`."""

import tempfile
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from kvq_plugin.cli.output import console
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.ops import kernels
from kvq_plugin.version import installed_version


class Suite(str, Enum):
    ATTENTION = "attention"
    LAUNCHES = "launches"
    WRITE = "write"
    SHAPE = "shape"
    STATIC = "static"
    DYNAMIC = "dynamic"
    TOKEN = "token"
    CHANNEL = "channel"
    FAKE = "fake"
    FP4 = "fp4"
    ADAMW = "adamw"
    SGLANG = "sglang"
    APPEND = "append"
    MLA = "mla"
    CACHES = "caches"
    STEPS = "steps"
    BACKENDS = "backends"
    KVQ4 = "kvq4"
    SERVING = "serving"
    PRECISE = "precise"
    COMPILED = "compiled"
    SGLANG_STEPS = "sglang-steps"


_WITH_VLLM = (
    Suite.CACHES,
    Suite.STEPS,
    Suite.BACKENDS,
    Suite.KVQ4,
    Suite.SERVING,
    Suite.PRECISE,
    Suite.COMPILED,
)
_ENGINE_OF = dict.fromkeys(_WITH_VLLM, "vLLM") | {Suite.SGLANG_STEPS: "SGLang"}


def bench(
    suite: Annotated[
        list[Suite] | None,
        typer.Option(
            help="Repeat for several. By default all but the last seven, "
            "which start several engines and need an 80 GB card."
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the table, JSON and plot.")
    ] = Path("kvq-bench"),
) -> None:
    """Time the kernels beside those of the installed engines."""
    suites = list(dict.fromkeys(suite or [one for one in Suite if one not in _ENGINE_OF]))
    _check_ready(suites, output)

    from rich.markdown import Markdown

    from kvq_plugin.bench import report
    from kvq_plugin.bench.run import run_suites

    names = [one.value for one in suites]
    # A run takes minutes, so one that fails or is stopped keeps what it had.
    for results in run_suites(names, lambda name: typer.echo(f"Timing {name}...", err=True)):
        files = report.save(results, output)
    if results.measurements and report.PLOT not in files:
        typer.echo("No plot: install matplotlib to get one.", err=True)
    console().print(Markdown(report.markdown(results)))
    typer.echo(f"Wrote {', '.join(files)} in {output}")


def _check_ready(suites: list[Suite], output: Path) -> None:
    if not torch.cuda.is_available():
        raise InputError("the benchmarks need an NVIDIA GPU, and torch sees none; run `kvq doctor`")
    if obstacle := kernels.obstacle(torch.device("cuda")):
        raise InputError(obstacle)
    for suite in suites:
        if (engine := _ENGINE_OF.get(suite)) and not installed_version(engine.lower()):
            raise InputError(f"the {suite.value} suite needs {engine}, which is not installed")
    with about_file(output):
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
