"""Profiles on vLLM's own models, where they differ from those of transformers."""

import pytest
import safetensors.torch

from support.vllm_cpu import make_config, snapshot, started

# isort: split
from vllm.distributed import parallel_state

import kvq_plugin as kvq
from kvq_plugin.shaping.op import shape_qk
from kvq_plugin.shaping.tables import ShapingTables
from support.commands import succeed
from support.models import make_shaped_profile, save_gemma4, save_model
from support.operator import assert_as_checked
from support.reordered_models import HEAD_SIZE, save_llama4


def attention_layers(config):
    return list(config.compilation_config.static_forward_context.values())


@pytest.fixture
def calibrated(tmp_path, use_profile):
    def calibrate(model, *flags):
        succeed("calibrate", model, "-o", tmp_path / "fitted", *flags)
        use_profile(profile := kvq.load_profile(tmp_path / "fitted"))
        return profile

    return calibrate


def test_the_transformers_backend_takes_the_profile(tmp_path, use_profile, load_model):
    model = save_model(tmp_path / "model", "granite")
    use_profile(profile := make_shaped_profile(model_type="granite"))
    config = make_config(model=model, model_impl="transformers")
    status = snapshot(started(config, load_model(config, "FLASHINFER"))).status
    assert [(one.index, len(one.steps)) for one in status.layers] == [(0, 4), (1, 4), (2, 0)]
    assert attention_layers(config)[2]._k_scale == profile.layers[2].k_scale.max()


def test_llama_4s_keys_are_shaped_as_they_were_fitted(tmp_path, calibrated, load_model):
    model = save_llama4(tmp_path / "model")
    profile, config = calibrated(model, "--recipe=precise"), make_config(model=model)
    started(config, network := load_model(config, "FLASHINFER"))
    weights = safetensors.torch.load_file(model / "model.safetensors")

    def shaped(projection, tables, scale):
        rows = projection.T.unflatten(1, (2, HEAD_SIZE)).bfloat16()  # a key for each input channel
        return shape_qk(rows, rows, scale, tables)[1].float()

    for index, shaping in profile.shaping.items():
        module = network.model.layers[index].self_attn
        stored = weights[f"model.layers.{index}.self_attn.k_proj.weight"]
        loaded, tables = module.qkv_proj.weight[256:384], ShapingTables.of(shaping, "cpu")
        assert not loaded.equal(stored.bfloat16())
        served = shaped(loaded, module.attn.impl.kvq.tables, shaping.key_scale)
        assert (served == shaped(stored, tables, shaping.key_scale)).float().mean() > 0.98
    assert len(profile.shaping) == 4


@pytest.mark.parametrize("shared", [0, 2])
@pytest.mark.newest
def test_gemma_4s_layers_have_heads_of_their_own_on_four_ranks(
    tmp_path, calibrated, load_model, monkeypatch, shared
):
    model = save_gemma4(tmp_path / "model", num_kv_shared_layers=shared)
    profile, workers = calibrated(model), []
    group = parallel_state.get_tp_group()
    monkeypatch.setattr(group, "world_size", 4)
    for rank in range(4):
        monkeypatch.setattr(group, "rank_in_group", rank)
        config = make_config(model=model)
        config.parallel_config.tensor_parallel_size = 4
        workers.append(started(config, load_model(config, "TRITON_ATTN")))
    layers = snapshot(*workers).scales.layers
    assert [len(layer.k) for layer in layers] == [2, 1, 2, 1]
    for layer in layers:
        stored = profile.layers[layer.index % 2 if shared else layer.index]
        assert [head.scale for head in layer.v] == stored.v_scale.tolist()


@pytest.mark.newest
def test_check_foresees_gemma_4s_shared_caches(tmp_path, calibrated, load_model):
    model = save_gemma4(tmp_path / "model", num_kv_shared_layers=2)
    calibrated(model)
    config = make_config(model=model)
    status = snapshot(started(config, load_model(config, "TRITON_ATTN"))).status
    assert_as_checked(status.model_dump(), model, "--attention-backend=TRITON_ATTN")
