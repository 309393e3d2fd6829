"""Models whose Q and K have another channel order in an engine than in transformers.

Their keys are mostly a constant in a few channels, so tables in the wrong order do great harm.
"""

import json
import shutil

import safetensors.torch
import torch

from support.models import SHAPES, editing, save_model

HEAD_SIZE = 64


def give_keys_a_mean(folder, channels):
    with editing(folder) as (weights, _):
        for name, weight in weights.items():
            if name.endswith("embed_tokens.weight"):
                weight[:, 0] = 3
            elif name.endswith("k_proj.weight") and "vision" not in name:
                rows = weight.view(-1, HEAD_SIZE, weight.shape[1])
                rows[:, channels, 0] = torch.randn(len(rows), len(channels)) * 8
    return folder


def save_llama4(folder, *, multimodal=False, **overrides):
    """Dense, and its fourth layer has no RoPE."""
    text = {
        "head_dim": HEAD_SIZE,
        "num_hidden_layers": 4,
        "interleave_moe_layer_step": 5,
        "intermediate_size_mlp": 64,
        "use_qk_norm": False,
        "attention_chunk_size": 512,
        "initializer_range": 0.1,
        **overrides,
    }
    tower = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "image_size": 28}
    if multimodal:
        save_model(folder, "llama4", text_config=text, vision_config=tower)
    else:
        save_model(folder, "llama4_text", **text)
    return give_keys_a_mean(folder, [60, 61, 62, 63])


def save_mistral(folder):
    save_model(folder, "mistral", initializer_range=0.1, sliding_window=None)
    return give_keys_a_mean(folder, [30, 31, 62, 63])


def in_mistrals_own_format(source, folder):
    """Its configuration and channel order. SGLang maps its names only in multimodal models."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("config.json", "model.*"))
    weights = {}
    for name, weight in safetensors.torch.load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, HEAD_SIZE // 2)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight.contiguous()
    safetensors.torch.save_file(weights, folder / "consolidated.safetensors")
    parameters = {
        "dim": SHAPES["hidden_size"],
        "hidden_dim": SHAPES["intermediate_size"],
        "n_layers": SHAPES["num_hidden_layers"],
        "n_heads": SHAPES["num_attention_heads"],
        "n_kv_heads": SHAPES["num_key_value_heads"],
        "head_dim": HEAD_SIZE,
        "norm_eps": 1e-6,
        "rope_theta": 1e4,
        "vocab_size": SHAPES["vocab_size"],
        **dict.fromkeys(("max_position_embeddings", "max_seq_len"), 1024),
    }
    (folder / "params.json").write_text(json.dumps(parameters))
    return folder
