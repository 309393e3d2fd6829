"""Fits, refits, the probe and draft profiles, in real SGLang on its default backend."""

import json

from support import architectures
from support.commands import succeed
from support.models import save_model_with_key_offsets
from support.other_weights import other_keys_copy
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import decode, decode_after_a_cached_prefix, errors_of, kl_of

pytestmark = MARKS


def test_auto_fits_a_hybrid_model_and_serves_it(tmp_path):
    model = architectures.save_qwen3_5(tmp_path / "model", multimodal=False)
    flags = ["--dtype=bfloat16", "--skip-tokenizer-init", "--max-mamba-cache-size=64"]
    ours = ({"KVQ_PROFILE": "auto", "KVQ_PROFILE_DIR": str(tmp_path / "store")}, *flags)
    tokens = tokens_of(model, TEXT, 900)
    with serving(tmp_path, model, stock=(STOCK, *flags), ours=ours) as servers:
        replies = {name: decode(one, [tokens, tokens[450:]]) for name, one in servers.items()}
        status = status_of(servers["ours"])
    kl = {name: kl_of(model, found) for name, found in replies.items()}
    print("KL of decoded tokens, Qwen3.5:", json.dumps(kl))
    assert (status["profile"]["recipe"]["engine"], status["warnings"]) == ("SGLang", [])
    assert kl["ours"] < kl["stock"] / 3


def test_captured_graphs_follow_a_refit(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=2)
    other = other_keys_copy(model, tmp_path / "other", size=300)
    unset = {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path), "KVQ_RECENT_TOKENS": "8"}
    flags = ["--load-format=dummy", "--dtype=float16", "--admin-api-key=secret"]
    with serving(tmp_path, model, ours=(unset, *flags)) as servers:
        server = servers["ours"]
        for refits, weights in enumerate([model, other], 1):
            body = {"model_path": str(weights), "load_format": "auto"}
            _, reply = server.request("/update_weights_from_disk", body, key="secret")
            assert json.loads(reply)["success"]
            ours, stock = errors_of(weights, decode_after_a_cached_prefix(server))
            status = status_of(server)
            assert (status["refits"], status["warnings"]) == (refits, [])
            assert ours < stock / 3


def test_the_model_is_probed_and_a_draft_has_its_own_profile(tmp_path):
    succeed("calibrate", BASE_MODEL, "--recipe=precise", "-o", tmp_path / "p")
    flags = ["--profile", tmp_path / "p", "--draft-profile", tmp_path / "p"]
    flags += ["--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={BASE_MODEL}"]
    flags += ["--speculative-num-steps=3", "--speculative-num-draft-tokens=4"]
    flags += ["--speculative-eagle-topk=1", "--attention-backend=fa3"]
    with serving(tmp_path, BASE_MODEL, ours=({}, *flags)) as servers:
        (reply,) = decode(servers["ours"], [tokens_of(BASE_MODEL, TEXT, 900)], new=128)
        status = status_of(servers["ours"])
    print(f"Probe: {status['probe_distance']}; accepted: {reply.details['spec_accept_rate']}")
    assert (status["probe_distance"] < 0.04, status["warnings"]) == (True, [])
    assert [bool(one["steps"]) for one in status["layers"] if one["index"] is None] == [True] * 30
    assert reply.details["spec_accept_rate"] > 0.8  # The draft is the served model itself.
