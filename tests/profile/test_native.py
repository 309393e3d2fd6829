import hashlib
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kvq_plugin as kvq
from kvq_plugin.profile import native
from kvq_plugin.runtime.profiles import scales_as_lists
from support.commands import refusal, succeed
from support.models import make_profile, make_shaped_profile


def test_round_trip(tmp_path):
    profile = make_profile(name="a/b")
    native.save_profile(profile, tmp_path / "p")
    loaded = kvq.load_profile(str(tmp_path / "p"))
    assert scales_as_lists(loaded) == scales_as_lists(profile)
    assert (loaded.model, loaded.recipe) == (profile.model, profile.recipe)
    assert loaded.layers[2].k_scale.dtype == torch.float32


def test_a_stored_version_1_file_opens_whole():
    profile = kvq.load_profile(Path(__file__).with_name("version_1.safetensors"))
    assert scales_as_lists(profile) == scales_as_lists(make_profile())
    assert (profile.model.name, profile.model.kv_heads) == ("example/model", 2)
    assert (profile.recipe.name, profile.recipe.headroom, profile.recipe.tokens) == (
        "absmax",
        2,
        99,
    )


def test_inspect(tmp_path):
    native.save_profile(make_profile(name="[bold]\x1b[2Jx"), tmp_path / "p")
    shown = succeed("inspect", tmp_path / "p")
    assert "name=[bold][2Jx" in shown
    assert "0.25 to 0.2656" in shown
    assert json.loads(succeed("inspect", tmp_path / "p", "--json"))["layers"]["1"]["q_scale"] == [3]


def test_inspect_gives_the_files_hash_and_the_peers_digest(tmp_path):
    native.save_profile(make_shaped_profile(), tmp_path / "p")
    facts = json.loads(succeed("inspect", tmp_path / "p", "--json"))
    assert facts["file_sha256"] == hashlib.sha256((tmp_path / "p").read_bytes()).hexdigest()
    assert facts["peers_digest"] == facts["sha256"][:16] != facts["file_sha256"][:16]
    shown = succeed("inspect", tmp_path / "p")
    assert facts["file_sha256"] in shown
    assert f"KVQ_PEERS_PROFILE={facts['peers_digest']}\n" in shown


@pytest.mark.parametrize("name", ["a/b", 'ü\u2028"\\\x7f\x01\U0001f600'])
def test_one_profile_is_always_the_same_file(tmp_path, name):
    (contents,) = {native.to_bytes(make_profile(name=name)) for _ in range(30)}
    (tmp_path / "p").write_bytes(contents)
    assert kvq.load_profile(tmp_path / "p").model.name == name


def without(*names):
    return lambda tensors, _: [tensors.pop(f"layers.1.{name}_scale") for name in names]


def with_v(value):
    return lambda tensors, _: tensors.update({"layers.1.v_scale": torch.tensor(value)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (without("k", "v", "q"), "has no scales for layer 1"),
        (without("v"), "layer 1 has no v_scale"),
        (with_v([1.0, 0.0]), "layer 1: v_scale is 0,"),
        (with_v([-2.0]), "layer 1: v_scale is -2,"),
        (with_v([float("nan")]), "layer 1: v_scale is nan,"),
        (with_v([float("inf")]), "layer 1: v_scale is inf,"),
        (with_v([1]), "layers.1.v_scale is torch.int64"),
        (with_v([[1.0, 2.0], [3.0, 4.0]]), "layers.1.v_scale has shape [2, 2]"),
        (lambda tensors, _: tensors.update(extra=torch.ones(1)), "holds extra"),
        (lambda _, header: header.update(format_version=7), "format version 7"),
        (lambda _, header: header.pop("recipe"), "recipe: field required"),
    ],
)
def test_a_bad_profile_is_named_with_its_cause(tmp_path, spoil, cause):
    path = tmp_path / "p.safetensors"
    native.save_profile(make_profile(), path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()[native.METADATA_KEY])
    tensors = safetensors.torch.load(path.read_bytes())
    spoil(tensors, header)
    path.write_bytes(safetensors.torch.save(tensors, {native.METADATA_KEY: json.dumps(header)}))
    line = refusal("inspect", path)
    assert line.startswith(f"kvq: {path}: ")
    assert cause in line


def test_every_truncation_is_refused_in_one_line(tmp_path):
    contents, path = native.to_bytes(make_profile()), tmp_path / "p.safetensors"
    for length in range(0, len(contents), 7):
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match=r"^\S+p.safetensors: [^\n]+$"):
            kvq.load_profile(path)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"PK\x03\x04" + b"x" * 20, "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ((2**31).to_bytes(8, "little") + b"{}", "limit of 64 MiB"),
        (None, "No such file"),
    ],
)
def test_other_files_are_recognised(tmp_path, contents, cause):
    if contents:
        (tmp_path / "p.safetensors").write_bytes(contents)
    assert cause in refusal("inspect", tmp_path / "p.safetensors")


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    contents, path = native.to_bytes(make_shaped_profile([1], head_size=8)), tmp_path / "p"
    for at in range(len(contents)):
        damaged = bytearray(contents)
        damaged[at] ^= 1 << at % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"^\S+p: [^\n]+$"):
            kvq.load_profile(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'format_version\\":3', b'format_version\\":1', "its checksum does not match"),
        (b"kvq_sha256", b"kvq_sha257", "it has no checksum"),
    ],
)
def test_damage_cannot_switch_the_checksum_off(tmp_path, old, new, cause):
    (tmp_path / "p").write_bytes(native.to_bytes(make_profile()).replace(old, new))
    assert f"is damaged: {cause}" in refusal("inspect", tmp_path / "p")
