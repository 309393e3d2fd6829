"""vLLM's own model loader reads the compressed-tensors export."""

import pytest
import torch

from kvq_plugin.profile.native import save_profile
from support.commands import succeed
from support.models import make_profile, save_model
from support.vllm_cpu import make_config


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(
    ("model_type", "heads", "shard_size"), [("llama", 2, "500KB"), ("gpt2", 4, "1GB")]
)
def test_stock_layers_get_the_scales(tmp_path, load_model, model_type, heads, shard_size, per_head):
    model = save_model(
        tmp_path / "model", model_type, shard_size=shard_size, num_key_value_heads=heads
    )
    profile = make_profile(heads=heads, model_type=model_type, name=str(model))
    save_profile(profile, tmp_path / "p")
    flags = ["--per-head"] * per_head
    succeed("export", tmp_path / "p", "--to", "compressed-tensors", "-o", tmp_path / "out", *flags)

    config = make_config("auto", tmp_path / "out")
    load_model(config)
    layers = config.compilation_config.static_forward_context.values()
    for layer, stored in zip(layers, profile.layers.values(), strict=True):
        assert layer.kv_cache_dtype == "fp8"
        for name, scale in stored.items():
            expected = scale.expand(heads) if per_head else scale.max().reshape(1)
            assert torch.equal(getattr(layer, f"_{name}").flatten(), expected)
