"""Fingerprints of a checkpoint's weights and configuration. Neither depends on its name."""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.native import METADATA_KEY
from kvq_plugin.profile.tensor_file import open_tensors

# Reading all of a large model would take minutes, so each tensor gets an equal share of this.
SAMPLED_BYTES = 64 * 2**20
_LEAST_SHARE, _PAGE_BYTES, _MOST_PIECES = 256, 4096, 8
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SAFETENSORS_CHECKPOINTS = ("model", "consolidated")
_OTHER_LOAD_FORMATS = ("pt", "npcache", "gguf")  # These pass over safetensors.
# A file without a table of tensors is sampled block by block, so that no matrix is missed.
_BLOCK_BYTES, _MOST_BLOCKS = 2**18, 2**16
_TOKENIZER = ("tokenizer*", "vocab*", "merges.txt", "chat_template*", "*.model")
_NAMING_KEYS = ("auto_map", "name_or_path", "transformers_version")


class _Extent(NamedTuple):
    label: str
    path: Path
    start: int
    size: int


def weights_fingerprint(model: Path, load_format: str = "auto") -> str:
    """Of a sample of every tensor that an engine may have loaded from this folder or file.

    Safetensors count by each tensor's name, type and shape, however they are sharded.
    """
    files = _weight_files(model)
    tensors = {path: _tensors(path) for path in files if path.suffix == ".safetensors"}
    extents = [one for found in tensors.values() for one in found]
    is_checkpoint = any(
        found and path.name.startswith(_SAFETENSORS_CHECKPOINTS) for path, found in tensors.items()
    )
    if load_format in _OTHER_LOAD_FORMATS or not is_checkpoint:
        kind = load_format if load_format in _OTHER_LOAD_FORMATS else ""
        extents += _blocks([path for path in files if path not in tensors], kind)
    if not extents:
        raise InputError(f"{model} holds no weights that kvq can fingerprint")
    return _sampled(extents)


def tokenizer_fingerprint(folder: Path) -> str:
    files = {path for pattern in _TOKENIZER for path in folder.glob(pattern) if path.is_file()}
    return _sampled([_whole(path) for path in files])


def fingerprint(facts: Mapping[str, Any]) -> str:
    """Of JSON-like facts, without the keys in which a configuration says where it came from."""
    return hashlib.sha256(json.dumps(_without_names(facts), sort_keys=True).encode()).hexdigest()


def _without_names(value: Any) -> Any:
    if isinstance(value, Mapping):
        named = ((str(key), one) for key, one in value.items())
        return {
            key: _without_names(one)
            for key, one in named
            if not key.startswith("_") and key not in _NAMING_KEYS
        }
    if isinstance(value, list | tuple):
        return list(map(_without_names, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "to_dict"):
        return _without_names(value.to_dict())
    # Another object's text could hold its address, which differs from start to start.
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _weight_files(model: Path) -> list[Path]:
    if not model.is_dir():  # It may be the first of several parts.
        stem = re.sub(r"-\d+(?=-of-\d+\.)", "-*", glob.escape(model.name))
        return sorted(model.parent.glob(stem))
    files = set(model.iterdir())
    for index in model.glob("[!.]*.index.json"):  # Its shards may lie in a subfolder.
        with contextlib.suppress(ValueError, LookupError, TypeError):  # Then no engine has read it.
            files |= {model / one for one in json.loads(index.read_bytes())["weight_map"].values()}
    found = (one for one in files if one.suffix in _WEIGHTS and not one.name.startswith("."))
    return sorted(filter(Path.is_file, found))


def _tensors(path: Path) -> list[_Extent]:
    """Empty for an unreadable file, such as an LFS pointer: the engine has not loaded it."""
    try:
        with open_tensors(path) as tensors, path.open("rb") as file:
            if METADATA_KEY in (tensors.metadata() or {}):
                return []  # People keep a profile beside its model.
            header_bytes = int.from_bytes(file.read(8), "little")
            table = json.loads(file.read(header_bytes))
    except InputError:
        return []
    table.pop("__metadata__", None)
    extents = []
    for name, entry in table.items():
        start, end = entry["data_offsets"]
        label = f"{name} {entry['dtype']} {entry['shape']}"
        extents.append(_Extent(label, path, 8 + header_bytes + start, end - start))
    return extents


def _blocks(files: Sequence[Path], load_format: str) -> Iterator[_Extent]:
    wholes = list(map(_whole, files))
    size = max(_BLOCK_BYTES, sum(one.size for one in wholes) // _MOST_BLOCKS)
    for label, path, _, end in wholes:
        for start in range(0, end, size):
            yield _Extent(f"{load_format} {label} {start}", path, start, min(size, end - start))


def _whole(path: Path) -> _Extent:
    size = path.stat().st_size
    return _Extent(f"{path.suffix} {size}", path, 0, size)


def _sampled(extents: Sequence[_Extent]) -> str:
    share = max(SAMPLED_BYTES // max(len(extents), 1), _LEAST_SHARE)
    digests = []
    for path, own in groupby(extents, lambda extent: extent.path):
        with about_file(path), path.open("rb") as file:
            for extent in own:
                pieces = (os.pread(file.fileno(), *piece) for piece in _pieces(extent, share))
                digests.append(hashlib.sha256(b"".join([extent.label.encode(), *pieces])).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _pieces(extent: _Extent, share: int) -> list[tuple[int, int]]:
    """Lengths and offsets: all of a small tensor, and evenly spaced parts of a large one."""
    if extent.size <= share:
        return [(extent.size, extent.start)]
    count = min(max(share // _PAGE_BYTES, 1), _MOST_PIECES)
    return [(share // count, extent.start + extent.size * at // count) for at in range(count)]
