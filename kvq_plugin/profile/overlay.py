"""Exports a profile as a compressed-tensors checkpoint: links to the weights, plus the scales."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.files import write_atomically
from kvq_plugin.profile.checkpoint import (
    CONFIG_NAME,
    INDEX_NAME,
    Checkpoint,
    open_folder,
    read_object,
)
from kvq_plugin.profile.checkpoint_scales import spelling_of
from kvq_plugin.profile.profile import Profile

SCALES_NAME = "kv_cache_scales.safetensors"


def export_overlay(profile: Profile, source: Path, target: Path, *, per_head: bool) -> None:
    profile.require_scales_only("a compressed-tensors checkpoint")
    with about_file(source):
        checkpoint = open_folder(source)
        profile.model.require_same_as(checkpoint.model)
        per_head &= any(len(layer.k_scale) > 1 for layer in profile.layers.values())
        scales = _named_scales(profile, checkpoint, per_head)
        config = _with_scheme(read_object(source, CONFIG_NAME, fold_case=False), per_head)
    weight_map = {name: str(file.relative_to(source)) for name, file in checkpoint.files.items()}
    index = {"metadata": {}, "weight_map": weight_map | dict.fromkeys(scales, SCALES_NAME)}
    files = {
        CONFIG_NAME: json.dumps(config, indent=2).encode(),
        INDEX_NAME: json.dumps(index, indent=2).encode(),
        SCALES_NAME: safetensors.torch.save(scales, {"format": "pt"}),
    }

    with about_file(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError("already exists; name a new folder")
        originals = [path for path in source.iterdir() if path.name.lower() not in files]
        with tempfile.TemporaryDirectory(prefix=".partial", dir=target.parent) as scratch:
            folder = Path(scratch, "overlay")
            folder.mkdir()
            for path in originals:
                (folder / path.name).symlink_to(path.resolve())
            for name, contents in files.items():
                write_atomically(folder / name, contents)
            folder.replace(target)


def _named_scales(profile: Profile, checkpoint: Checkpoint, per_head: bool) -> dict[str, Tensor]:
    tensors = list(checkpoint.layer_tensors())
    if any(map(spelling_of, tensors)):
        raise InputError("already has KV cache scales, which would load over the profile's")
    model = checkpoint.model
    count = model.layers or max(profile.layers) + 1
    modules = {one.index: one.attention_module for one in tensors if one.attention_module}
    if not modules or not model.attention_heads:
        raise InputError("has no attention layers that kvq recognises, or no config.json")

    named = {}
    for index, module in ((index, module) for index, module in modules.items() if index < count):
        # vLLM appends ".attn" for its attention layer, unless the name ends in that already.
        prefix = f"{module}.attn" if module.endswith(".attn") else module
        kv_heads = _kv_heads(profile, index, model.kv_heads or model.attention_heads)
        layer = dict(profile.layer(index, kv_heads).items())
        # Without a Q scale, some vLLM versions would use K's.
        for name, scale in ({"q_scale": Tensor([1.0])} | layer).items():
            heads = model.attention_heads if name == "q_scale" else kv_heads
            by_head = scale.repeat_interleave(heads // len(scale)).view(-1, 1, 1)
            named[f"{prefix}.{name}"] = by_head if per_head else scale.max().reshape(1)
    return named


def _kv_heads(profile: Profile, index: int, configured: int) -> int:
    """Layers can differ from the configuration's count, as Gemma 4's do."""
    if index not in profile.layers:
        return configured
    most = max(len(scale) for _, scale in profile.layers[index].items())
    return most if most > 1 or profile.recipe.per == "head" else configured


def _with_scheme(config: dict[str, Any], per_head: bool) -> dict[str, Any]:
    quantization = config.get("quantization_config") or {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "quantization_status": "frozen",
        "config_groups": {},
        "ignore": [],
    }
    if (method := quantization.get("quant_method")) != "compressed-tensors":
        raise InputError(f"is quantised with {method}, which cannot be combined; use KVQ_PROFILE")
    scheme = {
        "type": "float",
        "num_bits": 8,
        "symmetric": True,
        "dynamic": False,
        "strategy": "attn_head" if per_head else "tensor",
    }
    return {**config, "quantization_config": {**quantization, "kv_cache_scheme": scheme}}
