"""Reads the KV scales that quantisation tools leave in a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.checkpoint import (
    CONFIG_NAME,
    Checkpoint,
    LayerTensor,
    open_folder,
    read_object,
)
from kvq_plugin.profile.identity import MAX_LAYERS, ModelIdentity, text_config
from kvq_plugin.profile.profile import Profile, Recipe, layer_from, require_layers
from kvq_plugin.profile.tensor_file import open_tensors, read_scale

# Each format's spelling within a layer. The group is q, k, v or kv.
_MODULE = r"(?:self_attn|self_attention|attn|attention|mixer)(?:\.attn)?"
_SPELLINGS = {
    "compressed-tensors": re.compile(rf"{_MODULE}\.([qkv])_scale"),
    "modelopt": re.compile(rf"{_MODULE}\.\w+_proj\.([qkv])_scale"),
    "quark": re.compile(rf"{_MODULE}\.([qkv])_proj\.output_scale"),
    "hunyuan": re.compile(rf"{_MODULE}\.(q|[kv](?=_cache))(?:_cache)?\.scale"),
    "mistral": re.compile(rf"{_MODULE}\.([qkv]|kv)_fake_quantizer\.qscale_act"),
    "tensorrt-llm": re.compile(rf"{_MODULE}\.(kv)_cache_scaling_factor"),
    "kv-scale": re.compile(rf"{_MODULE}(?:\.\w+_proj)?\.(kv)_scale"),
}
_ATTENTION_TYPES = ("attention", "full_attention", "sliding_attention", "chunked_attention")


def read_folder(folder: Path) -> Profile:
    checkpoint = open_folder(folder)
    _require_fp8(checkpoint.config, read_object(folder, "hf_quant_config.json"))
    return read(checkpoint)


def read_file(path: Path, names: Iterable[str]) -> Profile:
    profile = read(Checkpoint(dict.fromkeys(names, path), {}, ModelIdentity()))
    if profile.recipe.name == "tensorrt-llm":  # INT8 scales have the same name.
        _require_fp8(read_object(path.parent, CONFIG_NAME), {})
    return profile


def read(checkpoint: Checkpoint) -> Profile:
    # Layers past the configured count belong to a built-in draft model.
    count = checkpoint.model.layers or MAX_LAYERS
    has_draft = bool(text_config(checkpoint.config).get("num_nextn_predict_layers"))
    tensors = [one for one in checkpoint.layer_tensors() if one.index < count or not has_draft]
    found = {tensor: spelling for tensor in tensors if (spelling := spelling_of(tensor))}
    if not found:
        raise InputError("holds no KV cache scales; make them with `kvq calibrate`")
    if len(stacks := {tensor.stack for tensor in found}) > 1:
        raise InputError(f"has scales for several stacks of layers: {', '.join(sorted(stacks))}")

    scales = _read_scales(checkpoint, {tensor: kinds for tensor, (_, kinds) in found.items()})
    layers = {index: layer_from(index, _q_by_kv_head(named)) for index, named in scales.items()}
    tool = min(name for name, kinds in found.values() if kinds != "q")
    profile = Profile(layers, Recipe(name=tool), checkpoint.model)
    in_stack = [tensor for tensor in tensors if tensor.stack in stacks]
    require_layers(set(layers), _attention_layers(checkpoint, in_stack, max(layers) + 1))
    return profile


def spelling_of(tensor: LayerTensor) -> tuple[str, str] | None:
    """If the tensor is a KV scale: its format, and which of q, k and v it scales."""
    matches = ((name, pattern.fullmatch(tensor.rest)) for name, pattern in _SPELLINGS.items())
    return next(((name, match[1]) for name, match in matches if match), None)


def names_a_scale(name: str) -> bool:
    """Whether a tensor's whole name is that of a KV scale, in any format."""
    return any(re.search(rf"\.{one.pattern}$", name) for one in _SPELLINGS.values())


def _read_scales(
    checkpoint: Checkpoint, wanted: dict[LayerTensor, str]
) -> dict[int, dict[str, Tensor]]:
    by_file = defaultdict(list)
    for tensor in wanted:
        by_file[checkpoint.files[tensor.name]].append(tensor)
    scales: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for path, tensors in by_file.items():
        with open_tensors(path) as file:
            for tensor in tensors:
                scale = read_scale(file, tensor.name)
                for name in (f"{kind}_scale" for kind in wanted[tensor]):
                    known = scales[tensor.index].get(name)
                    if known is not None and not known.equal(scale):
                        raise InputError(f"layer {tensor.index} has two different {name}s")
                    scales[tensor.index][name] = scale.clone()
    return scales


def _q_by_kv_head(scales: dict[str, Tensor]) -> dict[str, Tensor]:
    """Checkpoints scale each query head; attention scales each group that shares a KV head."""
    q, k = scales.get("q_scale"), scales.get("k_scale")
    if q is None or k is None or len(q) % len(k) or not bool((q > 0).all()):
        return scales
    return {**scales, "q_scale": q.view(len(k), -1).amax(dim=1)}


def _attention_layers(checkpoint: Checkpoint, tensors: list[LayerTensor], seen: int) -> set[int]:
    """The layers that must have scales. In a hybrid model, not all do."""
    layers = set(range(checkpoint.model.layers or seen))
    with_keys = {tensor.index for tensor in tensors if tensor.attention_module}
    types = text_config(checkpoint.config).get("layer_types")
    if with_keys:
        return with_keys | (layers - {tensor.index for tensor in tensors})
    if isinstance(types, list):
        return {index for index, kind in enumerate(types) if kind in _ATTENTION_TYPES}
    return set() if any(tensor.rest.startswith("mixer.") for tensor in tensors) else layers


def _require_fp8(config: dict[str, Any], modelopt: dict[str, Any]) -> None:
    scheme = _member(config, "quantization_config", "kv_cache_scheme")
    if isinstance(scheme, dict):
        kind = f"{scheme.get('type', 'float')}{scheme.get('num_bits', 8)}".lower()
    else:
        named = (_member(one, "quantization", "kv_cache_quant_algo") for one in (modelopt, config))
        kind = str(scheme or next(filter(None, named), "fp8"))
    if kind.lower() not in ("float8", "fp8"):
        raise InputError(f"its KV cache scales are for {kind}, not FP8")


def _member(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
