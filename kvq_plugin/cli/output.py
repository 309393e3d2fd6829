"""How commands speak."""

from typing import NoReturn

import typer
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: paths and model output may hold brackets and colons."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def fail(cause: object) -> NoReturn:
    """Exit with one line."""
    typer.echo(f"kvq: {' '.join(str(cause).split())}", err=True)
    raise typer.Exit(2)
