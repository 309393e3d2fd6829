"""Keeps an engine in a process of its own, so that several can stay loaded and take turns."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Calls the engine's method of that name, with the remaining arguments.
EngineProcess = Callable[..., Any]
_EXIT_SECONDS = 5


@contextmanager
def started(
    load: Callable[[], object], environment: Mapping[str, str], log: Path
) -> Iterator[EngineProcess]:
    """`load` makes the engine in the background, and the first call waits for it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, load, environment, log))
    process.start()
    theirs.close()

    def call(method: str, *arguments: int) -> Any:
        try:
            ours.send((method, arguments))
            return ours.recv()
        except (EOFError, OSError):
            raise RuntimeError(f"the engine failed:\n{log.read_text()[-6000:]}") from None

    try:
        yield call
        # A killed engine leaves its semaphores, and Python warns the user of them.
        with suppress(BrokenPipeError):
            ours.send(None)
        process.join(_EXIT_SECONDS)
    finally:
        process.kill()
        process.join()


def _serve(
    pipe: Connection, load: Callable[[], object], environment: Mapping[str, str], log: Path
) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    engine = load()
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(engine, method)(*arguments))
