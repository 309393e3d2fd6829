"""kvq's attention in real SGLang, on its default backend. Every figure is of decoded tokens."""

import contextlib
import json

import pytest

from support import sglang_audit
from support.commands import succeed
from support.models import CAPPED_LOGITS, SINKS, save_eagle_draft, save_model
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import decode, kl_along, kl_of, regret_in_mixed_batches, reuse_rows

pytestmark = MARKS

OURS = {"KVQ_ATTENTION": "kvq"}
ROOM_FOR_SIX_WINDOWS = "--max-total-tokens=24576"
SPECULATION = ["--speculative-num-steps=3", "--speculative-num-draft-tokens=4"]


def test_smollm2_at_8192_tokens(tmp_path):
    succeed("calibrate", BASE_MODEL, "--recipe", "precise", "-o", tmp_path / "p")
    with serving(
        tmp_path,
        BASE_MODEL,
        bf16=(STOCK, "--kv-cache-dtype=auto"),
        stock=(STOCK,),
        flag=({},),
        precise=({}, "--profile", tmp_path / "p"),
    ) as servers:
        kl = kl_along(BASE_MODEL, servers, tokens_of(BASE_MODEL, TEXT, 8128), 254)
        statuses = [status_of(servers[name]) for name in ("flag", "precise")]
    print("KL of decoded tokens:", json.dumps(kl))
    assert kl["flag"] < kl["stock"] / 4
    assert kl["precise"] < kl["flag"] / 1.5
    assert statuses[1]["error_drift"] < 2
    for status in statuses:
        assert all(layer["live_error"]["samples"] for layer in status["layers"])
        assert (status["warnings"], status["recent_window"]["share"]) == ([], 1)
        assert {(one["backend"], one["attention_reason"]) for one in status["layers"]} == {
            ("fa3", None)
        }


@pytest.mark.parametrize(
    ("model_type", "overrides", "page_size"),
    [
        ("gemma2", CAPPED_LOGITS | {"hidden_act": "gelu_pytorch_tanh"}, 1),
        ("gpt_oss", SINKS, 16),
    ],
    ids=["capped logits and heads of 256", "sinks, a sliding pool and pages of 16"],
)
def test_other_attention(tmp_path, model_type, overrides, page_size):
    model = save_model(tmp_path / "model", model_type, initializer_range=0.06, **overrides)
    flags = ["--attention-backend=fa3", "--dtype=bfloat16", "--chunked-prefill-size=64"]
    flags += [f"--page-size={page_size}", "--skip-tokenizer-init"]
    ours = (OURS | {"KVQ_RECENT_TOKENS": "100"}, *flags)
    with serving(tmp_path, model, stock=(STOCK, *flags), ours=ours) as servers:
        kl = kl_along(model, servers, tokens_of(model, TEXT, 960), 120)
        assert status_of(servers["ours"])["warnings"] == []
    print(f"KL of decoded tokens, {model_type}:", json.dumps(kl))
    assert kl["ours"] < 0.9 * kl["stock"]


@contextlib.contextmanager
def audited(folder, *flags, **environment):
    """A server, and a list for its replies. They must be accurate, and no entry stale."""
    audit, replies = folder / "audit", []
    ours = (sglang_audit.install(audit) | OURS | environment, ROOM_FOR_SIX_WINDOWS, *flags)
    with serving(folder, BASE_MODEL, ours=ours) as servers:
        yield servers["ours"], replies
        status, counts = status_of(servers["ours"]), sglang_audit.counts(audit)
        sglang_audit.sabotage(audit)
        decode(servers["ours"], [list(range(100, 150))], new=2)
    kl = kl_of(BASE_MODEL, replies)
    print(f"KL of decoded tokens with {flags}: {kl}; {status['recent_window']}; {counts}")
    assert counts["stale"] == 0 < counts["entries"]
    assert counts["DECODE in a graph"] + counts["TARGET_VERIFY in a graph"] > 0
    assert sglang_audit.counts(audit)["stale"] > 0
    assert (kl < 0.005, status["warnings"]) == (True, [])


