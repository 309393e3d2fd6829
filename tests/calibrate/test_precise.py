import json

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.calibrate import text, transform
from kvq_plugin.calibrate.model import Attend, load_model
from kvq_plugin.calibrate.moments import MomentSums
from kvq_plugin.calibrate.samples import Sample, samples
from kvq_plugin.calibrate.trial import Trial
from kvq_plugin.profile.profile import LayerScales
from support.commands import refusal, succeed
from support.models import save_model, save_model_with_key_offsets

ALL_STEPS = ["offset", "smoothing", "rotation", "feedback"]
ONE_LAYER = {"num_hidden_layers": 1, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
ATTEND = Attend(torch.nn.functional.scaled_dot_product_attention, None, None, True)


@pytest.fixture(scope="module")
def short_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "short.txt"
    path.write_text(text.CALIBRATION_TEXT.read_text()[10:810])
    return path


def calibrated(model, folder, *flags):
    succeed("calibrate", model, "--recipe", "precise", "-o", folder / "p", *flags)
    return kvq.load_profile(folder / "p")


def gain_over_stock(model, folder, *flags):
    found = json.loads(succeed("verify", model, "--profile", folder / "p", "--json", *flags))
    assert found["clipped"]["profile"] == 0
    return found["kl"]["stock"] / found["kl"]["profile"]


def test_pythia_has_a_hundred_times_less_error(tmp_path):
    profile = calibrated("EleutherAI/pythia-14m", tmp_path)
    assert (profile.recipe.name, profile.recipe.max_model_len) == ("precise", 2048)
    assert [profile.steps(layer) for layer in range(6)] == [ALL_STEPS] * 6
    assert (
        gain_over_stock("EleutherAI/pythia-14m", tmp_path, "--length=2048", "--tokens=2048") > 100
    )


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"head_dim": 80, "rope_parameters": YARN}),
        ("gpt_neox", {"hidden_size": 192, "num_attention_heads": 2}),  # 96, a quarter turned
        ("gpt2", {"hidden_size": 80}),  # 20, without RoPE
    ],
)
def test_any_head_size_and_rope(tmp_path, short_text, device, model_type, overrides):
    model = save_model(tmp_path / "model", model_type, **ONE_LAYER, **overrides)
    assert "feedback" in calibrated(
        model, tmp_path, "--text", short_text, "--device", device
    ).steps(0)
    assert gain_over_stock(model, tmp_path, "--tokens=1024", "--device", device) > 1


def test_the_fit_holds_at_positions_far_past_the_text(tmp_path, short_text):
    model = save_model_with_key_offsets(
        tmp_path / "model", num_hidden_layers=1, max_position_embeddings=8192
    )
    calibrated(model, tmp_path, "--text", short_text)
    assert gain_over_stock(model, tmp_path, "--length=8192") > 5


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gemma2", {}), ("gpt_oss", {"num_local_experts": 4})],
    ids=["capped logits", "sinks"],
)
def test_no_offset_where_the_level_of_the_logits_matters(
    tmp_path, short_text, model_type, overrides
):
    model = save_model(tmp_path / "model", model_type, head_dim=32, **ONE_LAYER, **overrides)
    steps = calibrated(model, tmp_path, "--text", short_text).steps(0)
    assert steps == ["smoothing", "rotation", "feedback"]


def test_layers_that_share_keys_keep_scales_alone(tmp_path, short_text):
    overrides = {
        "head_dim": 32,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 3,
        "vocab_size_per_layer_input": 256,
        "activation_sparsity_pattern": [0.0] * 3,
    }
    model = save_model(tmp_path / "model", "gemma3n_text", **overrides)
    profile = calibrated(model, tmp_path, "--text", short_text)
    assert (list(profile.layers), list(profile.shaping)) == ([0, 1, 2], [0])


def random_layer(key_offset):
    q, k, v = torch.randn(3, 1, 2, 200, 16)
    return q, k + key_offset, v


def fitted(q, k, v):
    sums = MomentSums()
    sums.add(q, k, v, ATTEND)
    return transform.candidates(sums.means(), may_offset=True)


def chosen(found, near, far):
    trial = Trial(found, LayerScales(torch.ones(1), torch.ones(1)), headroom=2)
    for is_far, layer in enumerate((near, far)):
        trial.add(*layer, ATTEND, Sample([], torch.empty(0), bool(is_far), is_held_out=True))
    return trial.best()


def test_a_step_that_hurts_on_held_out_text_is_dropped():
    found = fitted(*random_layer(20))
    assert "offset" in chosen(found, random_layer(20), random_layer(20)).steps
    with_offset = [shaping for shaping in found if "offset" in shaping.steps]
    assert chosen(with_offset, random_layer(20), random_layer(0)) is None


def test_a_dead_head_and_a_huge_query_give_a_valid_shaping():
    q, k, v = random_layer(1)
    q[:, 0], k[:, 0], q[:, 1], k[..., 3] = 0, 0, q[:, 1] * 1e5, 0
    found = fitted(q, k, v)
    for shaping in found:
        shaping.check()


def test_samples_reach_the_whole_context_and_hold_text_out(tiny_model):
    found = list(samples(load_model(str(tiny_model)), text.CALIBRATION_TEXT, 32768, lambda _: None))
    assert all((sample.positions.diff() > 0).all() for sample in found)
    far = torch.cat([sample.positions[:-1] for sample in found if sample.is_far])
    assert far.float().histc(16, 0, 32768).min() > len(far) / 48
    held_out, fitted = (
        {tuple(one.tokens) for one in found if one.is_held_out == it} for it in (1, 0)
    )
    assert 0 < len(held_out) < len(fitted)
    assert not held_out & fitted


def test_refusals(tiny_model, short_text, tmp_path):
    (tmp_path / "tiny.txt").write_text("Too few words.")
    command = ["calibrate", "--recipe", "PRECISE", "-o", tmp_path / "p"]
    assert "too little text" in refusal(*command, tiny_model, "--text", tmp_path / "tiny.txt")
    learned = save_model(tmp_path / "gpt2", "gpt2", **ONE_LAYER)
    assert "the model holds 1024 tokens" in refusal(*command, learned, "--max-model-len=2000")
    assert not (tmp_path / "p").exists()

    succeed(*command, learned, "--text", short_text, "--max-model-len=200")
    line = refusal("verify", learned, "--profile", tmp_path / "p")
    assert "fitted for up to 200 tokens, not 512" in line
