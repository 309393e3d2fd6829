"""Between profiles and snapshots."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.errors import InputError, about_file
from kvq_plugin.formats.registry import BY_NAME
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.profile import DEFAULT_HEADROOM, LayerScales, Profile, Recipe, scale_for
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.snapshot import Head, Snapshot
from kvq_plugin.runtime.worker_report import LayerState, ProfileInfo, WorkerState
from kvq_plugin.version import __version__

_PEERS_DIGITS = 16


def scales_as_lists(profile: Profile) -> dict[int, dict[str, list[float]]]:
    return {
        index: {name: scale.tolist() for name, scale in layer.items()}
        for index, layer in profile.layers.items()
    }


def describe(profile: Profile, path: Path) -> ProfileInfo:
    return ProfileInfo(
        path=str(path),
        sha256=digest(profile),
        file_sha256=_file_sha256(path.expanduser()),
        recipe=profile.recipe,
        model=profile.model,
    )


def peers_digest(sha256: str) -> str:
    """The value of KVQ_PEERS_PROFILE for the profile with this digest."""
    return sha256[:_PEERS_DIGITS]


def _file_sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    checksum = hashlib.sha256()
    with about_file(path), path.open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()


def snapshot_of(profile: Profile, path: Path) -> Snapshot:
    """A profile alone, with no engine and so no live figures."""
    layers = []
    for index in profile.layers:
        scales = profile.scales_in_force(index)
        heads = max(len(scales.k_scale), len(scales.v_scale))
        layer = LayerState(
            name=f"layers.{index}",
            index=index,
            backend=None,
            heads=HeadShard(0, heads, heads),
            reason="no engine is attached",
            attention_fallback_reason="no engine is attached",
            cache_format=profile.recipe.format.name,
            source="profile",
            transforms=profile.steps(index),
        )
        layer.record(scales)
        layers.append(layer)
    worker = WorkerState(
        engine=None,
        versions={"kvq": __version__},
        kernels="not in use",
        model=profile.model,
        profile=describe(profile, path),
        workers=0,
        replica="",
        layers=layers,
    )
    snapshot = merge([(worker, b"")])
    snapshot.status.workers = 0
    return snapshot


def live_profile(snapshot: Snapshot) -> Profile:
    """K and V scales for the traffic so far. Q is not observed, so it keeps its scale."""
    if any(layer.steps for layer in snapshot.status.layers):
        raise InputError(
            "this engine sees only shaped keys, whose range says nothing about the model's own; "
            "run `kvq calibrate` with --text of your traffic"
        )
    by_name = {layer.name: layer for layer in snapshot.scales.layers}
    layers, tokens = {}, 0
    for layer in snapshot.scales.layers:
        if layer.index is None:
            continue
        writer = by_name.get(layer.shares_with or "", layer)
        if not writer.tokens:
            cause = "kvq does not write it" if writer.tokens is None else "send some requests first"
            raise InputError(f"layer {layer.index} ({layer.name}) has not been observed: {cause}")
        factor = BY_NAME[layer.fp8_dtype].scale_factor
        q_scale = torch.tensor([layer.q_scale / factor]) if layer.q_scale else None
        layers[layer.index] = LayerScales(_covering(writer.k), _covering(writer.v), q_scale)
        tokens = max(tokens, writer.tokens)
    if not layers:
        raise InputError("this engine's KV cache is not FP8, so nothing was observed")
    recipe = Recipe(name="live", per="head", headroom=DEFAULT_HEADROOM, tokens=tokens)
    return Profile(layers, recipe, snapshot.status.model)


def _covering(heads: list[Head]) -> Tensor:
    return scale_for(torch.tensor([head.amax for head in heads]))
