"""vLLM's own model loader reads the compressed-tensors export."""

import pytest
import torch

from support.vllm_cpu import make_config

# isort: split
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

from kvq_plugin.profile.native import save_profile
from support.commands import succeed
from support.models import make_profile, save_model


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    rendezvous = f"file://{tmp_path_factory.mktemp('ranks') / 'store'}"
    with set_current_vllm_config(make_config()):
        init_distributed_environment(1, 0, rendezvous, 0, backend="gloo")
        initialize_model_parallel(1, 1, backend="gloo")


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(
    ("model_type", "heads", "shard_size"), [("llama", 2, "500KB"), ("gpt2", 4, "1GB")]
)
def test_stock_layers_get_the_scales(
    tmp_path, monkeypatch, model_type, heads, shard_size, per_head
):
    model = save_model(
        tmp_path / "model", model_type, shard_size=shard_size, num_key_value_heads=heads
    )
    profile = make_profile(heads=heads, model_type=model_type, name=str(model))
    save_profile(profile, tmp_path / "p")
    flags = ["--per-head"] * per_head
    succeed("export", tmp_path / "p", "--to", "compressed-tensors", "-o", tmp_path / "out", *flags)

    # Without a card, vLLM chooses no backend and has no allocator to trim.
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(attention, "get_attn_backend", lambda *_, **__: FlashAttentionBackend)
    config = make_config("auto", tmp_path / "out")
    config.quant_config = VllmConfig.get_quantization_config(
        config.model_config, config.load_config
    )
    with set_current_vllm_config(config):
        get_model(vllm_config=config)

    layers = config.compilation_config.static_forward_context.values()
    for layer, stored in zip(layers, profile.layers.values(), strict=True):
        assert layer.kv_cache_dtype == "fp8"
        for name, scale in stored.items():
            expected = scale.expand(heads) if per_head else scale.max().reshape(1)
            assert torch.equal(getattr(layer, f"_{name}").flatten(), expected)
