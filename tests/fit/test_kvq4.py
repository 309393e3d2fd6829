"""`kvq calibrate --cache kvq4`, and `kvq verify` of what it fits."""

import dataclasses
import json

import pytest

import kvq_plugin as kvq
from kvq_plugin.profile import digest
from support.commands import refusal, succeed
from support.models import save_model, save_model_with_key_offsets


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kvq4")
    model = save_model_with_key_offsets(folder / "model", num_hidden_layers=2)
    assert "--kv-cache-dtype kvq4" in succeed(
        "calibrate", model, "--cache=KVQ4", "-o", folder / "p"
    )
    return model, folder / "p"


def test_it_beats_stock_fp8_and_the_window_is_part_of_that(fitted):
    model, path = fitted
    command = ["verify", model, "--profile", path, "--tokens=512", "--no-recall", "--json"]
    found, bare = (
        json.loads(succeed(*command, flag)) for flag in ("--cache=kvq4", "--recent-tokens=0")
    )
    assert (found["cache"], found["verdict"], list(found["kl"])) == (
        "kvq4",
        "better",
        ["stock", "profile"],
    )
    assert found["kl"]["profile"] < 0.9 * bare["kl"]["profile"]


def test_peers_of_another_format_or_layout_have_another_digest(fitted, monkeypatch):
    profile = kvq.load_profile(fitted[1])
    assert (profile.recipe.name, profile.recipe.cache) == ("precise", "kvq4")
    for_fp8 = dataclasses.replace(profile, recipe=profile.recipe.model_copy(update={"cache": None}))
    digests = {digest.digest(profile), digest.digest(for_fp8)}
    monkeypatch.setattr(type(profile.recipe.format), "layout_version", 2)
    assert len(digests | {digest.digest(profile)}) == 3


def test_what_cannot_be_fitted_or_measured_is_refused(fitted, tmp_path):
    model, path = fitted
    calibrate = ["calibrate", "--cache=kvq4", "-o", tmp_path / "p"]
    assert "needs the recipe precise" in refusal(*calibrate, model, "--recipe=absmax")
    narrow = save_model(tmp_path / "narrow", head_dim=32)
    assert "from 64 to 256, not 32; use FP8" in refusal(*calibrate, narrow)
    assert not (tmp_path / "p").exists()
    assert "made with `kvq calibrate --cache kvq4`" in refusal("verify", model, "--cache=kvq4")
    assert "only kvq's attention" in refusal(
        "verify", model, "--profile", path, "--attention=stock"
    )
