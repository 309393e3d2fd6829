"""SGLang's real server on a GPU, with CUDA graphs and random weights."""

import contextlib
import json
import time
from importlib.util import find_spec

import pytest

from kvq_plugin.admin.source import MAX_AGE_SECONDS
from kvq_plugin.bench.server import running
from kvq_plugin.profile.native import save_profile
from support.commands import KVQ, succeed
from support.models import make_profile, save_model, save_model_with_key_offsets
from support.sglang_scoring import NEW, score_after_a_cached_prefix, simulate

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang"),
]

FLAGS = [
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--max-total-tokens=2048",
    "--max-running-requests=2",
    "--disable-prefill-cuda-graph",
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    # StableLM needs the fewest of SGLang's optional kernel packages.
    model = save_model(folder / "model", "stablelm", initializer_range=0.04, dtype="bfloat16")
    save_profile(make_profile(model_type="stablelm"), folder / "p.safetensors")
    environments = {
        "stock": {"KVQ_DISABLE": "1"},
        "kvq": {},
        "profile": {"KVQ_PROFILE": str(folder / "p.safetensors")},
    }
    command = [*KVQ, "serve", "--engine=sglang", model, "--attention-backend=triton", *FLAGS]
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(running(command, folder / f"{name}.log", environment))
            for name, environment in environments.items()
        }
        for server in started.values():
            server.wait_until_ready()
        yield started


def generate(server):
    """Each new token, after its log-probability."""
    body = {
        "input_ids": list(range(1, 60)),
        "sampling_params": {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True},
        "return_logprob": True,
    }
    status, reply = server.request("/generate", body)
    assert status == 200, reply
    return [entry[:2] for entry in json.loads(reply)["meta_info"]["output_token_logprobs"]]


def scales(server):
    time.sleep(MAX_AGE_SECONDS)
    return json.loads(server.request("/v1/kvq/scales")[1])["layers"]


def test_without_a_profile_it_equals_stock(servers):
    assert generate(servers["kvq"]) == generate(servers["stock"])
    assert [layer["tokens"] >= 66 for layer in scales(servers["kvq"])] == [True] * 3


def test_a_profile_is_applied_and_undone(servers):
    ours, stock = generate(servers["profile"]), generate(servers["stock"])
    # Near ties may part the two texts later. The second token is the first to read the cache.
    assert ours[0][1] == stock[0][1]
    assert ours[1][0] == pytest.approx(stock[1][0], abs=0.1)
    assert ours[1][1] == stock[1][1]
    expected = [one.v_scale.max() for one in make_profile().layers.values()]
    assert [layer["v"][0]["scale"] for layer in scales(servers["profile"])] == expected


@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_precise_with_chunked_prefill_and_a_cached_prefix(tmp_path, backend):
    model = save_model_with_key_offsets(tmp_path / "model", "stablelm", use_qkv_bias=True)
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    flags = [
        *FLAGS,
        f"--attention-backend={backend}",
        "--chunked-prefill-size=64",
        "--dtype=float16",
    ]
    command = [*KVQ, "serve", "--engine=sglang", model, *flags]
    with (
        running(command, tmp_path / "stock.log", {"KVQ_DISABLE": "1"}) as stock,
        running([*command, "--profile", tmp_path / "p"], tmp_path / "kvq.log", {}) as ours,
    ):
        errors = []
        for server in (ours, stock):
            server.wait_until_ready()
            served, scored, _ = score_after_a_cached_prefix(server)
            errors.append((served - simulate(model, scored)).abs())
        status = json.loads(ours.request("/v1/kvq/status")[1])
    assert status["warnings"] == []
    assert all("feedback" in layer["steps"] for layer in status["layers"])
    for name, part in {"Prefill": slice(-NEW), "Decoding": slice(1 - NEW, None)}.items():
        precise, plain = (float(one[part].mean()) for one in errors)
        print(f"{name}: {precise:.3f} nats a token from exact, and stock FP8 {plain:.3f}")
        assert precise < plain / 3
