"""The fit of an MLA model, run in transformers."""

import json
from dataclasses import replace

import pytest
import safetensors
import torch

from kvq_plugin import load_profile
from kvq_plugin.errors import InputError
from kvq_plugin.fit import neutral
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import METADATA_KEY, save_profile
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.protocol import unchanged
from support.architectures import SMALL_MLA, save_deepseek
from support.commands import refusal, succeed
from support.models import least_text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("model"), latent_gain=2**-10, **SMALL_MLA)


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    succeed(
        "calibrate", model, "--recipe=precise", "--text", least_text(folder), "-o", folder / "p"
    )
    return folder / "p"


def version_of(path):
    with safetensors.safe_open(path, "pt") as tensors:
        return json.loads(tensors.metadata()[METADATA_KEY])["format_version"]


@torch.no_grad()
def test_absorbed_attention_is_the_models_own(model):
    loaded = load_model(str(model))
    inputs = loaded.inputs(list(range(40)))
    with loaded.tapped(unchanged):
        found = loaded.network(inputs).logits
    torch.testing.assert_close(found, loaded.network(inputs).logits, atol=1e-4, rtol=1e-4)


def test_only_slow_channels_lose_an_offset_in_the_checkpoints_order(path):
    shaping = load_profile(path).shaping[0]
    assert shaping.bias.nonzero().flatten().tolist() == list(range(56, 64))
    assert shaping.gain == 2**-8
    assert shaping.key_scale < 2**-10


def test_a_logit_changes_only_by_what_all_keys_share(path):
    shaping, (query, key) = load_profile(path).shaping[1], torch.randn(2, 9, 576).double()
    shaped = shaping.shape_key(key.clone())
    logits = shaping.shape_query(query.clone()) @ shaped.T
    torch.testing.assert_close(logits.log_softmax(1), (query @ key.T).log_softmax(1))
    torch.testing.assert_close(shaping.restore_key(shaped), key)


def test_verify_finds_far_less_error_than_stock_fp8s(model, path):
    found = json.loads(
        succeed("verify", model, "--profile", path, "--length=128", "--tokens=256", "--json")
    )
    assert (found["verdict"], found["engine_attention"]) == ("better", {})
    assert found["kl"]["profile"] < found["kl"]["stock"] / 10


def test_the_file_has_the_oldest_version_that_holds_it(path, tmp_path):
    profile = load_profile(path)
    save_profile(profile, tmp_path / "same")
    save_profile(replace(profile, shaping={}), tmp_path / "scales")
    assert (tmp_path / "same").read_bytes() == path.read_bytes()
    assert (version_of(path), version_of(tmp_path / "scales")) == (4, 3)
    moved = replace(profile.shaping[0], bias=profile.shaping[0].bias + 1)
    assert digest(replace(profile, shaping={**profile.shaping, 0: moved})) != digest(profile)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gain": torch.zeros(1)}, "layer 0: gain must be positive"),
        ({"bias": torch.full((64,), torch.nan)}, "bias holds NaN"),
        ({"bias": torch.zeros(0)}, r"bias must be float32 \[rotary size\]"),
        ({"key_scale": torch.ones(2)}, r"key_scale must be float32 \[1\]"),
    ],
)
def test_a_bad_table_is_named(path, change, cause):
    with pytest.raises(InputError, match=cause):
        replace(load_profile(path), shaping={0: replace(neutral.latent_shaping(64), **change)})


def test_kvq4_and_an_export_of_scales_alone_are_refused(model, path, tmp_path):
    assert "it uses MLA; use FP8" in refusal(
        "calibrate", model, "--cache=kvq4", "-o", tmp_path / "p"
    )
    assert "holds only scales" in refusal("export", path, "--to=sglang-json", "-o", tmp_path / "p")
