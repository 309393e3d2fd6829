"""How commands print."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: paths and model output may hold brackets and colons."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done."""
    with Progress(console=console(stderr=True)) as progress:
        task = progress.add_task(title, total=1)
        yield lambda share: progress.update(task, completed=share)
        progress.update(task, completed=1)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console().print(table)


def warn(message: str) -> None:
    console(stderr=True).print(f"kvq: {message}", soft_wrap=True)
