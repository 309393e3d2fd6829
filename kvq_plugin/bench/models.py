"""The models that the engine suites load with dummy weights, and random profiles for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.formats.registry import ADDED
from kvq_plugin.profile.identity import uses_mla
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.profile import LayerScales, Profile, Recipe
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.shaping.latent import LatentShaping
from kvq_plugin.shaping.transform import Shaping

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
DEEPSEEK_RANK: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "num_hidden_layers": 16,
    "first_k_dense_replace": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 20480,
    "rope_theta": 10000.0,
    "vocab_size": 4096,
    "torch_dtype": "bfloat16",
}


def write_profile(folder: Path, config: Mapping[str, Any], cache_dtype: str = "fp8") -> str:
    """Every layer gets every transform. Kernel times do not depend on the tables' values."""
    layers, length = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache: Any = cache_dtype if cache_dtype in ADDED else None
    shaping: dict[int, Shaping | LatentShaping] = {
        layer: LatentShaping(torch.randn(config["qk_rope_head_dim"]), *torch.ones(3, 1))
        if uses_mla(config)
        else random_shaping(config["num_key_value_heads"], head_size)
        for layer in layers
    }
    profile = Profile(
        dict.fromkeys(layers, LayerScales(torch.ones(1), torch.ones(1))),
        Recipe(
            name="precise", max_model_len=length, rope=describe_rope(config, length), cache=cache
        ),
        shaping=shaping,
        latent_layers=frozenset(layers if uses_mla(config) else ()),
    )
    save_profile(profile, path := folder / f"{cache or 'precise'}.kvq")
    return str(path)
