"""The store of KVQ_PROFILE=auto, and the fingerprints that key it."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from kvq_plugin.errors import InputError
from kvq_plugin.profile import fingerprint as fingerprints
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.fingerprint import fingerprint, tokenizer_fingerprint, weights_fingerprint
from kvq_plugin.profile.native import save_profile
from kvq_plugin.profile.store import StoredProfile
from support.models import editing, make_profile, save_model

KEY = "ab" * 32


def test_the_first_of_several_replicas_decides_for_all(tmp_path):
    def start(layers):
        stored = StoredProfile(tmp_path / "new" / "store", KEY)
        return digest(stored.find() or stored.keep(make_profile(layers)))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(1, 9)))) == 1
    stored = StoredProfile(tmp_path / "new" / "store", KEY)
    assert digest(stored.keep(make_profile(20))) == start(21) != digest(make_profile(20))
    assert list((tmp_path / "new" / "store").rglob("*")) == [stored.path.parent, stored.path]


@pytest.mark.parametrize("damage", [lambda old: old[:-1] + b"x", lambda old: old[:99], b""])
def test_a_damaged_file_is_named_and_deleting_it_is_enough(tmp_path, damage):
    stored = StoredProfile(tmp_path, KEY)
    stored.keep(make_profile())
    stored.path.write_bytes(damage(stored.path.read_bytes()) if damage else damage)
    with pytest.raises(InputError, match=f"Delete {stored.path.parent}, and the next start fits"):
        stored.find()
    stored.path.unlink()
    assert stored.find() is None
    assert len(stored.keep(make_profile(5)).layers) == 5


def test_a_read_only_folder_serves_what_it_has_and_refuses_before_a_fit(tmp_path, monkeypatch):
    StoredProfile(tmp_path, KEY).keep(make_profile())

    def read_only(*_):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", read_only)
    assert StoredProfile(tmp_path, KEY).find()
    with pytest.raises(InputError, match=r"Read-only file system\. Set KVQ_PROFILE_DIR"):
        StoredProfile(tmp_path, "cd" * 32).find()


def test_weights_are_the_same_under_any_name_and_sharding(tmp_path):
    whole, sharded = save_model(tmp_path / "a"), save_model(tmp_path / "b", shard_size="1MB")
    save_profile(make_profile(), sharded / "profile.safetensors")
    assert len(list(sharded.glob("model*.safetensors"))) > 1
    assert weights_fingerprint(whole) == weights_fingerprint(sharded)


@pytest.mark.parametrize("sampled_bytes", [fingerprints.SAMPLED_BYTES, 2**14])
def test_a_change_to_any_one_tensor_shows(tiny_model, tmp_path, monkeypatch, sampled_bytes):
    monkeypatch.setattr(fingerprints, "SAMPLED_BYTES", sampled_bytes)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    seen, names = (
        {weights_fingerprint(model)},
        safetensors.torch.load_file(model / "model.safetensors"),
    )
    for name in list(names):
        with editing(model) as (weights, _):
            weights[name] *= 1.001
        seen.add(weights_fingerprint(model))
    assert len(seen) == len(names) + 1


def test_other_kinds_of_weights_and_tokenizers_count(tiny_model, tmp_path):
    with pytest.raises(InputError, match="holds no weights"):
        weights_fingerprint(tmp_path)
    seen = set()
    for value in (1, 2):
        torch.save({"weight": torch.full([9], value)}, tmp_path / "pytorch_model.bin")
        (tmp_path / "tokenizer.json").write_text(str(value))
        seen |= {weights_fingerprint(tmp_path), tokenizer_fingerprint(tmp_path)}
    assert len(seen) == 4


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt", "model-00002-of-00002.gguf"])
def test_a_change_to_one_matrix_of_a_large_file_shows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fingerprints, "SAMPLED_BYTES", 2**16)
    first_part = tmp_path / "model-00001-of-00002.gguf"
    for path in (tmp_path / "training_args.bin", first_part):
        path.write_bytes(b"other")
    safetensors.torch.save_file({"head": torch.ones(3)}, tmp_path / "value_head.safetensors")
    with (tmp_path / name).open("wb", buffering=0) as file:
        file.truncate(2**25)
        model = first_part if name.endswith(".gguf") else tmp_path
        seen = {weights_fingerprint(model)}
        for start in range(777, 2**25 - 2**19, 2**22 + 12345):
            os.pwrite(file.fileno(), b"x" * 2**19, start)
            seen.add(weights_fingerprint(model))
    assert len(seen) == 9


def test_files_that_no_engine_loads_change_nothing(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "._model.safetensors").write_bytes(b"\0\5\x16\7".ljust(4096))
    (model / "consolidated.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (model / "folder.safetensors").mkdir()
    (model / "gone.safetensors").symlink_to("nowhere")
    (model / "old.index.json").write_text("[]")
    (model / "training_args.bin").write_bytes(b"other")
    assert weights_fingerprint(model) == weights_fingerprint(tiny_model)


def test_the_load_format_and_an_index_say_which_weights_count(tiny_model, tmp_path):
    model, seen = shutil.copytree(tiny_model, tmp_path / "model"), set()
    for value in (1, 2):
        torch.save({"weight": torch.full([9], value)}, model / "tuned.pt")
        seen |= {weights_fingerprint(model), weights_fingerprint(model, "pt")}
    assert len(seen) == 3
    (model / "tensors").mkdir()
    (model / "model.safetensors").rename(model / "tensors/model-1.safetensors")
    index = '{"weight_map": {"weight": "tensors/model-1.safetensors"}}'
    (model / "model.safetensors.index.json").write_text(index)
    assert weights_fingerprint(model) == weights_fingerprint(tiny_model)


def test_a_stray_file_in_the_store_stays_or_is_refused_before_a_fit(tmp_path):
    stored = StoredProfile(tmp_path, KEY)
    stored.path.parent.touch()
    with pytest.raises(InputError, match=f"cannot store one in {stored.path.parent}: Not a dir"):
        stored.find()
    stored.path.parent.unlink()
    stored.path.parent.mkdir()
    (stray := stored.path.with_name(".DS_Store")).touch()
    assert stored.find() is None
    assert digest(stored.keep(make_profile())) == digest(stored.find())
    assert stray.exists()


def test_a_configuration_counts_without_its_names():
    def of(name, theta):
        text = {"_name_or_path": name, "rope": {"theta": theta}, "labels": {0: "a"}, "x": object()}
        return fingerprint({"config": {"transformers_version": name, "text_config": text}})

    assert of("a", 1e4) == of("b", 1e4) != of("a", 1e6)
