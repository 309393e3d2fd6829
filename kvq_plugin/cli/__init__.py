"""The `kvq` command. Each subcommand imports its heavy parts only when it runs."""

from typing import Annotated

import typer

from kvq_plugin.cli import bench, demo, doctor
from kvq_plugin.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo.demo, doctor.doctor, bench.bench):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvq {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A fast, exact FP8 KV cache for LLM servers."""


def main() -> None:
    app(prog_name="kvq")
