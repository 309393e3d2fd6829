"""A kvq4 cache in real SGLang, with its CUDA graphs. Every figure is of decoded tokens."""

import json

import pytest

from support.commands import simulated_kl_ratio, succeed
from support.models import CAPPED_LOGITS, SINKS, save_model
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import decode, kl_along, kl_of

pytestmark = MARKS


def test_smollm2_at_8192_tokens_with_and_without_a_draft(tmp_path):
    succeed("calibrate", BASE_MODEL, "--cache=kvq4", "-o", tmp_path / "p")
    ours = ({}, "--profile", tmp_path / "p", "--max-running-requests=32")
    draft = ["--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={BASE_MODEL}"]
    draft += ["--speculative-num-steps=3", "--speculative-num-draft-tokens=4"]
    draft += ["--speculative-eagle-topk=1", "--attention-backend=fa3"]
    with serving(
        tmp_path, BASE_MODEL, stock=(STOCK,), ours=ours, drafted=(*ours, *draft)
    ) as servers:
        kl = kl_along(BASE_MODEL, servers, tokens_of(BASE_MODEL, TEXT, 8128), 254)
        statuses = [status_of(servers[name]) for name in ("ours", "drafted")]
    print("KL of decoded tokens:", json.dumps(kl))
    assert max(kl["ours"], kl["drafted"]) < kl["stock"] / 3
    for status in statuses:
        assert (status["mode"], status["warnings"]) == ("kvq4", [])
        assert status["recent_window"]["share"] == 1


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", CAPPED_LOGITS | {"hidden_act": "gelu_pytorch_tanh"}),
        ("gpt_oss", SINKS),
    ],
    ids=["capped logits and heads of 256", "sinks and a sliding pool"],
)
def test_auto_fits_and_serves_other_attention(tmp_path, model_type, overrides):
    model = save_model(tmp_path / "model", model_type, initializer_range=0.06, **overrides)
    flags = ["--attention-backend=fa3", "--dtype=bfloat16", "--chunked-prefill-size=256"]
    flags += ["--skip-tokenizer-init", "--max-running-requests=32"]
    auto = {"KVQ_PROFILE": "auto", "KVQ_PROFILE_DIR": str(tmp_path)}
    ours = (auto, *flags, "--kv-cache-dtype=kvq4")
    with serving(tmp_path, model, stock=(STOCK, *flags), ours=ours) as servers:
        kl = kl_along(model, servers, tokens_of(model, TEXT, 960), 120)
        status = status_of(servers["ours"])
    simulated = simulated_kl_ratio(model, tmp_path, TEXT[:1023])
    print(f"KL of decoded tokens, {model_type}: {kl}; the references' ratio: {simulated}")
    assert (status["mode"], status["warnings"]) == ("kvq4", [])
    assert kl["ours"] / kl["stock"] < 1.25 * simulated


def test_pages_come_back_from_the_host(tmp_path):
    text, default = (
        tokens_of(BASE_MODEL, TEXT, 8000),
        {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path)},
    )
    flags = ["--kv-cache-dtype=kvq4", "--enable-hierarchical-cache", "--page-size=16"]
    prompts = [text[start : start + 600] for start in range(0, 4800, 600)]
    with serving(
        tmp_path, BASE_MODEL, ours=(default, *flags, "--max-running-requests=8")
    ) as servers:
        first = decode(servers["ours"], prompts)
        decode(servers["ours"], [[index, *text[:4000]] for index in range(5)], new=2)
        again = decode(servers["ours"], prompts)
    assert any(reply.details["cached_tokens_details"]["host"] for reply in again)
    kl = [kl_of(BASE_MODEL, replies) for replies in (first, again)]
    print(f"KL of decoded tokens, before and after the host cache: {kl}")
    assert kl[1] < 0.01
