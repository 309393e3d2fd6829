"""Saves files so that a reader sees the old contents or the new, never a part."""

import os
import secrets
import shutil
from pathlib import Path

from kvq_plugin.errors import InputError


def destination(path: Path) -> Path:
    """The file that saving to `path` makes or replaces. A link stays, and its target is written."""
    if path.is_dir():
        raise InputError("is a folder; name a file")
    if path.exists() and not path.is_file():
        raise InputError("is a pipe or a device; name a regular file")
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise InputError("is a loop of links; name a regular file")
    return target


def write_atomically(path: Path, contents: bytes, *, is_private: bool = False) -> None:
    """Only its owner can read a private file, at any moment. Any other keeps its mode."""
    target = destination(path)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    mode = 0o600 if is_private else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists() and not is_private:
                shutil.copymode(target, partial)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
