"""What commit db86122 offered keeps working. It wrote every other file in this folder: never edit
them. A later release may add names, optional arguments and fields."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.admin import metrics
from kvq_plugin.engines import settings, transfer
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import save_profile
from kvq_plugin.runtime.profiles import snapshot_of
from support import surface
from support.commands import succeed
from support.models import save_model

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "0.1.0.json").read_text())


def assert_holds(found, released, place="the top"):
    """Mappings may have gained keys, and lists members."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in found, f"{place} lost {key}"
            assert_holds(found[key], value, f"{place}: {key}")
    elif isinstance(released, list):
        assert [one for one in found if one in released] == released, place
    else:
        assert found == released, place


@pytest.mark.parametrize("name", RELEASED["python_api"])
def test_a_released_call_still_binds(name):
    released, found = RELEASED["python_api"][name], surface.python_api()[name]
    positional = [one for one in released if one[1] != "KEYWORD_ONLY"]
    assert found[: len(positional)] == positional
    assert [one for one in released if one not in found] == []
    assert [one for one in found if one not in released and len(one) == 2] == []


@pytest.mark.parametrize("name", RELEASED["op_schemas"])
def test_an_op_has_gained_only_optional_arguments_at_its_end(name):
    released, found = RELEASED["op_schemas"][name], surface.op_schemas()[name]
    start = re.escape(released.removesuffix(") -> ()"))
    assert re.fullmatch(rf"{start}(, [^,=]+=[^,]+)*\) -> \(\)", found)


def test_plain_bytes_still_mean_e4m3():
    rows, cache = torch.full((1, 1, 8), 1.75), torch.zeros(2, 1, 1, 8, dtype=torch.uint8)
    kvq.write_kv(rows, rows, *cache, torch.tensor([0]), torch.ones(1), torch.ones(1))
    assert cache.unique().tolist() == [0x3E]


def test_commands_keep_their_flags_and_need_no_new_one():
    found = surface.commands()
    for command, flags in RELEASED["commands"].items():
        required = {name for name, flag in found[command].items() if flag.pop("required")}
        assert required <= {name for name, flag in flags.items() if flag["required"]}
        for name, flag in flags.items():
            kept = {fact: value for fact, value in flag.items() if fact != "required"}
            assert_holds(found[command][name], kept, f"kvq {command} {name}")


@pytest.mark.parametrize("part", ["http_api", "result_fields", "entry_points"])
def test_routes_fields_metrics_and_entry_points_remain(part):
    assert_holds(getattr(surface, part)(), RELEASED[part])


def test_metrics_keep_their_labels():
    text = metrics.render(snapshot_of(kvq.load_profile(surface.PROFILE), surface.PROFILE)).decode()
    labels = {
        name: set(re.findall(r'(\w+)="', inside))
        for name, inside in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE)
    }
    assert labels["kvq_scale"] == {"layer", "tensor", "head"}
    assert labels["kvq_q_scale"] == {"layer"}
    assert labels["kvq_layer_written"] == {"layer", "reason"}
    assert labels["kvq_scale_source"] == {"layer", "source"}
    assert labels["kvq_info"] >= {"version", "engine", "model", "profile_sha256"}


def test_entry_points_outside_an_engine_resolve():
    for name in ("console_scripts:kvq", "vllm.general_plugins:kvq", "sglang.srt.plugins:kvq"):
        assert callable(pkgutil.resolve_name(RELEASED["entry_points"][name]))


def test_environment_variables_keep_their_names(monkeypatch):
    monkeypatch.setenv("KVQ_DISABLE", "1")
    monkeypatch.setenv("KVQ_PROFILE", "p")
    assert (settings.is_disabled(), settings.profile_path()) == (True, Path("p"))
    assert transfer.PEERS_VARIABLE == "KVQ_PEERS_PROFILE"


@pytest.mark.parametrize("name", RELEASED["profiles"])
def test_a_stored_profile_opens_whole_and_keeps_its_digest_when_saved_again(name, tmp_path):
    released, profile = RELEASED["profiles"][name], kvq.load_profile(HERE / name)
    assert_holds(json.loads(succeed("inspect", HERE / name, "--json")), released["inspect"])
    save_profile(profile, tmp_path / "again")
    assert digest(profile) == digest(kvq.load_profile(tmp_path / "again")) == released["sha256"]


def test_verify_takes_a_stored_profile_and_keeps_its_fields(tmp_path):
    model = save_model(tmp_path, hidden_size=64, num_hidden_layers=2, initializer_range=0.1)
    flags = ["--json", "--tokens=128", "--length=128"]
    found = json.loads(succeed("verify", model, "--profile", surface.PROFILE, *flags))
    for name, keys in RELEASED["verify_fields"].items():
        assert all(key in found[name] for key in keys)
    assert found.keys() >= RELEASED["verify_fields"].keys()
