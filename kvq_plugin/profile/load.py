"""Reads a profile from any format, which it tells by content and not by name."""

import json
import os
from pathlib import Path

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile import checkpoint, checkpoint_scales, native, scale_json
from kvq_plugin.profile.locate import locate
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.tensor_file import open_tensors

_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Read a kvq profile, a scales JSON, or a checkpoint's scales from its file or folder.

    `hf://ORG/REPO` names one on the hub. Raises ValueError, in one line that names the file and the
    cause.
    """
    path = locate(Path(path)).expanduser()
    with about_file(path):
        if path.is_dir():
            return checkpoint_scales.read_folder(path)
        if path.name.lower() in (checkpoint.INDEX_NAME, checkpoint.CONFIG_NAME) and path.exists():
            return checkpoint_scales.read_folder(path.parent)
        if path.exists() and not path.is_file():
            raise InputError("is not a regular file")
        if not _is_safetensors(path):
            return scale_json.read(path)
        with open_tensors(path) as tensors:
            if native.METADATA_KEY in (tensors.metadata() or {}):
                return native.read(tensors)
            names = tensors.keys()
        return checkpoint_scales.read_file(path, names)


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    # A header's length is 64 bits, and its upper half is zero. No text starts like that.
    if start[4:8] == bytes(4):
        return True
    if start.startswith(_PICKLE_STARTS):
        raise InputError("is a pickle or an archive, which kvq never opens")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer; fetch the file with `git lfs pull`")
    is_json = start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{")
    return path.suffix.lower() == ".safetensors" and not is_json
