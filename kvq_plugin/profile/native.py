"""kvq's own profile file: safetensors, with a JSON header and a checksum in its metadata."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.versions import v1, v2, v3, v4
from kvq_plugin.text_formats import parse_json

METADATA_KEY = "kvq_profile"
READERS = {1: v1.read, 2: v2.read, 3: v3.read, 4: v4.read}


class _Header(v4.Header):
    format_version: int


def to_bytes(profile: Profile) -> bytes:
    probed, stored_probe = {}, None
    if probe := profile.probe:
        probed = {"keys": probe.keys, "values": probe.values}
        stored_probe = v3.StoredProbe(
            tokens=list(probe.tokens), keys=sorted(probe.keys), values=sorted(probe.values)
        )
    latent = profile.shaping.keys() & profile.latent_layers
    header = _Header(
        format_version=4 if latent else 3,  # the oldest that holds it, so that older peers read it
        model=v1.StoredModel(**profile.model.model_dump()),
        recipe=v3.StoredRecipe(**profile.recipe.model_dump()),
        layers=list(profile.layers),
        shaped_layers=sorted(profile.shaping.keys() - latent) or None,
        shaped_latent_layers=sorted(latent) or None,
        latent_layers=sorted(profile.latent_layers) or None,
        probe=stored_probe,
        expected_error={index: (*pair,) for index, pair in profile.expected_error.items()} or None,
    ).model_dump_json(exclude_none=True)
    tensors = {
        f"layers.{index}.{name}": scale
        for index, layer in profile.layers.items()
        for name, scale in layer.items()
    }
    tensors |= {
        v2.table_name(index, table): getattr(shaping, table)
        for index, shaping in profile.shaping.items()
        for table in (v4.TABLES if index in latent else v2.TABLES)
    }
    tensors |= {
        v3.probe_name(index, side): rows
        for side, layers in probed.items()
        for index, rows in layers.items()
    }
    # safetensors refuses shared memory.
    tensors = {name: tensors[name].cpu().contiguous().clone() for name in sorted(tensors)}
    metadata = {METADATA_KEY: header, v3.CHECKSUM_KEY: v3.checksum(header, tensors.items())}
    return _with_ordered_metadata(safetensors.torch.save(tensors, metadata), metadata)


def _with_ordered_metadata(file: bytes, metadata: dict[str, str]) -> bytes:
    """safetensors shuffles the metadata, which would give one profile several file hashes."""
    size = int.from_bytes(file[:8], "little")
    table = json.loads(file[8 : 8 + size]) | {"__metadata__": metadata}
    text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode().ljust(size)
    return b"".join([file[:8], text, memoryview(file)[8 + size :]])


def save_profile(profile: Profile, path: Path) -> None:
    with about_file(path):
        write_atomically(path, to_bytes(profile))


def read(tensors: Any) -> Profile:
    metadata = tensors.metadata()
    # Before the version is believed, since that may be what was damaged.
    if v3.CHECKSUM_KEY in metadata:
        stored = ((name, tensors.get_tensor(name)) for name in sorted(tensors.keys()))
        if v3.checksum(metadata[METADATA_KEY], stored) != metadata[v3.CHECKSUM_KEY]:
            raise InputError(f"is damaged: its checksum does not match; {v3.DAMAGED}")
    fields = parse_json(metadata[METADATA_KEY])
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"is damaged: it has no format version; {v3.DAMAGED}")
    if version not in READERS:
        raise InputError(f"has format version {version}, which this kvq cannot read; upgrade kvq")
    return READERS[version](fields, tensors)
