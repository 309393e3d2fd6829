"""Real vLLM servers of two ranks on one card, and a prefill server beside a decode server."""

import json
import time
from importlib.util import find_spec

import pytest
import torch

from kvq_plugin.admin.source import MAX_AGE_SECONDS
from kvq_plugin.server_process import free_port
from support.commands import KVQ
from support.ranks import model_for, on_two_nodes, shared_profile
from support.servers import running
from support.sglang_scoring import NEW, TOP, Reply, kl_of
from support.vllm_gpu import MARKS, UNSET

pytestmark = MARKS

GRAPHS = {"cudagraph_capture_sizes": [1, 32], "pass_config": {"fuse_allreduce_rms": False}}
FLAGS = ["--dtype=bfloat16", "--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={2**31}"]
FLAGS += ["--max-num-seqs=32", f"--compilation-config={json.dumps(GRAPHS)}"]
NO_SHARED_MEMORY = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


def complete(server, prompt, **options):
    body = {"prompt": prompt, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": TOP, "return_tokens_as_token_ids": True}
    status, answer = server.request("/v1/completions", body | options)
    assert status == 200, answer
    return json.loads(answer)


def reply_to(prompt, choice):
    def number(name):
        return int(name.removeprefix("token_id:"))

    rows = [
        sorted(row.items(), key=lambda one: -one[1]) for row in choice["logprobs"]["top_logprobs"]
    ]
    top = torch.tensor([[(number(name), value) for name, value in row[:TOP]] for row in rows[1:]])
    new = list(map(number, choice["logprobs"]["tokens"]))
    return Reply(prompt + new, top[..., 0].long(), top[..., 1], {})


def kl_and_status(server, model, prompts):
    server.wait_until_ready()
    choices = sorted(complete(server, prompts)["choices"], key=lambda one: one["index"])
    time.sleep(MAX_AGE_SECONDS)
    status = json.loads(server.request("/v1/kvq/status")[1])
    return kl_of(model, list(map(reply_to, prompts, choices))), status


@pytest.mark.parametrize("cache", ["fp8", "kvq4"])
@pytest.mark.parametrize("parallelism", ["tensor", "pipeline"])
def test_two_ranks_fit_and_serve_as_one_does(tmp_path, parallelism, cache):
    model, prompts = model_for(parallelism, tmp_path)
    command = [*KVQ, "serve", model, f"--kv-cache-dtype={cache}", *FLAGS]
    split = [f"--{parallelism}-parallel-size=2", "--distributed-executor-backend=mp"]
    split += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--disable-custom-all-reduce",
    ]
    one, two = (
        UNSET | NO_SHARED_MEMORY | {"KVQ_PROFILE_DIR": str(tmp_path / name), "KVQ_ATTENTION": "kvq"}
        for name in ("one", "two")
    )
    with (
        running(command, tmp_path / "one.log", one) as alone,
        on_two_nodes([*command, *split], tmp_path, two, second=["--headless"]) as both,
    ):
        (expected, _), (kl, status) = (kl_and_status(x, model, prompts) for x in (alone, both))
    print(f"KL of decoded tokens, {cache}: {expected} on one rank, {kl} on two, by {parallelism}")
    assert "kvq fitted the profile" in both.log.read_text()
    assert (status["workers"], status["warnings"]) == (2, [])
    assert all(layer["attended_by_kvq"] and layer["steps"] for layer in status["layers"])
    assert kl < 1.3 * expected


@pytest.mark.skipif(not find_spec("nixl"), reason="needs NIXL")
@pytest.mark.parametrize("cache", ["fp8", "kvq4"])
def test_a_decode_server_goes_on_from_a_prefill_servers_cache(tmp_path, cache):
    model, prompts = model_for("tensor", tmp_path)
    prompts, environment = prompts[4::2], shared_profile(model, tmp_path, cache)
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    command = [*KVQ, "serve", model, f"--kv-cache-dtype={cache}", *FLAGS]
    command += [f"--kv-transfer-config={json.dumps(connector)}", "--no-enable-prefix-caching"]
    command += ["--enable-prompt-tokens-details"]

    def peer(name):
        channel = {"HOST": "127.0.0.1", "PORT": str(free_port())}
        own = {f"VLLM_NIXL_SIDE_CHANNEL_{field}": value for field, value in channel.items()}
        return running(command, tmp_path / f"{name}.log", environment | own)

    with peer("prefill") as prefill, peer("decode") as decode:
        expected, _ = kl_and_status(prefill, model, prompts)
        decode.wait_until_ready()
        replies = []
        for prompt in prompts:
            asked = {"do_remote_decode": True}
            sent = complete(prefill, prompt, max_tokens=1, kv_transfer_params=asked)
            # With this, the usage would tell of the prefill server's hits and not of the transfer.
            sent["kv_transfer_params"].pop("remote_prefill_cached_tokens", None)
            answer = complete(decode, prompt, kv_transfer_params=sent["kv_transfer_params"])
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(prompt) - 1
            replies.append(reply_to(prompt, answer["choices"][0]))
    kl = kl_of(model, replies)
    print(f"KL of decoded tokens, {cache}: {expected} in one server, {kl} after a transfer")
    assert kl < 1.5 * expected  # The window starts empty.
