import dataclasses
import json
import shutil
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

import kvq_plugin as kvq
from kvq_plugin.admin.source import MAX_AGE_SECONDS
from kvq_plugin.profile.native import save_profile
from support.commands import KVQ, succeed
from support.servers import running
from support.vllm_gpu import (
    FLAGS,
    LAYERS,
    MARKS,
    MODEL,
    assert_same_cache_and_tokens,
    run_both,
    run_engine,
)

pytestmark = MARKS


@pytest.fixture(scope="module")
def profile_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "pythia.safetensors"
    succeed("calibrate", MODEL, "-o", path)
    return path


def test_per_head_profile_equals_stock_on_the_overlay(tmp_path, profile_path):
    overlay = tmp_path / "overlay"
    succeed("export", profile_path, "--to", "compressed-tensors", "--per-head", "-o", overlay)
    stock, ours = run_both(
        tmp_path,
        attention_backend="FLASH_ATTN",
        profile=profile_path,
        stock_only={"model": str(overlay)},
    )
    for index, layer in kvq.load_profile(profile_path).layers.items():
        for run in (stock, ours):
            assert run["scales"][index]["k"] == layer.k_scale.tolist()
            assert run["scales"][index]["v"] == layer.v_scale.tolist()
            assert set(run["scales"][index]["q"]) == {layer.q_scale.item()}
    assert_same_cache_and_tokens(stock, ours)


def test_scales_survive_sleep_and_a_weight_reload(tmp_path, profile_path):
    # vLLM checks that sleeping frees memory, so the cache must outweigh other users of the card.
    arguments = {"uneven_scales": False, "enable_sleep_mode": True, "kv_cache_memory_bytes": 2**31}
    run = run_engine(tmp_path, "kvq", {"KVQ_PROFILE": str(profile_path)}, arguments)
    start, *later = run["stages"]
    assert start[0][4]["k"] == kvq.load_profile(profile_path).layers[4].k_scale.tolist()
    assert later == [start, start]


def test_triton_gets_the_maximum_like_stock_on_the_overlay(tmp_path, profile_path):
    overlay = tmp_path / "overlay"
    succeed("export", profile_path, "--to", "compressed-tensors", "-o", overlay)
    stock, ours = run_both(
        tmp_path,
        attention_backend="TRITON_ATTN",
        profile=profile_path,
        stock_only={"model": str(overlay)},
    )
    assert "collapsed to their maximum" in ours["log"]
    assert ours["scales"] == stock["scales"]
    assert ours["scales"][3]["k"] == [kvq.load_profile(profile_path).layers[3].k_scale.max().item()]


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_flashinfer_reads_the_profile_like_stock_on_the_overlay(tmp_path):
    # FlashInfer has no kernels for pythia's 4 heads of 32, so its weights are cut into 2 of 64.
    source = MODEL if Path(MODEL).is_dir() else snapshot_download(MODEL)
    model = shutil.copytree(source, tmp_path / "model", copy_function=shutil.copyfile)
    config = model / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_attention_heads": 2}))
    profile, overlay = tmp_path / "p.safetensors", tmp_path / "overlay"
    succeed("calibrate", model, "-o", profile)
    succeed("export", profile, "--to", "compressed-tensors", "-o", overlay)
    stock, ours = run_both(
        tmp_path,
        model=str(model),
        attention_backend="FLASHINFER",
        attention_config={"use_trtllm_attention": False},
        profile=profile,
        stock_only={"model": str(overlay)},
    )
    assert ours["scales"][3]["k"] == [kvq.load_profile(profile).layers[3].k_scale.max().item()]
    assert_same_cache_and_tokens(stock, ours)


def test_endpoint_in_the_real_server(tmp_path, profile_path):
    profile = kvq.load_profile(profile_path)
    too_small = profile.layers[2].k_scale * torch.tensor([1, 0.01, 1, 1])
    profile.layers[2] = dataclasses.replace(profile.layers[2], k_scale=too_small)
    save_profile(profile, tmp_path / "small.safetensors")
    environment = {"KVQ_PROFILE": str(tmp_path / "small.safetensors")}
    command = [*KVQ, "serve", MODEL, *FLAGS, "--api-key", "secret"]

    with running(command, tmp_path / "server.log", environment) as server:

        def get(route):
            status, reply = server.request(f"/v1/kvq/{route}", key="secret")
            assert status == 200, reply
            return reply

        def complete():
            body = {"prompt": [11, 22, 33, 44, 55], "max_tokens": 8, "ignore_eos": True}
            assert server.request("/v1/completions", body, key="secret")[0] == 200
            time.sleep(MAX_AGE_SECONDS)
            return json.loads(get("scales/2"))

        server.wait_until_ready()
        for route in ("status", "scales", "scales/2", "metrics", "profile"):
            assert server.request(f"/v1/kvq/{route}")[0] == 401
        assert server.request("/kvq")[0] == 200
        assert server.request("/v1/kvq/scales/99", key="secret")[0] == 404
        assert server.request("/v1/kvq/profile", key="secret")[0] == 409

        status = json.loads(get("status"))
        assert [layer["written_by_kvq"] for layer in status["layers"]] == [True] * LAYERS
        assert (status["kernels"], status["warnings"]) == ("CUDA", [])
        for layer in json.loads(get("scales"))["layers"]:
            stored = profile.layers[layer["index"]]
            assert [head["scale"] for head in layer["k"]] == stored.k_scale.tolist()
            assert [head["scale"] for head in layer["v"]] == stored.v_scale.tolist()
            assert (layer["source"], layer["tokens"], layer["k"][0]["amax"]) == ("profile", 0, 0)

        first, second = complete(), complete()
        assert (first["tokens"], second["tokens"]) == (12, 24)
        assert 0 < first["k"][1]["clipped"] < second["k"][1]["clipped"]
        assert second["k"][1]["headroom"] < 1 < second["k"][0]["headroom"]
        assert second["k"][0]["clipped"] == 0
        assert b"kvq_clipped_values_total" in get("metrics")

        (tmp_path / "live.safetensors").write_bytes(get("profile"))
        live = kvq.load_profile(tmp_path / "live.safetensors")
        assert 2 <= live.layers[2].k_scale[1] * 448 / second["k"][1]["amax"] < 4
