"""The `kvq` command. Each subcommand imports its heavy parts only when it runs."""

import traceback
from typing import Annotated, Any

import torch
import typer
from typer.core import TyperGroup

from kvq_plugin.cli import (
    admin,
    bench,
    calibrate,
    check,
    compare,
    demo,
    doctor,
    export,
    inspect,
    serve,
    verify,
)
from kvq_plugin.cli.output import warn
from kvq_plugin.errors import InputError
from kvq_plugin.version import __version__

# 1 is a finding, such as a profile that is worse than stock.
BAD_INPUT, CRASH = 2, 3


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            warn(str(error))
            raise typer.Exit(BAD_INPUT) from None
        except (typer.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if hasattr(error, "exit_code"):  # typer's own exits and usage errors
                raise
            if _is_out_of_memory(error):
                warn("out of memory; try --dtype bfloat16, shorter sequences or another --device")
            else:
                traceback.print_exc()
            raise typer.Exit(CRASH) from None


def _is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    is_on_cpu = "DefaultCPUAllocator" in str(error)
    return is_on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(calibrate.calibrate)
app.command()(verify.verify)
app.command()(compare.compare)
app.command(context_settings=serve.CONTEXT)(check.check)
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
    """A fast, accurate FP8 KV cache for LLM servers."""


def main() -> None:
    app(prog_name="kvq")
