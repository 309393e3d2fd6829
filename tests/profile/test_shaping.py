import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import kvq_plugin as kvq
from kvq_plugin.profile import native
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.runtime.profiles import describe, scales_as_lists, snapshot_of
from support.commands import refusal, succeed
from support.models import make_profile, make_shaped_profile, save_model

STORED = Path(__file__).with_name("version_2.safetensors")
ALL_STEPS = ["offset", "smoothing", "rotation", "feedback"]


def header_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()[native.METADATA_KEY])


def test_round_trip_in_the_current_version(tmp_path):
    profile = make_shaped_profile()
    native.save_profile(profile, tmp_path / "shaped")
    native.save_profile(make_profile(), tmp_path / "plain")
    assert [header_of(tmp_path / name)["format_version"] for name in ("plain", "shaped")] == [3, 3]
    loaded = kvq.load_profile(tmp_path / "shaped")
    assert (list(loaded.shaping), loaded.recipe) == ([0, 1], profile.recipe)
    for name, table in vars(profile.shaping[1]).items():
        assert torch.equal(getattr(loaded.shaping[1], name), table)


def test_a_stored_version_2_file_opens_whole():
    profile = kvq.load_profile(STORED)
    assert scales_as_lists(profile) == scales_as_lists(make_profile())
    assert (profile.recipe.max_model_len, profile.recipe.rope) == (1024, "rope_theta=10000")
    assert [profile.steps(layer) for layer in range(3)] == [[], ALL_STEPS, []]
    assert describe(profile, STORED).sha256.startswith("34d8dfe78409c2bc324a4e8d64050b73")


def test_the_digest_covers_the_shaping():
    profile = make_shaped_profile()
    before = describe(profile, STORED).sha256
    profile.shaping[1].offset[1, 5] += 1
    assert len({before, *(describe(one, STORED).sha256 for one in (profile, make_profile()))}) == 3


def test_inspect_and_the_status_show_the_steps():
    assert "offset, smoothing" in succeed("inspect", STORED)
    assert json.loads(succeed("inspect", STORED, "--json"))["steps"] == {"1": ALL_STEPS}
    snapshot = snapshot_of(kvq.load_profile(STORED), STORED)
    assert [layer.steps for layer in snapshot.status.layers] == [[], ALL_STEPS, []]
    assert [layer.q_scale for layer in snapshot.scales.layers] == [2, 1, 4]


@pytest.mark.parametrize("target", ["sglang-json", "compressed-tensors"])
def test_an_export_that_would_lose_the_shaping_is_refused(tmp_path, target):
    output = tmp_path / "output"
    model = save_model(tmp_path / "model")
    line = refusal("export", STORED, "--to", target, "-o", output, "--model", model)
    assert "would lose this profile's shaping" in line
    assert not output.exists()


def changed(name, change):
    name = f"layers.1.shaping.{name}"
    return lambda tensors, _: tensors.update({name: change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors, _: tensors.pop("layers.1.shaping.gain"), "has no layers.1.shaping.gain"),
        (changed("offset", lambda x: x / 0), "layer 1: offset holds NaN or infinity"),
        (changed("offset", torch.flatten), "layer 1: offset must be [heads, at most 256]"),
        (changed("feedback", lambda x: x[:1]), "layer 1: feedback must be torch.float16 [2, 2, 16"),
        (changed("mixing", lambda x: x.float()), "layer 1: mixing must be torch.float16"),
        (changed("mixing", lambda x: x * 1.1), "layer 1: Q's transform does not undo K's"),
        (changed("gain", lambda x: x * 1.1), "layer 1: Q's transform does not undo K's"),
        (changed("key_scale", torch.neg), "layer 1: key_scale must be positive"),
        (lambda _, header: header.update(shaped_layers=[1, 2]), "has no layers.2.shaping.offset"),
        (lambda _, header: header.pop("shaped_layers"), "is not part of a profile"),
        (lambda _, header: header["recipe"].pop("rope"), "does not say which context and RoPE"),
    ],
)
def test_a_bad_shaping_is_named_with_its_cause(tmp_path, spoil, cause):
    header, tensors = header_of(STORED), safetensors.torch.load(STORED.read_bytes())
    spoil(tensors, header)
    contents = safetensors.torch.save(tensors, {native.METADATA_KEY: json.dumps(header)})
    (tmp_path / "p").write_bytes(contents)
    assert cause in refusal("inspect", tmp_path / "p")


@pytest.mark.parametrize(
    ("model_type", "spelling"),
    [
        ("llama", {"rope_theta": 5e5}),
        ("gpt_neox", {"rotary_emb_base": 10000, "rotary_pct": 0.5}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("gpt2", {}),
    ],
)
def test_old_and_new_spellings_of_a_rope_agree(model_type, spelling):
    old = json.loads(json.dumps(spelling))
    new = transformers.AutoConfig.for_model(model_type, **spelling).to_dict()
    assert describe_rope(old, 100) == describe_rope(new, 100)


def test_different_ropes_differ():
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}
    long = {**yarn, "rope_type": "longrope", "long_factor": [1.0, 2.0]}
    changes = [{}, {"rope_theta": 2}, {"partial_rotary_factor": 0.5}, yarn, {**yarn, "factor": 8}]
    changes += [long, {**long, "long_factor": [1.0, 3.0]}, {"full_attention": yarn}]
    found = [describe_rope({"rope_parameters": {"rope_theta": 1, **one}}, 100) for one in changes]
    found += [describe_rope({"rope_parameters": {"rope_theta": 1, **long}}, 5000), "none"]
    assert len(set(found)) == len(found)
