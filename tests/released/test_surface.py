"""What each released commit offered keeps working. Those commits wrote the data in this folder:
never edit it. A later release may add names, optional arguments and fields."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.admin import metrics
from kvq_plugin.engines import settings
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import save_profile
from kvq_plugin.runtime.profiles import snapshot_of
from support import surface
from support.commands import succeed
from support.models import save_model

HERE = Path(__file__).parent
RELEASES = {
    name: json.loads((HERE / f"{name}.json").read_text()) for name in ("db86122", "83e801c")
}
LATEST = RELEASES["83e801c"]
each_release = pytest.mark.parametrize("pin", RELEASES.values(), ids=RELEASES)


def each_entry(part):
    entries = [
        pytest.param(name, entry, id=f"{release}-{name}")
        for release, pin in RELEASES.items()
        for name, entry in pin[part].items()
    ]
    return pytest.mark.parametrize(("name", "released"), entries)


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


@each_entry("python_api")
def test_a_released_call_still_binds(name, released):
    found = surface.python_api()[name]
    positional = [one for one in released if one[1] != "KEYWORD_ONLY"]
    assert found[: len(positional)] == positional
    assert [one for one in released if one not in found] == []
    assert [one for one in found if one not in released and len(one) == 2] == []


@each_entry("op_schemas")
def test_an_op_has_gained_only_optional_arguments_at_its_end(name, released):
    found = surface.op_schemas()[name]
    start = re.escape(released.removesuffix(") -> ()"))
    assert re.fullmatch(rf"{start}(, [^,=]+=[^,]+)*\) -> \(\)", found)


def test_the_attention_op_takes_none_for_its_private_arguments():
    cache, one = torch.full((1, 16, 1, 64), 2.0).to(torch.float8_e4m3fn), torch.ones(1)
    query, output = torch.randn(2, 1, 1, 64)
    paged = (cache, cache, torch.zeros(1, 1).int(), torch.tensor([16]).int(), one, one)
    torch.ops.kvq.decode_attention(query, output, *paged, 1, 0.1, *[None] * 6)
    torch.testing.assert_close(output, torch.full_like(output, 2))


def test_plain_bytes_still_mean_e4m3():
    rows, cache = torch.full((1, 1, 8), 1.75), torch.zeros(2, 1, 1, 8, dtype=torch.uint8)
    kvq.write_kv(rows, rows, *cache, torch.tensor([0]), torch.ones(1), torch.ones(1))
    assert cache.unique().tolist() == [0x3E]


@each_release
def test_commands_keep_their_flags_and_need_no_new_one(pin):
    found = surface.commands()
    for command, flags in pin["commands"].items():
        required = {name for name, flag in found[command].items() if flag.pop("required")}
        assert required <= {name for name, flag in flags.items() if flag["required"]}
        for name, flag in flags.items():
            kept = {fact: value for fact, value in flag.items() if fact != "required"}
            assert_holds(found[command][name], kept, f"kvq {command} {name}")


@each_release
@pytest.mark.parametrize("part", ["http_api", "result_fields", "entry_points"])
def test_routes_fields_metrics_and_entry_points_remain(part, pin):
    assert_holds(getattr(surface, part)(), pin[part])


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


def test_the_metrics_of_a_live_engine_keep_their_names():
    source = Path(metrics.__file__).read_text()
    assert [name for name in LATEST["engine_metrics"] if f'"{name}"' not in source] == []


def test_entry_points_outside_an_engine_resolve():
    for name in ("console_scripts:kvq", "vllm.general_plugins:kvq", "sglang.srt.plugins:kvq"):
        assert callable(pkgutil.resolve_name(LATEST["entry_points"][name]))


@pytest.mark.parametrize(
    ("variable", "text", "read", "value"),
    [
        ("KVQ_DISABLE", "1", settings.is_disabled, True),
        ("KVQ_PROFILE", "p", settings.profile_path, Path("p")),
        ("KVQ_PROFILE", "auto", settings.is_profile_auto, True),
        ("KVQ_PROFILE_DIR", "/p", settings.profile_store, Path("/p")),
        ("KVQ_DRAFT_PROFILE", "d", settings.draft_profile_path, Path("d")),
        ("KVQ_PEERS_PROFILE", "ab", settings.peers_profile, "ab"),
        ("KVQ_PROBE", "0", settings.is_probe_on, False),
        ("KVQ_ATTENTION", "stock", settings.attention_mode, "stock"),
        ("KVQ_RECENT_TOKENS", "7", settings.recent_tokens, 7),
        ("KVQ_SAMPLING_PERCENT", "1.5", settings.sampling_percent, 1.5),
    ],
)
def test_environment_variables_keep_their_names(monkeypatch, variable, text, read, value):
    monkeypatch.setenv(variable, text)
    assert read() == value


@each_entry("profiles")
def test_a_stored_profile_opens_whole_and_keeps_its_digest_if_saved_again(name, released, tmp_path):
    profile = kvq.load_profile(HERE / name)
    assert_holds(json.loads(succeed("inspect", HERE / name, "--json")), released["inspect"])
    save_profile(profile, tmp_path / "again")
    assert digest(profile) == digest(kvq.load_profile(tmp_path / "again")) == released["sha256"]


def assert_has_fields(found, released):
    assert found.keys() >= released.keys()
    for name, keys in released.items():
        record = found[name][0] if name == "layers" else found[name]
        assert [key for key in keys if key not in record] == []


def test_verify_takes_a_stored_profile_and_keeps_its_fields(tmp_path):
    model = save_model(tmp_path, hidden_size=64, num_hidden_layers=2, initializer_range=0.1)
    flags = ["--json", "--tokens=128", "--length=128"]
    found = json.loads(succeed("verify", model, "--profile", surface.PROFILE, *flags))
    assert_has_fields(found, RELEASES["db86122"]["verify_fields"])


def test_verify_takes_a_stored_profile_of_version_3_and_keeps_its_fields():
    flags = ["--profile", HERE / "precise_version_3.safetensors", "--tokens=512", "--length=512"]
    found = json.loads(succeed("verify", HERE / "model", "--json", *flags))
    assert_has_fields(found, LATEST["verify_fields"])
