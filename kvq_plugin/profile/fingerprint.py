"""Fingerprints of a checkpoint's weights and configuration. Neither depends on its name."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.native import METADATA_KEY
from kvq_plugin.profile.tensor_file import open_tensors

# Reading all of a large model would take minutes, so each tensor gets an equal share of this.
SAMPLED_BYTES = 64 * 2**20
_LEAST_SHARE, _PAGE_BYTES, _MOST_PIECES = 256, 4096, 8
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")  # The engines take the first kind there is.
_TOKENIZER = ("tokenizer*", "vocab*", "merges.txt", "chat_template*", "*.model")
_NAMING_KEYS = ("auto_map", "name_or_path", "transformers_version")


class _Extent(NamedTuple):
    label: str
    path: Path
    start: int
    size: int


def weights_fingerprint(model: Path) -> str:
    """Of every tensor's name, type, shape and a sample of its bytes, however they are sharded."""
    files = sorted(model.iterdir()) if model.is_dir() else [model]
    for suffix in _WEIGHTS:
        if extents := [one for path in files if path.suffix == suffix for one in _extents(path)]:
            return _sampled(extents)
    raise InputError(f"{model} holds no weights that kvq can fingerprint")


def tokenizer_fingerprint(folder: Path) -> str:
    files = {path for pattern in _TOKENIZER for path in folder.glob(pattern) if path.is_file()}
    return _sampled([_whole(path) for path in files])


def fingerprint(facts: Mapping[str, Any]) -> str:
    """Of JSON-like facts, without the keys in which a configuration says where it came from."""
    return hashlib.sha256(json.dumps(_nameless(facts), sort_keys=True).encode()).hexdigest()


def _nameless(value: Any) -> Any:
    if isinstance(value, Mapping):
        named = ((str(key), one) for key, one in value.items())
        return {
            key: _nameless(one)
            for key, one in named
            if not key.startswith("_") and key not in _NAMING_KEYS
        }
    if isinstance(value, list | tuple):
        return list(map(_nameless, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "to_dict"):
        return _nameless(value.to_dict())
    # Another object's text could hold its address, which differs from start to start.
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _extents(path: Path) -> Iterator[_Extent]:
    if path.suffix != ".safetensors":
        yield _whole(path)
        return
    with open_tensors(path) as tensors, path.open("rb") as file:
        if METADATA_KEY in (tensors.metadata() or {}):
            return  # People keep a profile beside its model.
        header_bytes = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(header_bytes))
    table.pop("__metadata__", None)
    for name, entry in table.items():
        start, end = entry["data_offsets"]
        label = f"{name} {entry['dtype']} {entry['shape']}"
        yield _Extent(label, path, 8 + header_bytes + start, end - start)


def _whole(path: Path) -> _Extent:
    size = path.stat().st_size
    return _Extent(f"{path.suffix} {size}", path, 0, size)


def _sampled(extents: Sequence[_Extent]) -> str:
    share = max(SAMPLED_BYTES // max(len(extents), 1), _LEAST_SHARE)
    by_path: dict[Path, list[_Extent]] = {}
    for extent in extents:
        by_path.setdefault(extent.path, []).append(extent)
    digests = []
    for path, own in by_path.items():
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
