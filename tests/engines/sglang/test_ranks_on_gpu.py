"""Real SGLang servers of two ranks on one card, and a prefill server beside a decode server."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from kvq_plugin.server_process import free_port
from support import sglang_audit
from support.models import save_model
from support.ranks import model_for, on_two_nodes, shared_profile
from support.servers import running
from support.sglang_gpu import MARKS, command_for, serving, status_of
from support.sglang_scoring import decode, kl_of

pytestmark = MARKS

FLAGS = ["--dtype=bfloat16", "--max-total-tokens=131072", "--max-running-requests=32"]
CACHES = {"fp8": "--kv-cache-dtype=fp8_e4m3", "kvq4": "--kv-cache-dtype=kvq4"}
SPLITS = {"tensor": ["--tp=2"], "pipeline": ["--pp-size=2"], "data": ["--tp=2", "--attn-dp-size=2"]}


def kl_and_status(server, model, prompts):
    server.wait_until_ready()
    return kl_of(model, decode(server, prompts)), status_of(server)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("parallelism", SPLITS)
def test_two_ranks_fit_and_serve_as_one_does(tmp_path, parallelism, cache):
    model, prompts = model_for(parallelism, tmp_path)
    if parallelism == "data":  # Few of SGLang's models have it.
        save_model(model, "qwen3", head_dim=64, initializer_range=0.06, eos_token_id=0)
    command = [*command_for(model), CACHES[cache], *FLAGS]
    split = [*SPLITS[parallelism], f"--dist-init-addr=127.0.0.1:{free_port()}"]
    one, two = (
        {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path / name), "KVQ_ATTENTION": "kvq"}
        for name in ("one", "two")
    )
    two["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"  # Each sees the other's memory in use.
    is_audited = cache == "fp8" and parallelism == "data"
    two |= sglang_audit.install(tmp_path / "audit", "share_a_host", *["register"] * is_audited)
    with (
        running(command, tmp_path / "one.log", one) as alone,
        on_two_nodes([*command, *split, "--disable-custom-all-reduce"], tmp_path, two) as both,
    ):
        (expected, _), (kl, status) = (kl_and_status(x, model, prompts) for x in (alone, both))
    print(f"KL of decoded tokens, {cache}: {expected} on one rank, {kl} on two, by {parallelism}")
    assert "kvq fitted the profile" in both.log.read_text()
    assert all(layer["attended_by_kvq"] and layer["steps"] for layer in status["layers"])
    assert kl < 1.3 * expected
    if is_audited:
        counts = sglang_audit.counts(tmp_path / "audit")
        assert counts["stale"] == 0 < counts["entries"]


@pytest.mark.skipif(not find_spec("nixl"), reason="needs NIXL")
@pytest.mark.parametrize("cache", CACHES)
def test_a_decode_server_goes_on_from_a_prefill_servers_cache(tmp_path, cache):
    model, prompts = model_for("tensor", tmp_path)
    environment, port = shared_profile(model, tmp_path, cache), free_port()
    alone = (environment, CACHES[cache], *FLAGS)
    peer = (
        *alone,
        "--disaggregation-transfer-backend=nixl",
        f"--disaggregation-bootstrap-port={port}",
    )
    peers = {mode: (*peer, f"--disaggregation-mode={mode}") for mode in ("prefill", "decode")}
    meeting = {
        "bootstrap_host": ["127.0.0.1"] * len(prompts),
        "bootstrap_port": [port] * len(prompts),
        "bootstrap_room": list(range(1, len(prompts) + 1)),
    }
    with serving(tmp_path, model, alone=alone, **peers) as servers, ThreadPoolExecutor() as pool:
        expected = kl_of(model, decode(servers["alone"], prompts))
        body = {"input_ids": prompts, "sampling_params": {"temperature": 0}, "return_logprob": True}
        sent = pool.submit(servers["prefill"].request, "/generate", body | meeting)
        kl = kl_of(model, decode(servers["decode"], prompts, **meeting))
        assert sent.result()[0] == 200
    print(f"KL of decoded tokens, {cache}: {expected} in one server, {kl} after a transfer")
    assert kl < 1.5 * expected  # The window starts empty.
