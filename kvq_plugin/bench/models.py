"""The models that the engine suites load with dummy weights, and random profiles for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.profile.rope import describe_rope

LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 10000.0,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def write_profile(folder: Path, config: Mapping[str, Any], cache_dtype: str = "fp8") -> str:
    """Every layer gets every transform. Kernel times do not depend on the tables' values."""
    layers, length = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache: Any = cache_dtype if cache_dtype in ADDED else None
    profile = Profile(
        dict.fromkeys(layers, LayerScales(torch.ones(1), torch.ones(1))),
        Recipe(
            name="precise", max_model_len=length, rope=describe_rope(config, length), cache=cache
        ),
        shaping={
            layer: random_shaping(config["num_key_value_heads"], head_size) for layer in layers
        },
    )
    save_profile(profile, path := folder / f"{cache or 'precise'}.kvq")
    return str(path)
