"""The model that is fitted is the one in the checkpoint, or else it is refused."""

import json

import pytest
import torch

import kvq_plugin as kvq
from support.architectures import save_int4
from support.commands import refusal, succeed
from support.models import editing, save_gemma4, save_model

FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": True}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 256}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
MULTIMODAL = {
    "llava": {"vision_config": TOWER | {"model_type": "clip_vision_model"}},
    "mistral3": {"vision_config": TOWER},
    "gemma3": {
        "vision_config": TOWER | {"image_size": 32},
        "mm_tokens_per_image": 4,
        "text_config": {"head_dim": 32},
    },
    "qwen2_5_vl": {"vision_config": QWEN_TOWER, "text_config": {"rope_parameters": MROPE}},
    "glm4v": {"vision_config": QWEN_TOWER, "text_config": {"rope_parameters": MROPE}},
}


@pytest.fixture
def calibrating(tmp_path):
    (tmp_path / "text.txt").write_text("A kettle sings on the stove, and the rain goes on. " * 4)
    return lambda model: ["calibrate", model, "--text", tmp_path / "text.txt", "-o", tmp_path / "p"]


def verified(model, profile):
    flags = ["--length=128", "--tokens=128", "--no-recall", "--json"]
    return json.loads(succeed("verify", model, "--profile", profile, *flags))


def quantise(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale"] = weights[name].abs().max()[None] / 448
        weights[name] = (weights[name] / weights[f"{name}_scale"]).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (None, "would ignore model.layers.0.mlp.down_proj.weight_scale and 20 more"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "quantised by modelopt"),
        ({"quant_method": "home-made"}, "quantised by home-made"),
    ],
)
def test_quantisation_that_transformers_would_skip_is_refused(tmp_path, calibrating, scheme, cause):
    with editing(model := save_model(tmp_path / "model")) as (weights, config):
        quantise(weights)
        config |= {"quantization_config": scheme} if scheme else {}
    assert cause in refusal(*calibrating(model))
    assert not (tmp_path / "p").exists()


def test_a_missing_weight_is_refused_and_a_draft_heads_is_not(tmp_path, calibrating):
    with editing(model := save_model(tmp_path / "model")) as (weights, _):
        weights["mtp.layers.0.norm.weight"], weights["model.layers.3.norm.weight"] = (
            torch.ones(4) for _ in range(2)
        )
    succeed(*calibrating(model))
    with editing(model) as (weights, _):
        del weights["model.layers.1.self_attn.k_proj.weight"]
    assert "lacks model.layers.1.self_attn.k_proj.weight" in refusal(*calibrating(model))


def test_kv_scales_in_any_format_do_not_count_as_ignored_weights(tmp_path, calibrating):
    names = (
        "k_proj.output_scale",
        "q.scale",
        "k_fake_quantizer.qscale_act",
        "kv_cache_scaling_factor",
    )
    with editing(model := save_model(tmp_path / "model")) as (weights, _):
        weights.update({f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names})
    succeed(*calibrating(model))


def test_sparse_mla_is_refused(tmp_path, calibrating):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 3, "index_n_heads": 2}
    model = save_model(tmp_path / "model", "deepseek_v32", num_key_value_heads=4, **sizes)
    assert "MLA is sparse" in refusal(*calibrating(model))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_models_text_part_is_calibrated(tmp_path, calibrating, model_type):
    model = save_model(tmp_path / "model", model_type, **MULTIMODAL[model_type])
    succeed(*calibrating(model))
    succeed("export", tmp_path / "p", "--to", "compressed-tensors", "-o", tmp_path / "out")
    assert list(kvq.load_profile(tmp_path / "out").layers) == [0, 1, 2]
    succeed(*calibrating(model), "--recipe", "precise", "--max-model-len=256")
    assert list(kvq.load_profile(tmp_path / "p").shaping) == [0, 1, 2]
    assert verified(model, tmp_path / "p")["clipped"]["profile"] == 0


@pytest.mark.parametrize("shared", [0, 2])
@pytest.mark.parametrize("flags", [[], ["--per-head"]], ids=["by tensor", "by head"])
def test_heads_and_sharing_are_facts_of_each_layer(tmp_path, calibrating, shared, flags):
    model = save_gemma4(tmp_path / "model", num_kv_shared_layers=shared)
    succeed(*calibrating(model))
    profile = kvq.load_profile(tmp_path / "p")
    assert [len(layer.k_scale) for layer in profile.layers.values()] == [2, 1, 2, 1]
    succeed("export", tmp_path / "p", "--to", "compressed-tensors", "-o", tmp_path / "out", *flags)
    exported = kvq.load_profile(tmp_path / "out").layers
    assert [len(exported[index].k_scale) for index in (0, 1)] == [2 if flags else 1, 1]
    for scales in ("p", "out"):
        assert verified(model, tmp_path / scales)["clipped"]["profile"] == 0
    succeed("export", tmp_path / "p", "--to", "sglang-json", "--tp=4", "-o", tmp_path / "p.json")


def test_compressed_tensors_fp8_weights_give_the_plain_models_scales(tmp_path, calibrating):
    succeed(*calibrating(model := save_model(tmp_path / "model")), "--headroom=3")
    plain = kvq.load_profile(tmp_path / "p")
    with editing(model) as (weights, config):
        quantise(weights)
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8}},
            "ignore": ["lm_head"],
        }
    succeed(*calibrating(model), "--headroom=3")
    for index, layer in kvq.load_profile(tmp_path / "p").layers.items():
        assert (layer.k_scale / plain.layers[index].k_scale).log2().abs().max() <= 1


def test_4_bit_weights_give_the_scales_of_their_dequantised_copy(tmp_path, calibrating):
    found = []
    for model in (save_int4(tmp_path / "int4", tmp_path / "plain"), tmp_path / "plain"):
        succeed(*calibrating(model))
        found.append(
            [one.v_scale.tolist() for one in kvq.load_profile(tmp_path / "p").layers.values()]
        )
    assert found[0] == found[1]
