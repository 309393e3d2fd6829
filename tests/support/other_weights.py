"""Copies of a tiny model that have its shapes, and other numbers."""

import shutil

import torch

from support.models import editing


def reordered_copy(source, folder, head_size=64):
    """Each head's channels of Q and K, interleaved as another framework's checkpoint has them."""
    with editing(shutil.copytree(source, folder)) as (weights, _):
        for name, weight in weights.items():
            if ".q_proj." in name or ".k_proj." in name:
                by_pair = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2)
                weights[name] = by_pair.flatten(0, 2).contiguous()
    return folder


def fine_tuned_copy(source, folder, change=0.1):
    """Only the MLPs differ."""
    torch.manual_seed(1)
    with editing(shutil.copytree(source, folder)) as (weights, _):
        for name, weight in weights.items():
            if ".mlp." in name:
                weight += change * weight.std() * torch.randn_like(weight)
    return folder


def other_keys_copy(source, folder, size=10):
    """Its keys have other biases."""
    torch.manual_seed(1)
    with editing(shutil.copytree(source, folder)) as (weights, _):
        for name in (name for name in weights if name.endswith("k_proj.bias")):
            weights[name] = weights[name] + size * torch.randn_like(weights[name])
    return folder
