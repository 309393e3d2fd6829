import json

import pytest
import torch
from safetensors.torch import save_file

import kvq_plugin as kvq
from kvq_plugin.profile.native import save_profile
from kvq_plugin.runtime.profiles import scales_as_lists
from support.commands import refusal, succeed
from support.models import make_profile, save_model

LAYER = "model.layers.{}.self_attn"


def scales(pattern=LAYER + ".{}_scale", layers=(0, 1), value=0.02, **options):
    return {
        pattern.format(i, side, side): torch.tensor(value, **options)
        for i in layers
        for side in "kv"
    }


def folder_with(tmp_path, tensors, **config):
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "tool"),
    [
        (LAYER + ".{}_scale", "compressed-tensors"),
        (LAYER + ".attn.{}_scale", "compressed-tensors"),
        ("language_model." + LAYER + ".{}_scale", "compressed-tensors"),
        ("transformer.h.{}.attn.{}_scale", "compressed-tensors"),
        ("Model.Layers.{}.Self_Attn.{}_SCALE", "compressed-tensors"),
        (LAYER + ".{}_proj.{}_scale", "modelopt"),
        (LAYER + ".qkv_proj.{}_scale", "modelopt"),
        ("backbone.layers.{}.mixer.{}_proj.{}_scale", "modelopt"),
        (LAYER + ".{}_proj.output_scale", "quark"),
        (LAYER + ".kv_scale", "kv-scale"),
        (LAYER + ".qkqkv_proj.{}_scale", "modelopt"),
        (LAYER + ".{}_cache.scale", "hunyuan"),
        ("layers.{}.attention.{}_fake_quantizer.qscale_act", "mistral"),
        ("layers.{}.attention.kv_fake_quantizer.qscale_act", "mistral"),
        ("transformer.layers.{}.attention.kv_cache_scaling_factor", "tensorrt-llm"),
    ],
)
def test_each_spelling_of_a_scale_gives_that_scale(tmp_path, pattern, tool):
    decoys = {
        LAYER.format(0) + ".k_proj.weight_scale": torch.tensor(9.0),
        "vision_tower.layers.0.self_attn.k_scale": torch.tensor(9.0),
    }
    folder = folder_with(tmp_path, scales(pattern) | decoys)
    for path in (folder, folder / "model.safetensors"):
        profile = kvq.load_profile(path)
        expected = {"k_scale": [pytest.approx(0.02)], "v_scale": [pytest.approx(0.02)]}
        assert scales_as_lists(profile) == {0: expected, 1: expected}
        assert profile.recipe.name == tool


@pytest.mark.parametrize("name", ["q_scale", "q.scale", "q_fake_quantizer.qscale_act"])
def test_each_spelling_of_qs_scale(tmp_path, name):
    tensors = scales(layers=[0]) | {f"{LAYER.format(0)}.{name}": torch.tensor(3.0)}
    assert kvq.load_profile(folder_with(tmp_path, tensors)).layers[0].q_scale == 3


def test_tensorrt_llms_int8_scales_are_refused(tmp_path):
    tensors = scales("transformer.layers.{}.attention.kv_cache_scaling_factor")
    folder = folder_with(tmp_path, tensors, quantization={"kv_cache_quant_algo": "INT8"})
    for path in (folder, folder / "model.safetensors"):
        assert "for INT8, not FP8" in refusal("inspect", path)


def test_per_head_bf16_scales_and_query_heads(tmp_path):
    tensors = scales(layers=[0], value=[[[0.5]], [[0.25]]], dtype=torch.bfloat16)
    tensors[LAYER.format(0) + ".q_scale"] = torch.tensor([1.0, 2, 4, 3]).view(4, 1, 1)
    (layer,) = scales_as_lists(kvq.load_profile(folder_with(tmp_path, tensors))).values()
    assert layer == {"k_scale": [0.5, 0.25], "v_scale": [0.5, 0.25], "q_scale": [2, 4]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_shards_with_scales_are_opened(tmp_path, encoding):
    weight_map = {"model.embed_tokens.weight": "absent.safetensors"}
    for index in (0, 1):
        save_file(scales(layers=[index]), tmp_path / f"Part-{index}.SAFETENSORS")
        weight_map |= dict.fromkeys(scales(layers=[index]), f"part-{index}.safetensors")
    index = json.dumps({"Weight_Map": weight_map}, indent=1).replace("\n", "\r\n")
    (tmp_path / "model.safetensors.index.json").write_bytes(index.encode(encoding))
    assert list(kvq.load_profile(tmp_path).layers) == [0, 1]
    (tmp_path / "Part-1.SAFETENSORS").unlink()
    assert "part-1.safetensors: No such file" in refusal("inspect", tmp_path)


def test_layers_without_attention_need_no_scales(tmp_path):
    weights = {f"{LAYER.format(i)}.k_proj.weight": torch.ones(1) for i in (0, 2)}
    weights["model.layers.1.mamba.in_proj.weight"] = torch.ones(1)
    assert list(
        kvq.load_profile(folder_with(tmp_path, scales(layers=[0, 2]) | weights)).layers
    ) == [0, 2]
    types = ["full_attention", "linear_attention", "sliding_attention"]
    assert list(
        kvq.load_profile(folder_with(tmp_path, scales(layers=[0, 2]), layer_types=types)).layers
    ) == [0, 2]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (scales(layers=[0, 2]), {}, "has no scales for layer 1"),
        (scales(), {"num_hidden_layers": 3}, "has no scales for layer 2"),
        (
            scales() | {LAYER.format(2) + ".k_proj.weight": torch.ones(1)},
            {},
            "no scales for layer 2",
        ),
        (scales() | {LAYER.format(2) + ".k_scale": torch.ones(1)}, {}, "layer 2 has no v_scale"),
        (scales(value=0.0), {}, "layer 0: k_scale is 0"),
        (scales() | scales(LAYER + ".kv_scale", value=0.5), {}, "two different"),
        ({"lm_head.weight": torch.ones(1)}, {}, "holds no KV cache scales"),
        (scales(), {"quantization_config": {"kv_cache_scheme": {"type": "int"}}}, "for int8"),
    ],
)
def test_a_bad_checkpoint_is_named_with_its_cause(tmp_path, tensors, config, cause):
    line = refusal("inspect", folder_with(tmp_path, tensors, **config))
    assert str(tmp_path) in line
    assert cause in line


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    index = {"weight_map": {LAYER.format(0) + ".k_scale": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its folder" in refusal("inspect", tmp_path)


def test_an_overlay_links_the_weights_and_reads_back(tmp_path):
    model = save_model(tmp_path / "model")
    before = {path: path.read_bytes() for path in model.iterdir()}
    profile = make_profile(name=str(model))
    save_profile(profile, tmp_path / "p")
    export = ["export", tmp_path / "p", "--to", "compressed-tensors", "--per-head", "-o"]
    succeed(*export, tmp_path / "out")

    assert (tmp_path / "out/model.safetensors").readlink() == model / "model.safetensors"
    read_back = kvq.load_profile(tmp_path / "out")
    assert all(read_back.layers[i].v_scale.equal(profile.layers[i].v_scale) for i in range(3))
    assert "already exists" in refusal(*export, model)
    assert "already has KV cache scales" in refusal(
        *export, tmp_path / "x", "--model", tmp_path / "out"
    )
    other = save_model(tmp_path / "other", num_hidden_layers=2)
    assert "layers 3 against 2" in refusal(*export, tmp_path / "x", "--model", other)
    assert {path: path.read_bytes() for path in model.iterdir()} == before
    assert {path.name for path in tmp_path.iterdir()} == {"model", "other", "out", "p"}
