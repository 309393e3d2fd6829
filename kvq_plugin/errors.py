"""The error for input that kvq cannot use."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_LENGTH = 600


def one_line(text: str) -> str:
    """Text from a file, made safe for a terminal or a log."""
    line = "".join(char for char in " ".join(text[: 2 * MAX_LENGTH].split()) if char.isprintable())
    return line if len(line) <= MAX_LENGTH else f"{line[:MAX_LENGTH]}..."


def cause_of(error: Exception) -> str:
    """Timeouts and broken connections often carry no message."""
    is_timeout = isinstance(error, TimeoutError | asyncio.TimeoutError)
    return str(error) or ("it timed out" if is_timeout else type(error).__name__)


class InputError(ValueError):
    """Its message is one printable line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class FileError(InputError):
    """An InputError that starts with the file's path."""


@contextmanager
def about_file(path: Path) -> Iterator[None]:
    """Name `path` in any input or system error that does not name a file yet."""
    try:
        yield
    except FileError:
        raise
    except InputError as error:
        raise FileError(f"{path}: {error}") from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from None
