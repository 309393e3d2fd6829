"""What an operator does with vLLM's real server, under its default compilation and graphs."""

import json
import re
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

import kvq_plugin as kvq
from kvq_plugin.admin.source import MAX_AGE_SECONDS
from kvq_plugin.profile.native import save_profile
from support.commands import KVQ, succeed
from support.operator import assert_as_checked, send_ordinary_text
from support.scoring import BASE_MODEL
from support.servers import running
from support.vllm_gpu import MARKS

pytestmark = MARKS

FLAGS = [
    "--dtype=bfloat16",
    "--gpu-memory-utilization=0.05",
    "--kv-cache-memory-bytes=1G",
    "--max-num-seqs=64",
    '--compilation-config={"cudagraph_capture_sizes": [1, 8, 128]}',
    "--api-key=secret",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    succeed("calibrate", BASE_MODEL, "--cache=kvq4", "-o", folder / "kvq4")
    profile = kvq.load_profile(folder / "kvq4")
    # Each layer gets what was fitted to the next one's weights.
    fields = {name: getattr(profile, name) for name in ("layers", "shaping", "expected_error")}
    moved = {name: {at: one[(at + 1) % len(one)] for at in one} for name, one in fields.items()}
    save_profile(replace(profile, probe=None, **moved), folder / "other")
    return folder


@pytest.fixture(scope="module")
def setups(folder):
    return {
        "bf16": ["--kv-cache-dtype=bfloat16"],
        "flag": [],
        "kvq4": ["--profile", folder / "kvq4"],
        "other": ["--profile", folder / "other"],
    }


@pytest.fixture(scope="module")
def servers(folder, setups):
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                running([*KVQ, "serve", BASE_MODEL, *FLAGS, *flags], folder / f"{name}.log")
            )
            for name, flags in setups.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        yield servers


def status_of(server):
    time.sleep(MAX_AGE_SECONDS)
    return json.loads(server.request("/v1/kvq/status", key="secret")[1])


def test_the_live_error_drifts_only_under_a_profile_of_other_weights(servers):
    drifts = {}
    for name in ("flag", "kvq4", "other"):
        assert not status_of(servers[name])["layers"][0]["live_error"]["samples"]
        send_ordinary_text(servers[name])
        status = status_of(servers[name])
        assert all(layer["live_error"]["samples"] for layer in status["layers"])
        drifts[name] = status["error_drift"]
    print("Drifts:", drifts)
    assert drifts["flag"] is None
    assert drifts["kvq4"] < 1.5 < 2 < drifts["other"]


@pytest.mark.parametrize("name", ["bf16", "flag", "kvq4"])
def test_check_foresees_the_start(servers, setups, name):
    log = servers[name].log.read_text()
    outcome = assert_as_checked(status_of(servers[name]), BASE_MODEL, *FLAGS, *setups[name])
    tokens = int(re.findall(r"KV cache size: ([\d,]+) tokens", log)[0].replace(",", ""))
    print(f"{name}: vLLM holds {tokens} tokens, and check said {outcome['capacity']}")
    assert outcome["capacity"]["tokens"] == pytest.approx(tokens, rel=0.01)
    assert f"kvq's page is at {servers[name].url}/kvq" in log


def test_compare_finds_fp8_nearer_to_bf16_than_a_wrong_profile(servers, folder, monkeypatch):
    for side in ("BASELINE", "CANDIDATE"):
        monkeypatch.setenv(f"KVQ_{side}_KEY", "secret")
    succeed("compare", servers["bf16"].url, "--record", folder / "bf16.json", "--rounds=2")
    compare = ["compare", "--json", "--max-kl=100", folder / "bf16.json"]
    found = {name: json.loads(succeed(*compare, one.url)) for name, one in servers.items()}
    print(json.dumps(found))
    kl = {name: one["kl"]["value"] for name, one in found.items()}
    assert max(kl["bf16"], kl["flag"], kl["kvq4"]) < kl["other"] / 2
    assert found["flag"]["candidate"]["recall"]["value"] > 0
