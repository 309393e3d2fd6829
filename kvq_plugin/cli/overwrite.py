"""Checks where a command will write, before its work and not after."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import destination

# Any of these makes a folder a model's.
_MODEL_CONFIGS = ("config.json", "params.json", "adapter_config.json")
# Near the start of the files that kvq writes, which people keep beside the model.
_OWN_MARKS = (
    b'"kvq_profile":',
    b"<title>What FP8 costs ",
    b"<title>What kvq4 costs ",
    b"<title>Two servers compared",
    b'"kvq_recording"',
    b'\n  "kv_cache": {\n    "dtype": ',
)
_MARK_WITHIN = 2**12


def require_replaceable(output: Path, *inputs: Path | None) -> None:
    """`output` can be written, and is no input and no part of a model."""
    with about_file(output):
        target = destination(output)
        tempfile.TemporaryFile(dir=target.parent).close()
        if not target.exists():
            return
        if any(path and path.exists() and path.samefile(target) for path in inputs):
            raise InputError("is an input too, and would be overwritten; name another file")
        if any(map(is_in_a_model, _names(output))) and not _is_own(target):
            raise InputError("is part of a model, and would be overwritten; name another file")


def _names(path: Path) -> Iterator[Path]:
    """Each link on the way counts: in the hub's cache, a model's folder holds only links."""
    yield path
    if path.is_symlink():
        yield from _names(path.parent / path.readlink())


def is_in_a_model(path: Path) -> bool:
    is_cached = path.parent.name == "blobs" and (path.parent.parent / "snapshots").is_dir()
    return is_cached or any((path.parent / name).exists() for name in _MODEL_CONFIGS)


def _is_own(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_MARK_WITHIN)
    return not start or any(mark in start for mark in _OWN_MARKS)
