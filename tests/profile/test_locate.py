"""Profiles that travel with a model."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

import kvq_plugin as kvq
from kvq_plugin.profile.locate import locate
from kvq_plugin.profile.native import save_profile
from support.commands import refusal, run, succeed, verified_kl
from support.models import make_profile

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's own client, offline, over a cache in which each revision has its own profile."""
    repository = tmp_path / "models--org--model"
    (repository / "refs").mkdir(parents=True)
    for layers, (revision, commit) in enumerate(COMMITS.items(), start=2):
        (repository / "refs" / revision).write_text(commit)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        save_profile(make_profile(layers), snapshot / "kvq.profile")
        save_profile(make_profile(layers + 2), snapshot / "long.profile")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("hf://org/model", 2), ("hf://org/model@v1", 3), ("hf://org/model@v1/long.profile", 5)],
)
def test_a_profile_comes_from_the_hub(hub, name, layers):
    assert len(kvq.load_profile(name).layers) == layers


def test_a_hub_model_s_own_is_of_the_served_revision(hub):
    assert locate(Path("bundled"), "org/model", "v1").parent.name == COMMITS["v1"]
    assert "cannot fetch x of org/model" in refusal("inspect", "hf://org/model/x")
    assert "hf://ORG/REPO" in refusal("inspect", "hf://model")


def test_a_profile_lies_in_the_model_s_folder(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    assert f"kvq calibrate -o {model}/kvq.profile" in refusal("serve", model, "--profile=bundled")
    succeed("calibrate", model, "-o", model / "KVQ.profile")
    assert kvq.load_profile(model).recipe.name == "absmax"
    assert verified_kl(model, "bundled", "--tokens=128")["profile"] > 0
    assert (
        "load p.safetensors as weights"
        in run("calibrate", model, "-o", model / "p.safetensors").stderr
    )


def test_a_file_named_bundled_is_still_that_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "needs a model" in refusal("inspect", "bundled")
    save_profile(make_profile(), tmp_path / "bundled")
    assert locate(Path("bundled"), "org/model") == Path("bundled")
