"""SGLang's real server on the CPU, with real weights."""

import dataclasses
import json

import pytest
import torch

import kvq_plugin as kvq
from kvq_plugin.cli.demo import MODEL
from kvq_plugin.profile.native import save_profile
from support.commands import succeed
from support.models import (
    least_text,
    make_profile,
    make_shaped_profile,
    save_model,
    save_model_with_key_offsets,
)
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import NEW, PREFIX, TOKENS, decode_after_a_cached_prefix, errors_of

pytestmark = NEEDS_SGLANG

PROMPT = "The capital of France is Paris. The capital of Italy is"
LAYERS = 30


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def generate(server):
    """The text, and the log-probabilities of the prompt's tokens."""
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    body = {
        "text": PROMPT,
        "sampling_params": sampling,
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    status, reply = server.request("/generate", body, key="secret")
    assert status == 200, reply
    reply = json.loads(reply)
    return reply["text"], [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


@pytest.fixture(scope="module")
def stock_reply(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("stock") / "log", KVQ_DISABLE="1") as server:
        assert server.request("/v1/kvq/status", key="secret")[0] == 404
        return generate(server)


def test_without_a_profile_it_equals_stock_and_counts_only_real_traffic(
    model, stock_reply, tmp_path
):
    with serving(model, tmp_path / "log") as server:
        assert server.request("/v1/kvq/status")[0] == 401
        status = get(server, "status")
        assert (status["engine"], status["profile"], status["warnings"]) == ("SGLang", None, [])
        assert [layer["written_by_kvq"] for layer in status["layers"]] == [True] * LAYERS
        assert get(server, "scales/0")["tokens"] == 0
        assert generate(server) == stock_reply
        layer = get(server, "scales/29")
        assert (layer["source"], layer["k"][0]["scale"]) == ("default", 1)
        assert layer["tokens"] in (15, 16)  # The overlap scheduler may run one step ahead.
        assert b'"kvq"' not in server.request("/server_info", key="secret")[1]
    assert server.log.read_text().count(f"FP8 KV cache of {LAYERS} of {LAYERS} layers") == 1


def test_a_profile_is_applied_and_undone(model, stock_reply, tmp_path):
    path = tmp_path / "p.safetensors"
    succeed("calibrate", model, "--text", least_text(tmp_path), "-o", path)
    profile = kvq.load_profile(path)
    # In the last layer, clipping shows in the counts and hardly in the text.
    last = profile.layers[29]
    profile.layers[29] = dataclasses.replace(last, v_scale=last.v_scale / 8)
    save_profile(profile, path)

    with serving(model, tmp_path / "log", KVQ_PROFILE=str(path)) as server:
        text, log_probs = generate(server)
        layers = get(server, "scales")["layers"]
    assert text.startswith(" Rome")
    assert log_probs == pytest.approx(stock_reply[1], abs=0.75)
    for layer, stored in zip(layers, profile.layers.values(), strict=True):
        assert layer["source"] == "profile"
        assert layer["k"][0]["scale"] == stored.k_scale.max()
        assert layer["v"][0]["scale"] == stored.v_scale.max()
    assert [layer["index"] for layer in layers if any(head["clipped"] for head in layer["v"])] == [
        29
    ]


def test_a_backend_that_does_not_descale_is_refused(tmp_path):
    save_profile(make_profile(), tmp_path / "p")
    model, log = save_model(tmp_path / "model"), tmp_path / "log"
    with (
        pytest.raises(RuntimeError),
        serving(model, log, "--profile", tmp_path / "p", backend="flex_attention"),
    ):
        pass
    assert "the flex_attention backend is not known to undo K and V scales" in log.read_text()


def test_precise_on_two_ranks_with_chunked_prefill_and_a_cached_prefix(tmp_path):
    model, path = save_model_with_key_offsets(tmp_path / "model"), tmp_path / "p"
    succeed("calibrate", model, "--recipe=precise", "-o", path)
    profile = kvq.load_profile(path)
    # The last layer keeps scales alone, a different one for each rank's head.
    del profile.shaping[2]
    profile.layers[2] = dataclasses.replace(profile.layers[2], k_scale=torch.tensor([1.0, 2.0]))
    save_profile(profile, path)
    flags = ["--profile", path, "--tp=2", "--chunked-prefill-size=64", "--dtype=float16"]
    with serving(model, tmp_path / "log", *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as server:
        reply = decode_after_a_cached_prefix(server, key="secret")
        status, layers = get(server, "status"), get(server, "scales")["layers"]
    assert (status["workers"], status["warnings"]) == (2, [])
    assert ["offset" in layer["steps"] for layer in status["layers"]] == [True, True, False]
    for layer, scale in zip(layers[1:], (profile.shaping[1].key_scale, 2), strict=True):
        assert [head["scale"] for head in layer["k"]] == [scale] * 2
        assert 0 < layer["v"][0]["amax"] != layer["v"][1]["amax"] > 0
        # Each token counts once. The overlap scheduler may run a step ahead of each request.
        cached = reply.details["cached_tokens"]
        assert layer["tokens"] - (PREFIX + 1 + len(TOKENS) - cached + NEW - 1) in (0, 1, 2)
    # Shaped keys are already rounded when they are counted, so only these must differ.
    assert 0 < layers[2]["k"][0]["amax"] != layers[2]["k"][1]["amax"] > 0

    errors = errors_of(model, reply)
    assert errors[0] < errors[1] / 3, errors


def test_a_longer_context_than_was_fitted_is_refused(tmp_path):
    save_profile(make_shaped_profile(), tmp_path / "p")
    model, log = save_model(tmp_path / "model", max_position_embeddings=2048), tmp_path / "log"
    with pytest.raises(RuntimeError), serving(model, log, "--profile", tmp_path / "p"):
        pass
    assert "fitted for up to 1,024 tokens, not 2,048" in log.read_text()
