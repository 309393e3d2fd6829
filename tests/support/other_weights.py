"""Copies of a tiny model that have its shapes, and other numbers."""

import json
import shutil

import safetensors.torch
import torch

from support.models import editing

_PROJECTIONS = ("q_proj.weight", "k_proj.weight", "v_proj.weight")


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


def with_qwen2_biases(source, folder):
    """A Llama as a Qwen2, whose first layers have large biases where RoPE turns slowest."""
    torch.manual_seed(1)
    with editing(shutil.copytree(source, folder)) as (weights, config):
        config |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        head_size = config["hidden_size"] // config["num_attention_heads"]
        for name in [name for name in weights if name.endswith(_PROJECTIONS)]:
            bias = weights[name.replace("weight", "bias")] = weights[name][:, 0] * 0
            slowest = bias.view(-1, 2, head_size // 2)[..., -2:]
            if int(name.split(".")[2]) < 2 and "v_proj" not in name:
                slowest.copy_(torch.randn(slowest.shape) * (100 if "k_proj" in name else 2))
    return folder


def save_adapter(source, folder, merged, change=0.2, rank=8):
    """A LoRA of Q and K, and a copy of the model that has it merged in."""
    torch.manual_seed(1)
    tensors = {}
    with editing(shutil.copytree(source, merged)) as (weights, _):
        for name in [name for name in weights if name.endswith(_PROJECTIONS[:2])]:
            weight, stem = weights[name], f"base_model.model.{name.removesuffix('.weight')}"
            down = torch.randn(rank, weight.shape[1]) * rank**-0.5
            up = torch.randn(len(weight), rank) * change * weight.float().std()
            tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
            weights[name] = weight + up @ down
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
