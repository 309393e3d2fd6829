"""Finds the tensors and the configuration of a checkpoint, without loading its weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.profile.tensor_file import MAX_HEADER_BYTES, open_tensors
from kvq_plugin.text_formats import read_json, validated

CONFIG_NAME = "config.json"
INDEX_NAME = "model.safetensors.index.json"

_LAYER_TENSOR = re.compile(r"(?P<stack>(?:[^.]+\.)*?)(?P<index>[0-9]{1,9})\.(?P<rest>.+)")
_OTHER_STACK = re.compile(r"vision|visual|audio|encoder|projector|mtp|draft")
_KEY_WEIGHT = re.compile(r"(.+)\.(?:k_proj|qkv_proj|wqkv|c_attn|query_key_value)\.q?weight\w*")


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class LayerTensor:
    """A tensor of the language model, as in `model.layers.` `3` `self_attn.k_scale`."""

    name: str
    stack: str
    index: int
    rest: str  # in lower case, like `stack`

    @property
    def attention_module(self) -> str | None:
        """The attention module's name, if this is the weight that makes its keys."""
        match = _KEY_WEIGHT.fullmatch(self.rest)
        return self.name[: -len(self.rest)] + match[1] if match else None


@dataclass(frozen=True)
class Checkpoint:
    files: dict[str, Path]  # by tensor name
    config: dict[str, Any]
    model: ModelIdentity

    def layer_tensors(self) -> Iterable[LayerTensor]:
        for name in self.files:
            match = _LAYER_TENSOR.fullmatch(name.lower())
            if match and not _OTHER_STACK.search(match["stack"]):
                yield LayerTensor(name, match["stack"], int(match["index"]), match["rest"])


def open_folder(folder: Path) -> Checkpoint:
    if index := find(folder, INDEX_NAME):
        files = _indexed_files(index)
    else:
        shards = sorted(path for path in folder.iterdir() if _is_shard(path))
        if not shards:
            raise InputError("has no .safetensors files; kvq never opens pickled weights")
        files = {}
        for shard in shards:
            with open_tensors(shard) as tensors:
                files.update(dict.fromkeys(tensors.keys(), shard))
    config = read_object(folder, CONFIG_NAME)
    with about_file(folder / CONFIG_NAME):
        return Checkpoint(files, config, ModelIdentity.from_config(config, str(folder.resolve())))


def find(folder: Path, name: str) -> Path | None:
    """The file of that name, in any letter case."""
    matches = (path for path in sorted(folder.iterdir()) if path.name.lower() == name.lower())
    return folder / name if (folder / name).exists() else next(matches, None)


def read_object(folder: Path, name: str, *, fold_case: bool = True) -> dict[str, Any]:
    """A JSON object of the folder's; empty if there is no such file."""
    path = find(folder, name)
    value = read_json(path, fold_case=fold_case) if path else {}
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object")
    return value


def _is_shard(path: Path) -> bool:
    # macOS leaves "._" companions beside copied files.
    return path.suffix.lower() == ".safetensors" and not path.name.startswith(".")


def _indexed_files(path: Path) -> dict[str, Path]:
    document = read_json(path, max_bytes=MAX_HEADER_BYTES, fold_case=False)
    if isinstance(document, dict):
        document = {key.lower(): value for key, value in document.items()}
    with about_file(path):
        weight_map = validated(_Index, document).weight_map
        shards = {}
        for shard in set(weight_map.values()):
            if Path(shard).is_absolute() or ".." in Path(shard).parts or "\0" in shard:
                raise InputError(f"names {shard!r}, which is outside its folder")
            shards[shard] = find(path.parent, shard) or path.parent / shard
    return {name: shards[shard] for name, shard in weight_map.items()}
