"""The `kvq` command. Each subcommand imports its heavy parts only when it runs."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kvq_plugin.cli import admin, bench, calibrate, demo, doctor, export, inspect, serve, verify
from kvq_plugin.errors import InputError
from kvq_plugin.version import __version__


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Bad input ends in one line and exit status 2."""
        try:
            return super().invoke(ctx)
        except InputError as error:
            typer.echo(f"kvq: {error}", err=True)
            raise typer.Exit(2) from None


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(calibrate.calibrate)
app.command()(verify.verify)
app.command(context_settings=serve.CONTEXT)(serve.serve)
app.command()(admin.admin)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(bench.bench)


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