@pytest.fixture(scope="module")
def text():
    return tokens_of(BASE_MODEL, TEXT, 20_000)


def test_no_stale_entry_is_read_after_mixed_batches_and_retraction(tmp_path, text):
    flags = ["--chunked-prefill-size=256", "--enable-mixed-chunk", "--max-total-tokens=16384"]
    retraction = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "20"}
    with audited(tmp_path, *flags, **retraction) as (server, replies):
        replies += reuse_rows(server, text, 800)
        assert regret_in_mixed_batches(server, BASE_MODEL, text[10_000:], 500) < 0.02
        assert 0 < status_of(server)["recent_window"]["share"] < 1
    assert any(reply.details["num_retractions"] for reply in replies)
    assert sglang_audit.counts(tmp_path / "audit")["MIXED"] > 0


def test_no_stale_entry_is_read_after_pages_come_back_from_the_host(tmp_path, text):
    with audited(tmp_path, "--enable-hierarchical-cache", "--page-size=16") as (server, replies):
        replies += reuse_rows(server, text, 800)
        evicting = [[index, *text[:4000]] for index in range(8)]
        decode(server, evicting, new=2)
        replies += decode(server, [reply.tokens[:-3] for reply in replies[:6]])
    assert any(reply.details["cached_tokens_details"]["host"] for reply in replies[-6:])


def test_no_stale_entry_is_read_after_sleep_or_a_beam_search(tmp_path, text):
    with audited(tmp_path, "--enable-memory-saver", "--admin-api-key=secret") as (server, replies):
        replies += reuse_rows(server, text, 800)
        for route in ("release", "resume"):
            tags = {"tags": ["kv_cache"]}
            assert server.request(f"/{route}_memory_occupation", tags, key="secret")[0] == 200
        replies += reuse_rows(server, text[5:], 800)
        beams = {"beam_width": 3, "max_new_tokens": 24, "ignore_eos": True}
        status, reply = server.request(
            "/generate", {"input_ids": text[:99], "sampling_params": beams}
        )
        assert status == 200, reply
        assert status_of(server)["recent_window"]["share"] < 1


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        ("fa3", ["--speculative-algorithm=STANDALONE", "--speculative-num-draft-tokens=8"]),
        ("triton", ["--speculative-algorithm=STANDALONE", "--speculative-num-draft-tokens=16"]),
        ("fa3", ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=12"]),
    ],
    ids=["fa3", "triton", "n-grams"],
)
def test_no_stale_entry_is_read_after_a_tree_of_drafts(tmp_path, text, backend, flags):
    if "NGRAM" not in flags[0]:
        flags = [*flags, f"--speculative-draft-model-path={BASE_MODEL}"]
        flags += ["--speculative-eagle-topk=4", "--speculative-num-steps=4"]
    with audited(tmp_path, f"--attention-backend={backend}", *flags) as (server, replies):
        replies += reuse_rows(server, text, 800)
    assert max(reply.details["spec_accept_length"] for reply in replies) > 1.5
    counts = sglang_audit.counts(tmp_path / "audit")
    assert counts["entries"] > 24 * counts["windows"]  # The accepted tokens stayed in them.


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_no_stale_entry_is_read_after_rejected_draft_tokens(tmp_path, text, algorithm):
    draft = BASE_MODEL  # With no window, it disagrees now and then.
    if algorithm == "EAGLE":
        draft = save_eagle_draft(tmp_path / "draft", BASE_MODEL, "LlamaForCausalLMEagle")
    flags = [f"--speculative-algorithm={algorithm}", f"--speculative-draft-model-path={draft}"]
    flags += ["--speculative-eagle-topk=1", "--attention-backend=fa3", *SPECULATION]
    with audited(tmp_path, *flags) as (server, replies):
        replies += reuse_rows(server, text, 800)
    rates = [reply.details["spec_accept_rate"] for reply in replies]
    assert min(rates) < 1
    assert sglang_audit.counts(tmp_path / "audit")["TARGET_VERIFY"] > 0
    if algorithm == "STANDALONE":  # EAGLE's draft has random weights.
        assert max(rates) > 0
