"""`kvq bench`."""

import tempfile
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from kvq_plugin.bench.quality.caches import Cache
from kvq_plugin.cli.output import console
from kvq_plugin.cli.signals import exit_on_signals
from kvq_plugin.errors import InputError, about_file
from kvq_plugin.ops import kernels
from kvq_plugin.version import installed_version

if TYPE_CHECKING:
    from kvq_plugin.bench.quality.plan import Plan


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
    MLA_DECODE = "mla-decode"
    CACHES = "caches"
    STEPS = "steps"
    MLA_STEPS = "mla-steps"
    BACKENDS = "backends"
    KVQ4 = "kvq4"
    SERVING = "serving"
    PRECISE = "precise"
    COMPILED = "compiled"
    SGLANG_STEPS = "sglang-steps"
    QUALITY = "quality"


_WITH_VLLM = (
    Suite.CACHES,
    Suite.STEPS,
    Suite.MLA_STEPS,
    Suite.BACKENDS,
    Suite.KVQ4,
    Suite.SERVING,
    Suite.PRECISE,
    Suite.COMPILED,
    Suite.QUALITY,
)
_ENGINE_OF = dict.fromkeys(_WITH_VLLM, "vLLM") | {Suite.SGLANG_STEPS: "SGLang"}
_SCORED_TOKENS = 4096


def bench(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="quality: a hub name or a folder.")
    ] = None,
    engine_flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ENGINE FLAGS]", help="quality: vLLM's, for every cache."),
    ] = None,
    suite: Annotated[
        list[Suite] | None,
        typer.Option(
            help="Repeat for several. By default all but the last ten, which start several "
            "engines. Those need an 80 GB card, except quality, which runs alone, on MODEL."
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the table, JSON and plot.")
    ] = Path("kvq-bench"),
    length: Annotated[
        list[str] | None,
        typer.Option(
            help="quality: the context in tokens, as 2048 or 128k. Repeat for several. "
            "By default 32k, or the model's if that is less."
        ),
    ] = None,
    cache: Annotated[
        list[Cache] | None,
        typer.Option(
            help="quality: repeat for several; by default, all. "
            "Results that the folder already holds are kept, and join the table."
        ),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(
            help="quality: plain text, JSON, JSON Lines or Parquet for the KL, enough to fill the "
            "context. By default, Python's own documentation and source."
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=2**16,
            help=f"quality: how many tokens to decode for the KL. By default, {_SCORED_TOKENS}.",
        ),
    ] = None,
) -> None:
    """Time the kernels beside those of the installed engines, or compare the caches' quality."""
    suites = list(dict.fromkeys(suite or [one for one in Suite if one not in _ENGINE_OF]))
    if Suite.QUALITY not in suites:
        if model or length or cache or text or tokens:
            raise InputError("MODEL, --length, --cache, --text and --tokens need --suite quality")
        return _time(suites, output)
    if len(suites) > 1:
        raise InputError("the quality suite runs alone; give the other suites their own command")
    if not model or model.startswith("-"):
        raise InputError("the quality suite needs a model: kvq bench --suite quality MODEL")

    from kvq_plugin.bench.quality.plan import make_plans

    plans = make_plans(model, length or [], text, tokens or _SCORED_TOKENS, engine_flags or [])
    return _compare_caches(plans, list(dict.fromkeys(cache or Cache)), output)


def _compare_caches(plans: "list[Plan]", caches: list[Cache], output: Path) -> None:
    _check_ready([Suite.QUALITY], output)

    from rich.markdown import Markdown

    from kvq_plugin.bench.quality import report
    from kvq_plugin.bench.quality.suite import run_suite

    with exit_on_signals():  # An engine must not outlive a command that timed out.
        tables = run_suite(plans, caches, output, lambda line: typer.echo(line, err=True))
    for quality in tables:
        files = report.save(quality, output)
        console().print(Markdown(report.markdown(quality)))
        typer.echo(f"Wrote {', '.join(files)} in {output}")
    if any(row.failure for quality in tables for row in quality.rows if row.cache in caches):
        raise typer.Exit(1)


def _time(suites: list[Suite], output: Path) -> None:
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
