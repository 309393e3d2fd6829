import json

import pytest
import torch
import transformers

import kvq_plugin as kvq
from kvq_plugin.fit import absmax
from kvq_plugin.fit.settings import Settings
from kvq_plugin.profile.profile import scale_for
from kvq_plugin.sources.huggingface.model import load_model
from support.commands import refusal, succeed
from support.models import save_model

TEXT = "The quick brown fox jumps over the lazy dog, twice over and back again."
MODELS = {
    "llama": ({}, [0, 1, 2]),
    "gpt2": ({}, [0, 1, 2]),
    "gpt_neox": ({}, [0, 1, 2]),
    "gemma2": ({"sliding_window": 8, "head_dim": 48}, [0, 1, 2]),  # capped logits
    "gpt_oss": ({"sliding_window": 8, "num_local_experts": 4, "head_dim": 32}, [0, 1, 2]),  # sinks
    "lfm2": ({"layer_types": ["conv", "full_attention", "conv"]}, [1]),
}


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("model_type", MODELS)
@torch.inference_mode()
def test_the_tap_sees_what_the_cache_holds_and_changes_nothing(tmp_path, model_type):
    overrides, attention_layers = MODELS[model_type]
    model = load_model(str(save_model(tmp_path, model_type, **overrides)), device="cpu")
    inputs, maxima = model.inputs(model.tokenizer(TEXT).input_ids), absmax.Maxima()
    plain = model.network(inputs, use_cache=True)
    with model.tapped(maxima):
        assert torch.equal(model.network(inputs, use_cache=True).logits, plain.logits)

    assert list(maxima.layers) == attention_layers
    cache = next(value for value in plain.values() if isinstance(value, transformers.Cache))
    _, k, v = maxima.layers[1]  # full attention in every model here, so its cache is whole
    assert torch.equal(k, cache.layers[1].keys.abs().amax(dim=(0, 2, 3)))
    assert torch.equal(v, cache.layers[1].values.abs().amax(dim=(0, 2, 3)))


def test_scales_are_powers_of_two_with_at_least_the_headroom():
    amax = torch.tensor([224.0, 224.1, 3.0, 0.0])
    assert scale_for(amax).tolist() == [1, 2, 2**-6, 2**-17]
    assert scale_for(amax, headroom=8).tolist()[:2] == [4, 8]


def test_the_command_writes_a_profile_by_its_recipe(tiny_model, text_path, tmp_path, device):
    command = ["calibrate", tiny_model, "--text", text_path, "--device", device, "-o"]
    succeed(*command, tmp_path / "default")
    default = kvq.load_profile(tmp_path / "default")
    assert (default.model.name, default.model.kv_heads) == (str(tiny_model), 2)
    assert (default.recipe.tokens, default.recipe.max_model_len) == (len(TEXT), 1024)
    assert [len(scale) for _, scale in default.layers[2].items()] == [2, 2, 1]

    (tmp_path / "recipe.json").write_text('{"Recipe": "ABSMAX", "Per": "Tensor"}', "utf-16")
    succeed(*command, tmp_path / "wide", "--recipe", tmp_path / "recipe.json", "--headroom", 8)
    wide = kvq.load_profile(tmp_path / "wide")
    assert wide.layers[2].k_scale.tolist() == [4 * default.layers[2].k_scale.max()]


def test_prompts_of_different_lengths_count_only_their_own_tokens(tiny_model, tmp_path):
    model = load_model(str(tiny_model), device="cpu")

    def fitted(*prompts):
        (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": one}) for one in prompts))
        return absmax.calibrate(model, Settings(), tmp_path / "p.jsonl")

    short, long, both = fitted("Hi"), fitted(TEXT), fitted("Hi", TEXT)
    assert both.recipe.tokens == 2 + len(TEXT)
    for index, layer in both.layers.items():
        assert layer.v_scale.equal(short.layers[index].v_scale.maximum(long.layers[index].v_scale))


def test_bad_input_is_named_and_an_old_profile_stays(tiny_model, text_path, tmp_path):
    output = tmp_path / "p"
    output.write_bytes(b"old")
    command = ["calibrate", tiny_model, "-o", output]
    assert "--recipe must be" in refusal(*command, "--recipe", "best")
    assert "headroom" in refusal(*command, "--headroom", 0.5)
    assert "absent: No such file" in refusal(*command, "--text", tmp_path / "absent")
    assert "cannot load" in refusal("calibrate", tmp_path, "-o", output)
    assert "No such file" in refusal("calibrate", tiny_model, "-o", tmp_path / "no/p")
    assert "overwritten" in refusal("calibrate", tiny_model, "-o", text_path, "--text", text_path)
    bloom = save_model(tmp_path / "bloom", "bloom")
    assert "attention interface" in refusal("calibrate", bloom, "-o", output, "--text", text_path)
    assert output.read_bytes() == b"old"


def test_options_that_do_not_suit_the_engine_are_refused(tiny_model, tmp_path):
    command = ["calibrate", tiny_model, "-o", tmp_path / "p"]
    assert "engine flags need --engine" in refusal(*command, "--", "--tp=2")
    assert "CUDA_VISIBLE_DEVICES" in refusal(*command, "--engine=vllm", "--device=cuda:1")
