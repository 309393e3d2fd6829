"""SGLang's real server on a GPU, with CUDA graphs and random weights."""

import json
import time

import pytest

from kvq_plugin.admin.source import MAX_AGE_SECONDS
from kvq_plugin.profile.native import save_profile
from support.commands import succeed
from support.models import make_profile, save_model, save_model_with_key_offsets
from support.sglang_gpu import MARKS, STOCK, serving
from support.sglang_scoring import decode_after_a_cached_prefix, errors_of

pytestmark = MARKS

WRITE_ALONE = {"KVQ_ATTENTION": "stock"}


@pytest.fixture(scope="module", params=["fa3", "triton"])
def servers(request, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("sglang"), f"--attention-backend={request.param}"
    model = save_model(folder / "model", initializer_range=0.04, dtype="bfloat16")
    save_profile(make_profile(), folder / "p.safetensors")
    with serving(
        folder,
        model,
        stock=(STOCK, backend),
        kvq=(WRITE_ALONE, backend),
        profile=(WRITE_ALONE, backend, "--profile", folder / "p.safetensors"),
    ) as started:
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


@pytest.mark.parametrize("backend", ["fa3", "triton", "flashinfer"])
def test_precise_with_chunked_prefill_and_a_cached_prefix(tmp_path, backend):
    model = save_model_with_key_offsets(tmp_path / "model")
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    flags = [
        f"--attention-backend={backend}",
        "--chunked-prefill-size=64",
        "--dtype=bfloat16" if backend == "fa3" else "--dtype=float16",
    ]
    ours = (WRITE_ALONE, *flags, "--profile", tmp_path / "p")
    with serving(tmp_path, model, ours=ours, stock=(STOCK, *flags)) as servers:
        replies = [decode_after_a_cached_prefix(server) for server in servers.values()]
        status = json.loads(servers["ours"].request("/v1/kvq/status")[1])
    assert status["warnings"] == []
    assert all("feedback" in layer["steps"] for layer in status["layers"])
    precise, plain = (errors_of(model, reply)[0] for reply in replies)
    print(f"{backend}: {precise:.3f} nats a decoded token from exact, and stock FP8 {plain:.3f}")
    assert precise < plain / 3
